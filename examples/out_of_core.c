/* Sweeps a kernel over a tensor of twice the device's memory, slice by slice. The next slice is fetched
 * while this one is computed, and Coaster sends the oldest back to the host when it needs the room. */
#include "example.h"

enum { ROWS = 16, COLUMNS = 1 << 20, SWEEPS = 3, LIMIT = ROWS * COLUMNS * sizeof(uint32_t) / 2 };

static void increment(const size_t begin[3], const size_t end[3], void *const *args) {
  uint32_t *x = args[0];
  for (size_t i = begin[0]; i < end[0]; i++) x[i]++;
}

static const kernel_source increment_source = {
    .name = "increment",
    .native = increment,
    .opencl_c = "kernel void increment(global uint *x) { x[get_global_id(0)]++; }",
    .cuda_c = "extern \"C\" __global__ void increment(unsigned *x) {"
              "  x[(size_t)blockIdx.x * blockDim.x + threadIdx.x]++;"
              "}",
};

static void sweep(co_tensor table, co_backend device, co_kernel kernel, co_stream stream) {
  co_tensor rows[ROWS];
  for (size_t row = 0; row < ROWS; row++) rows[row] = slice_of(table, row, row + 1);
  for (size_t row = 0; row < ROWS; row++) {
    check(co_launch(kernel, &(co_grid){.global = {COLUMNS}}, &(co_arg){.tensor = rows[row]}, 1, stream));
    if (row + 1 < ROWS) check(co_tensor_prefetch(rows[row + 1], device));
    check(co_tensor_free(rows[row]));
  }
}

int main(void) {
  /* The limit stands in for a small device. Without it, the same happens when the real one is full. */
  co_backend device;
  check(co_backend_new(&(co_backend_config){.memory_limit = LIMIT}, &device));
  print_device(device);
  const co_backend host = open_backend(CO_NATIVE);
  const co_kernel kernel = build_kernel(device, &increment_source);
  co_stream stream;
  check(co_stream_new(device, &stream));

  co_tensor table;
  co_mem loan;
  check(co_tensor_new(CO_U32, (size_t[]){ROWS, COLUMNS}, 2, &table));
  uint32_t *before = borrow(table, host, CO_DISCARD, &loan);
  for (uint32_t i = 0; i < ROWS * COLUMNS; i++) before[i] = i;
  check(co_free(loan));

  for (int i = 0; i < SWEEPS; i++) sweep(table, device, kernel, stream);

  const uint32_t *after = borrow(table, host, CO_READ, &loan);
  for (uint32_t i = 0; i < ROWS * COLUMNS; i++) expect(after[i] == i + SWEEPS, "each sweep adds one");
  check(co_free(loan));

  const co_stats stats = stats_of(device);
  printf("Swept %d MiB %d times with at most %zu MiB on the device; %zu MiB were evicted.\n", 2 * LIMIT >> 20,
         SWEEPS, (size_t)stats.peak_live_bytes >> 20, (size_t)stats.evicted_bytes >> 20);
  expect(stats.peak_live_bytes <= LIMIT, "the device stays within its limit");

  check(co_tensor_free(table));
  check(co_stream_free(stream));
  check(co_kernel_free(kernel));
  check(co_backend_free(device));
  check(co_backend_free(host));
  return 0;
}
