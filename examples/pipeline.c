/* Uploads, computes and downloads in a double-buffered loop. Each of two lanes has a buffer and a stream, so
 * one chunk's transfers overlap the other's kernel. There is no event and no wait: Coaster orders the work.
 */
#include "example.h"

enum { CHUNK_ITEMS = 1 << 20, CHUNKS = 16, ITEMS = CHUNK_ITEMS * CHUNKS, LANES = 2 };

static void square(const size_t begin[3], const size_t end[3], void *const *args) {
  uint32_t *x = args[0];
  for (size_t i = begin[0]; i < end[0]; i++) x[i] *= x[i];
}

static const kernel_source square_source = {
    .name = "square",
    .native = square,
    .opencl_c = "kernel void square(global uint *x) { x[get_global_id(0)] *= x[get_global_id(0)]; }",
    .cuda_c = "extern \"C\" __global__ void square(unsigned *x) {"
              "  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;"
              "  x[i] *= x[i];"
              "}",
};

int main(void) {
  const co_backend backend = open_backend(CO_AUTO);
  const co_kernel kernel = build_kernel(backend, &square_source);
  const size_t chunk_size = CHUNK_ITEMS * sizeof(uint32_t);
  print_device(backend);

  co_mem input, output, buffers[LANES];
  co_stream streams[LANES];
  check(co_alloc_with(backend, CHUNKS * chunk_size, CO_MEM_PINNED, &input));
  check(co_alloc_with(backend, CHUNKS * chunk_size, CO_MEM_PINNED, &output));
  for (int lane = 0; lane < LANES; lane++) {
    check(co_alloc(backend, chunk_size, &buffers[lane]));
    check(co_stream_new(backend, &streams[lane]));
  }

  void *bytes;
  check(co_mem_as_native(input, CO_DISCARD, &bytes));
  uint32_t *numbers = bytes;
  for (uint32_t i = 0; i < ITEMS; i++) numbers[i] = i;

  const co_grid grid = {.global = {CHUNK_ITEMS}};
  for (size_t chunk = 0; chunk < CHUNKS; chunk++) {
    const co_mem buffer = buffers[chunk % LANES];
    const co_stream stream = streams[chunk % LANES];
    check(co_copy(buffer, 0, input, chunk * chunk_size, chunk_size, stream));
    check(co_launch(kernel, &grid, &(co_arg){.mem = buffer}, 1, stream));
    check(co_copy(output, chunk * chunk_size, buffer, 0, chunk_size, stream));
  }

  /* Asking for the pointer is what waits for the downloads. */
  check(co_mem_as_native(output, CO_READ, &bytes));
  const uint32_t *squares = bytes;
  for (uint32_t i = 0; i < ITEMS; i++) expect(squares[i] == i * i, "every number is squared");
  printf("Squared %d numbers in %d chunks.\n", ITEMS, CHUNKS);

  for (int lane = 0; lane < LANES; lane++) {
    check(co_free(buffers[lane]));
    check(co_stream_free(streams[lane]));
  }
  check(co_free(input));
  check(co_free(output));
  check(co_kernel_free(kernel));
  check(co_backend_free(backend));
  return 0;
}
