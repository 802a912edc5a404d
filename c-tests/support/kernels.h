/* The same five kernels in every language. Most work on bytes, so that any view can be an argument. */
#ifndef TEST_KERNELS_H
#define TEST_KERNELS_H
#include "targets.h"

enum { MIRROR_GROUP = 64 };
typedef struct word_pair {
  uint64_t first, second;
} word_pair;

typedef struct kernels {
  co_kernel axpy;         /* (u8 *y, const u8 *x, u32 a): y[i] = y[i] * a + x[i] */
  co_kernel ramp;         /* (u8 *y, u32 first): y[i] = first + 7 * i + i / 256 */
  co_kernel number_items; /* (u32 *out, u32 nx, u32 ny): out[n] += n + 1, for n = (z * ny + y) * nx + x */
  co_kernel mirror;       /* (u8 *out, const u8 *in, local): reverses each group through local memory */
  co_kernel store_values; /* (u64 *out, u8, u16, u32, u64, word_pair): widens the six numbers into out */
} kernels;

extern const char opencl_source[], cuda_source[], ptx_source[];

/* These last until the test ends. new_kernels uses C functions, OpenCL C or PTX, as suits the target. */
kernels new_kernels(const target *t);
kernels kernels_of(co_program program);
co_program new_program(const target *t, co_language language, const void *code, size_t size,
                       const char *options);
co_kernel new_kernel(co_program program, const char *name);
/* The language and source that new_kernels uses on a driver. */
co_language language_of(const target *t);
const char *source_of(const target *t);

#define VALUE(type, ...) ((co_arg){.value = &(type){__VA_ARGS__}, .size = sizeof(type)})
#define MEM(handle, mode) ((co_arg){.mem = handle, .access = mode})
#define TENSOR(handle, mode) ((co_arg){.tensor = handle, .access = mode})
#define ITEMS(...) (&(co_grid){.global = {__VA_ARGS__}})
#define LAUNCH(kernel, grid, stream, ...)                                                                    \
  co_launch(kernel, grid, (co_arg[]){__VA_ARGS__}, sizeof((co_arg[]){__VA_ARGS__}) / sizeof(co_arg), stream)

/* What the kernels do, on plain arrays. */
void apply_axpy(uint8_t *y, const uint8_t *x, uint32_t a, size_t size);
void apply_ramp(uint8_t *y, uint32_t first, size_t size);
#endif
