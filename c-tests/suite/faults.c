#include "faults.h"

#include <fake_cuda.h>
#include <fake_opencl.h>

static void clear_faults(void *faults) { ((const fake_faults *)faults)->clear(); }

const fake_faults *new_faults(const target *t) {
  const fake_faults *faults = NULL;
  if (t->info.framework == CO_CUDA && fake_cuda_find()) faults = &fake_cuda_find()->faults;
  if (t->info.framework == CO_OPENCL && fake_opencl_find()) faults = &fake_opencl_find()->faults;
  if (!faults) SKIP("only a fake driver can be made to fail");
  defer(clear_faults, (void *)faults);
  return faults;
}

const char *copy_call(const target *t, bool upload) {
  if (t->info.framework == CO_CUDA) return upload ? "cuMemcpyHtoD" : "cuMemcpyDtoH";
  return upload ? "clEnqueueWriteBuffer" : "clEnqueueReadBuffer";
}
