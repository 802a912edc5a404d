#include "kernels.h"

#include "check.h"
#include "owned.h"

#include <fake_cuda.h>
#include <pthread.h>
#include <string.h>

#define NATIVE_KERNEL(name) static void name(const size_t begin[3], const size_t end[3], void *const *args)
#define ARGUMENT(type, index) (*(const type *)args[index])

NATIVE_KERNEL(axpy) {
  uint8_t *y = args[0];
  const uint8_t *x = args[1];
  uint32_t a = ARGUMENT(uint32_t, 2);
  for (size_t i = begin[0], last = end[0]; i < last; i++) y[i] = y[i] * a + x[i];
}

NATIVE_KERNEL(ramp) {
  uint8_t *y = args[0];
  uint32_t first = ARGUMENT(uint32_t, 1);
  for (size_t i = begin[0], last = end[0]; i < last; i++) y[i] = first + 7 * i + i / 256;
}

NATIVE_KERNEL(number_items) {
  uint32_t *out = args[0];
  for (size_t z = begin[2]; z < end[2]; z++)
    for (size_t y = begin[1]; y < end[1]; y++)
      for (size_t x = begin[0]; x < end[0]; x++) {
        size_t n = (z * ARGUMENT(uint32_t, 2) + y) * ARGUMENT(uint32_t, 1) + x;
        out[n] += n + 1;
      }
}

NATIVE_KERNEL(mirror) {
  uint8_t *out = args[0], *scratch = args[2];
  const uint8_t *in = args[1];
  for (size_t i = begin[0]; i < end[0]; i++) {
    size_t place = i % MIRROR_GROUP;
    if (i == begin[0] || place == 0) memcpy(scratch, in + i - place, MIRROR_GROUP);
    out[i] = scratch[MIRROR_GROUP - 1 - place];
  }
}

NATIVE_KERNEL(store_values) {
  (void)begin, (void)end;
  word_pair pair = ARGUMENT(word_pair, 5);
  uint64_t values[] = {
      ARGUMENT(uint8_t, 1), ARGUMENT(uint16_t, 2), ARGUMENT(uint32_t, 3), ARGUMENT(uint64_t, 4), pair.first,
      pair.second};
  memcpy(args[0], values, sizeof values);
}

void apply_axpy(uint8_t *y, const uint8_t *x, uint32_t a, size_t size) {
  axpy((size_t[3]){0}, (size_t[3]){size, 1, 1}, (void *[]){y, (void *)x, &a});
}

void apply_ramp(uint8_t *y, uint32_t first, size_t size) {
  ramp((size_t[3]){0}, (size_t[3]){size, 1, 1}, (void *[]){y, &first});
}

static void give_bodies_to_fake_cuda(void) {
  const fake_cuda *fake = fake_cuda_find();
  if (!fake) return;
  fake->define_kernel("axpy", axpy, (size_t[]){FAKE_CUDA_POINTER, FAKE_CUDA_POINTER, 4}, 3);
  fake->define_kernel("ramp", ramp, (size_t[]){FAKE_CUDA_POINTER, 4}, 2);
  fake->define_kernel("number_items", number_items, (size_t[]){FAKE_CUDA_POINTER, 4, 4}, 3);
  fake->define_kernel("mirror", mirror, (size_t[]){FAKE_CUDA_POINTER, FAKE_CUDA_POINTER}, 2);
  fake->define_kernel("store_values", store_values, (size_t[]){FAKE_CUDA_POINTER, 1, 2, 4, 8, 16}, 6);
}

co_language language_of(const target *t) {
  return t->info.framework == CO_CUDA ? CO_CUDA_BINARY : CO_OPENCL_C;
}
const char *source_of(const target *t) { return t->info.framework == CO_CUDA ? ptx_source : opencl_source; }

co_program new_program(const target *t, co_language language, const void *code, size_t size,
                       const char *options) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  if (t->info.framework == CO_CUDA) pthread_once(&once, give_bodies_to_fake_cuda);
  co_program program;
  OK(co_program_new(t->backend, language, code, size, options, &program));
  return own_program(program);
}

co_kernel new_kernel(co_program program, const char *name) {
  co_kernel kernel;
  OK(co_kernel_new(program, name, &kernel));
  return own_kernel(kernel);
}

kernels kernels_of(co_program program) {
  return (kernels){new_kernel(program, "axpy"), new_kernel(program, "ramp"),
                   new_kernel(program, "number_items"), new_kernel(program, "mirror"),
                   new_kernel(program, "store_values")};
}

static co_kernel native(const target *t, co_native_fn function) {
  co_kernel kernel;
  OK(co_kernel_from_function(t->backend, function, &kernel));
  return own_kernel(kernel);
}

kernels new_kernels(const target *t) {
  if (t->info.framework == CO_NATIVE)
    return (kernels){native(t, axpy), native(t, ramp), native(t, number_items), native(t, mirror),
                     native(t, store_values)};
  co_program program = new_program(t, language_of(t), source_of(t), strlen(source_of(t)), NULL);
  kernels result = kernels_of(program);
  OK(co_program_free(program));
  return result;
}
