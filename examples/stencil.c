/* Diffuses heat along a rod that is split over two devices. Each device reads its half and one cell more on
 * either side. Coaster sees which of those cells the other device wrote, and moves only them. */
#include "example.h"

enum { DEVICES = 2, HALF = 1 << 16, CELLS = DEVICES * HALF + 2, STEPS = 20 };

static void diffuse(const size_t begin[3], const size_t end[3], void *const *args) {
  const float *in = args[0];
  float *out = args[1];
  for (size_t i = begin[0]; i < end[0]; i++) out[i] = 0.25f * (in[i] + in[i + 2]) + 0.5f * in[i + 1];
}

static const kernel_source diffuse_source = {
    .name = "diffuse",
    .native = diffuse,
    .opencl_c = "kernel void diffuse(global const float *in, global float *out) {"
                "  size_t i = get_global_id(0);"
                "  out[i] = 0.25f * (in[i] + in[i + 2]) + 0.5f * in[i + 1];"
                "}",
    .cuda_c = "extern \"C\" __global__ void diffuse(const float *in, float *out) {"
              "  size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;"
              "  out[i] = 0.25f * (in[i] + in[i + 2]) + 0.5f * in[i + 1];"
              "}",
};

/* The two ends are held at 0 degrees. */
static void heat_rod(float *cells) {
  for (size_t i = 0; i < CELLS; i++) cells[i] = i == 0 || i == CELLS - 1 ? 0 : (float)(1 + i * 37 % 100);
}

/* The second device of the first one's platform, or else the CPU. */
static co_backend open_partner(co_backend first) {
  size_t count;
  check(co_backend_devices(first, NULL, 0, &count));
  if (count < 2) return open_backend(CO_NATIVE);
  co_backend second;
  check(co_backend_select(first, 1, &second));
  return second;
}

static void diffuse_half(co_kernel kernel, co_stream stream, size_t half, co_tensor before, co_tensor after) {
  const size_t first = 1 + half * HALF;
  const co_tensor with_halo = slice_of(before, first - 1, first + HALF + 1);
  const co_tensor own = slice_of(after, first, first + HALF);
  const co_arg args[] = {{.tensor = with_halo, .access = CO_READ}, {.tensor = own, .access = CO_DISCARD}};
  check(co_launch(kernel, &(co_grid){.global = {HALF}}, args, 2, stream));
  check(co_tensor_free(with_halo));
  check(co_tensor_free(own));
}

static void compare_with_one_loop(const float *cells) {
  static float rods[2][CELLS];
  heat_rod(rods[0]);
  for (int step = 0; step < STEPS; step++)
    diffuse((size_t[3]){0}, (size_t[3]){CELLS - 2}, (void *[]){rods[step % 2], rods[(step + 1) % 2] + 1});
  for (size_t i = 0; i < CELLS; i++)
    expect(cells[i] == rods[STEPS % 2][i], "two devices agree with one loop");
}

int main(void) {
  const co_backend host = open_backend(CO_NATIVE), first = open_backend(CO_AUTO);
  const co_backend backends[DEVICES] = {first, open_partner(first)};
  co_kernel kernels[DEVICES];
  co_stream streams[DEVICES];
  for (int half = 0; half < DEVICES; half++) {
    print_device(backends[half]);
    kernels[half] = build_kernel(backends[half], &diffuse_source);
    check(co_stream_new(backends[half], &streams[half]));
  }

  co_tensor rods[2];
  co_mem loan;
  for (int i = 0; i < 2; i++) check(co_tensor_new(CO_F32, (size_t[]){CELLS}, 1, &rods[i]));
  heat_rod(borrow(rods[0], host, CO_DISCARD, &loan));
  check(co_free(loan));

  uint64_t moved_by_first_step = 0;
  for (int step = 0; step < STEPS; step++) {
    for (size_t half = 0; half < DEVICES; half++)
      diffuse_half(kernels[half], streams[half], half, rods[step % 2], rods[(step + 1) % 2]);
    if (step == 0) moved_by_first_step = stats_of(first).bytes_in;
  }
  const size_t moved = stats_of(first).bytes_in - moved_by_first_step;
  printf("After the first step, %d more moved %zu bytes to the first device.\n", STEPS - 1, moved);
  expect(moved <= STEPS * 2 * sizeof(float), "only halo cells move");

  compare_with_one_loop(borrow(rods[STEPS % 2], host, CO_READ, &loan));
  check(co_free(loan));

  for (int i = 0; i < 2; i++) check(co_tensor_free(rods[i]));
  for (int half = 0; half < DEVICES; half++) {
    check(co_kernel_free(kernels[half]));
    check(co_stream_free(streams[half]));
    check(co_backend_free(backends[half]));
  }
  check(co_backend_free(host));
  return 0;
}
