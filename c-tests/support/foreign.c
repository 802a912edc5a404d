#include "foreign.h"

#include "check.h"
#include "owned.h"

#include <dlfcn.h>

enum { CU_STREAM_NON_BLOCKING = 1 };

void *driver_function(co_framework framework, const char *name) {
  void *driver = dlopen(framework == CO_CUDA ? "libcuda.so.1" : "libOpenCL.so.1", RTLD_NOW);
  void *function = driver ? dlsym(driver, name) : NULL;
  if (!function) FAIL("cannot find %s: %s", name, dlerror());
  return function;
}

static bool is_cuda(const target *t) { return t->info.framework == CO_CUDA; }

void enter_cuda(const target *t) { CHECK_EQ(CU(cuCtxPushCurrent_v2)(raw_context(t)), 0); }

void leave_cuda(const char *file, int line, const char *call, int result) {
  void *context;
  CU(cuCtxPopCurrent_v2)(&context);
  if (result != 0) fail_at(file, line, "%s gave CUDA error %d", call, result);
}

void *raw_context(const target *t) {
  void *context;
  OK(co_backend_as_raw(t->backend, &context));
  return context;
}

void *raw_stream(co_stream stream) {
  void *raw;
  OK(co_stream_as_raw(stream, &raw));
  return raw;
}

void *raw_memory(const target *t, co_mem mem, co_access access, co_stream stream) {
  void *raw;
  if (t->info.framework == CO_NATIVE)
    OK(co_mem_as_native(mem, access, &raw));
  else if (is_cuda(t))
    OK(co_mem_as_cuda(mem, access, stream, &raw));
  else
    OK(co_mem_as_opencl(mem, access, stream, &raw));
  return raw;
}

typedef struct foreign_object {
  const target *t;
  void *raw;
} foreign_object;

static void *own(const target *t, void *raw, void (*destroy)(void *)) {
  CHECK(raw);
  defer(destroy, new_copy(&(foreign_object){t, raw}, sizeof(foreign_object)));
  return raw;
}

static void destroy_context(void *argument) {
  const foreign_object *self = argument;
  CHECK_EQ(is_cuda(self->t) ? CU(cuCtxDestroy_v2)(self->raw) : CL(clReleaseContext)(self->raw), 0);
}

static void destroy_stream(void *argument) {
  const foreign_object *self = argument;
  if (is_cuda(self->t))
    CUDA_OK(self->t, CU(cuStreamDestroy_v2)(self->raw));
  else
    CHECK_EQ(CL(clReleaseCommandQueue)(self->raw), CL_SUCCESS);
}

static void destroy_buffer(void *argument) {
  const foreign_object *self = argument;
  if (is_cuda(self->t))
    CUDA_OK(self->t, CU(cuMemFree_v2)(self->raw));
  else
    CHECK_EQ(CL(clReleaseMemObject)(self->raw), CL_SUCCESS);
}

void *new_foreign_context(const target *t) {
  void *context;
  if (is_cuda(t)) {
    int device;
    CHECK_EQ(CU(cuDeviceGet)(&device, t->info.ordinal), 0);
    CHECK_EQ(CU(cuCtxCreate_v2)(&context, 0, device), 0);
    CHECK_EQ(CU(cuCtxPopCurrent_v2)(&context), 0);
  } else {
    cl_device_id device = t->info.raw;
    context = CL(clCreateContext)(NULL, 1, &device, NULL, NULL, NULL);
  }
  return own(t, context, destroy_context);
}

void *new_foreign_stream(const target *t) {
  void *stream;
  if (is_cuda(t))
    CUDA_OK(t, CU(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING));
  else
    stream = CL(clCreateCommandQueue)(raw_context(t), t->info.raw, 0, NULL);
  return own(t, stream, destroy_stream);
}

void *new_foreign_buffer(const target *t, size_t size) {
  void *buffer;
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemAlloc_v2)(&buffer, size));
  else
    buffer = CL(clCreateBuffer)(raw_context(t), CL_MEM_READ_WRITE, size, NULL, NULL);
  return own(t, buffer, destroy_buffer);
}

void foreign_queue_fill(const target *t, void *stream, void *buffer, uint8_t byte, size_t size) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemsetD8Async)(buffer, byte, size, stream));
  else
    CHECK_EQ(CL(clEnqueueFillBuffer)(stream, buffer, &byte, 1, 0, size, 0, NULL, NULL), CL_SUCCESS);
}

void foreign_finish(const target *t, void *stream) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuStreamSynchronize)(stream));
  else
    CHECK_EQ(CL(clFinish)(stream), CL_SUCCESS);
}

void foreign_read(const target *t, void *stream, void *buffer, size_t offset, void *dst, size_t size) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemcpyDtoHAsync_v2)(dst, (char *)buffer + offset, size, stream));
  else
    CHECK_EQ(CL(clEnqueueReadBuffer)(stream, buffer, CL_FALSE, offset, size, dst, 0, NULL, NULL), CL_SUCCESS);
  foreign_finish(t, stream);
}
