#include "children.h"

#include <fake_cuda.h>
#include <fake_opencl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

const char *run_silent_child(const char *name, const target *t, const char *const *environment) {
  child_result result = run_child(name, t, environment);
  if (result.status != 0 || result.err[0])
    FAIL("%s ended with status %d\n--- stdout\n%s--- stderr\n%s", name, result.status, result.out,
         result.err);
  return result.out;
}

const target *own_target(const char *pattern) {
  target found = find_target(pattern);
  own_backend(found.backend);
  return new_copy(&found, sizeof found);
}

const char *built_file(const char *path) {
  char program[PATH_MAX] = "";
  CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
  const char *file = new_text("%s/%s", dirname(program), path);
  if (access(file, R_OK) != 0) FAIL("%s has not been built", file);
  return file;
}

const char *with_fake_driver(const char *cmake_target) {
  const char *rest = getenv("LD_LIBRARY_PATH");
  return new_text("LD_LIBRARY_PATH=%s%s%s", built_file(new_text("../fake/%s", cmake_target)), rest ? ":" : "",
                  rest ? rest : "");
}

const fake_faults *faults_of(const target *t) {
  if (t->info.framework == CO_CUDA && fake_cuda_find()) return &fake_cuda_find()->faults;
  if (t->info.framework == CO_OPENCL && fake_opencl_find()) return &fake_opencl_find()->faults;
  SKIP("it needs a fake driver");
}
