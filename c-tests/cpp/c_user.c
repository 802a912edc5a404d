/* A C program's use of the API. With -DBARE it takes the declarations that have no preprocessor lines. */
#ifdef BARE
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include <coaster_ffi.h>
#else
#include <coaster.h>
#endif

co_status scale(co_kernel kernel, co_tensor tensor, float factor, co_stream stream) {
  const co_grid grid = {.global = {64}};
  const co_arg args[] = {{.tensor = tensor}, {.value = &factor, .size = sizeof factor}};
  const co_dtype dtypes[] = {0, CO_F32};
  return co_launch_typed(kernel, &grid, args, dtypes, 2, stream);
}
