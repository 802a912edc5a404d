/* What the C examples share. */
#ifndef EXAMPLE_H
#define EXAMPLE_H

#include <coaster.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The exit code that tells CTest that this machine cannot run the example. */
enum { EXIT_SKIPPED = 77 };

static inline void check(co_status status) {
  if (status == CO_OK) return;
  fprintf(stderr, "%s: %s\n", co_status_name(status), co_last_error());
  exit(status == CO_ERR_UNAVAILABLE ? EXIT_SKIPPED : EXIT_FAILURE);
}

static inline void expect(bool holds, const char *claim) {
  if (holds) return;
  fprintf(stderr, "Expected that %s.\n", claim);
  exit(EXIT_FAILURE);
}

static inline co_device_info device_of(co_backend backend) {
  co_device device;
  size_t count;
  co_device_info info;
  check(co_backend_devices(backend, &device, 1, &count));
  check(co_device_get_info(device, &info));
  return info;
}

static inline void print_device(co_backend backend) {
  const co_device_info info = device_of(backend);
  const char *framework = info.framework == CO_CUDA     ? "CUDA"
                          : info.framework == CO_OPENCL ? "OpenCL"
                                                        : "native";
  printf("Device: %s (%s)\n", info.name, framework);
}

static inline co_backend open_backend(co_framework framework) {
  const co_backend_config config = {.framework = framework};
  co_backend backend;
  check(co_backend_new(&config, &backend));
  return backend;
}

static inline co_stats stats_of(co_backend backend) {
  co_stats stats;
  check(co_backend_synchronize(backend));
  check(co_backend_get_stats(backend, &stats));
  return stats;
}

static inline co_tensor slice_of(co_tensor tensor, size_t begin, size_t end) {
  co_tensor slice;
  check(co_tensor_slice(tensor, begin, end, &slice));
  return slice;
}

/* The tensor's bytes on the host, until co_free(*loan). */
static inline void *borrow(co_tensor tensor, co_backend host, co_access access, co_mem *loan) {
  void *bytes;
  check(co_tensor_acquire(tensor, host, access, loan));
  check(co_mem_as_native(*loan, access, &bytes));
  return bytes;
}

/* One kernel, in the language of each framework. */
typedef struct kernel_source {
  const char *name;
  co_native_fn native;
  const char *opencl_c, *cuda_c;
} kernel_source;

static inline co_kernel build_kernel(co_backend backend, const kernel_source *source) {
  const co_framework framework = device_of(backend).framework;
  co_kernel kernel;
  if (framework == CO_NATIVE) {
    check(co_kernel_from_function(backend, source->native, &kernel));
    return kernel;
  }
  const char *code = framework == CO_CUDA ? source->cuda_c : source->opencl_c;
  co_program program;
  check(co_program_new(backend, framework == CO_CUDA ? CO_CUDA_C : CO_OPENCL_C, code, strlen(code), "",
                       &program));
  check(co_kernel_new(program, source->name, &kernel));
  check(co_program_free(program));
  return kernel;
}

#endif
