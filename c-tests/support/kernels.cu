typedef unsigned char u8;
typedef unsigned long long u64;
struct word_pair {
  u64 first, second;
};

#define ITEM(axis) (blockIdx.axis * blockDim.axis + threadIdx.axis)

extern "C" {
__global__ void axpy(u8 *y, const u8 *x, unsigned a) { y[ITEM(x)] = y[ITEM(x)] * a + x[ITEM(x)]; }

__global__ void ramp(u8 *y, unsigned first) { y[ITEM(x)] = first + 7 * ITEM(x) + ITEM(x) / 256; }

__global__ void number_items(unsigned *out, unsigned nx, unsigned ny) {
  unsigned n = (ITEM(z) * ny + ITEM(y)) * nx + ITEM(x);
  out[n] += n + 1;
}

__global__ void mirror(u8 *out, const u8 *in) {
  extern __shared__ u8 scratch[];
  scratch[threadIdx.x] = in[ITEM(x)];
  __syncthreads();
  out[ITEM(x)] = scratch[blockDim.x - 1 - threadIdx.x];
}

__global__ void store_values(u64 *out, u8 a, unsigned short b, unsigned c, u64 d, word_pair pair) {
  out[0] = a;
  out[1] = b;
  out[2] = c;
  out[3] = d;
  out[4] = pair.first;
  out[5] = pair.second;
}
}
