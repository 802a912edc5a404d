// A CUDA program's use of coaster.hpp: raw pointers for its own kernels, and launches in a graph capture.
// The tests compile it with nvcc, and do not run it.
#include <coaster.hpp>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

using namespace coaster;

__global__ void widen(float *out, const __half *in) { out[threadIdx.x] = in[threadIdx.x]; }

cudaGraph_t capture(const Backend &backend, const Kernel &kernel, const Tensor &halves, cudaStream_t raw) {
  const Stream stream = Stream::from_raw(backend, raw);
  const Memory in = halves.acquire(backend, CO_READ), out(backend, 32 * sizeof(float));
  cudaGraph_t graph = nullptr;
  cudaStreamBeginCapture(raw, cudaStreamCaptureModeGlobal);
  widen<<<1, 32, 0, raw>>>(out.as_cuda<float>(stream), in.as_cuda<const __half>(stream));
  launch(stream, kernel, 32, out, reads(halves), 2.0f, __half{}, float2{});
  launch(stream, kernel, 1);
  cudaStreamEndCapture(raw, &graph);
  return graph;
}

float first_element(const Tensor &halves) { return halves.borrow<const __half>(Backend(CO_NATIVE))[0]; }
