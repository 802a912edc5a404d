typedef struct {
  ulong first, second;
} word_pair;

kernel void axpy(global uchar *y, global const uchar *x, uint a) {
  size_t i = get_global_id(0);
  y[i] = y[i] * a + x[i];
}

kernel void ramp(global uchar *y, uint first) {
  size_t i = get_global_id(0);
  y[i] = first + 7 * i + i / 256;
}

kernel void number_items(global uint *out, uint nx, uint ny) {
  uint n = (get_global_id(2) * ny + get_global_id(1)) * nx + get_global_id(0);
  out[n] += n + 1;
}

kernel void mirror(global uchar *out, global const uchar *in, local uchar *scratch) {
  scratch[get_local_id(0)] = in[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  out[get_global_id(0)] = scratch[get_local_size(0) - 1 - get_local_id(0)];
}

kernel void store_values(global ulong *out, uchar a, ushort b, uint c, ulong d, word_pair pair) {
  out[0] = a;
  out[1] = b;
  out[2] = c;
  out[3] = d;
  out[4] = pair.first;
  out[5] = pair.second;
}
