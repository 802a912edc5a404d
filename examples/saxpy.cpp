// Computes y += a * x once on each framework that this machine has. The tensors follow the kernels.
#include <algorithm>
#include <coaster.hpp>
#include <iostream>
#include <numeric>

namespace {

constexpr size_t items = 1 << 16;

void saxpy(const size_t begin[3], const size_t end[3], void *const *args) {
  const float a = *static_cast<const float *>(args[0]);
  const auto *x = static_cast<const float *>(args[1]);
  auto *y = static_cast<float *>(args[2]);
  for (size_t i = begin[0]; i < end[0]; i++) y[i] += a * x[i];
}

constexpr const char *opencl_c = R"(
  kernel void saxpy(float a, global const float *x, global float *y) {
    size_t i = get_global_id(0);
    y[i] += a * x[i];
  })";

constexpr const char *cuda_c = R"(
  extern "C" __global__ void saxpy(float a, const float *x, float *y) {
    size_t i = (size_t)blockIdx.x * blockDim.x + threadIdx.x;
    y[i] += a * x[i];
  })";

coaster::Kernel build_kernel(const coaster::Backend &backend) {
  switch (backend.info().framework) {
  case CO_CUDA:
    return {coaster::Program(backend, CO_CUDA_C, cuda_c), "saxpy"};
  case CO_OPENCL:
    return {coaster::Program(backend, CO_OPENCL_C, opencl_c), "saxpy"};
  default:
    return {backend, saxpy};
  }
}

} // namespace

int main() {
  const coaster::Backend host(CO_NATIVE);
  const auto x = coaster::Tensor::zeros<float>({items}), y = coaster::Tensor::zeros<float>({items});
  {
    const auto values = x.borrow<float>(host, CO_DISCARD);
    std::iota(values.begin(), values.end(), 0.0f);
  }

  const float a = 2;
  float total = 0;
  for (const co_framework framework : {CO_CUDA, CO_OPENCL, CO_NATIVE}) {
    try {
      const coaster::Backend backend(framework);
      coaster::launch(build_kernel(backend), items, a, coaster::reads(x), y);
      total += a;
      std::cout << "Ran on " << backend.info().name << '\n';
    } catch (const coaster::Error &error) {
      if (error.status() != CO_ERR_UNAVAILABLE) throw;
      std::cout << "Skipped a framework: " << error.what() << '\n';
    }
  }

  const auto xs = x.borrow<const float>(host), ys = y.borrow<const float>(host);
  const bool right =
      std::equal(xs.begin(), xs.end(), ys.begin(), [&](float in, float out) { return out == total * in; });
  std::cout << "y = " << total << " x is " << (right ? "right" : "WRONG") << '\n';
  return right && total > 0 ? 0 : 1;
}
