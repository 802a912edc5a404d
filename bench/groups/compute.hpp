// What the groups that run kernels share.
#pragma once

#include "harness/bench.hpp"

inline coaster::Kernel load_kernel(const coaster::Backend &backend, Operation operation) {
  const co_framework framework = backend.info().framework;
  if (framework == CO_NATIVE)
    return coaster::Kernel(backend.get(), operation == Operation::Add ? add_range : increment_range);
  const coaster::Program program = framework == CO_CUDA
                                       ? coaster::Program(backend, CO_CUDA_BINARY, ptx_kernels)
                                       : coaster::Program(backend, CO_OPENCL_C, opencl_kernels);
  return coaster::Kernel(program.get(), kernel_name(operation));
}

// One item for each word, in the blocks that the peers use.
inline co_grid grid_over(size_t size) { return coaster::Grid(size / 4).with_local(items_per_block); }

inline co_arg argument(co_mem memory) { return {memory, {}, nullptr, 0, CO_READ_WRITE, 0}; }
inline co_arg argument(co_tensor tensor, co_access access = CO_READ_WRITE) {
  return {{}, tensor, nullptr, 0, access, 0};
}

// A tensor of words whose only copy is on the host.
inline coaster::Tensor tensor_of(co_backend host, const byte *contents, size_t size) {
  coaster::Tensor tensor(CO_U32, {size / 4});
  copy_bytes(tensor.borrow<uint32_t>(host, CO_DISCARD).data(), contents, size);
  return tensor;
}

inline void expect_tensor_incremented(co_backend host, const coaster::Tensor &tensor, const byte *original,
                                      uint32_t times) {
  const auto words = tensor.borrow<const uint32_t>(host);
  expect_incremented(words.data(), original, 4 * words.size(), times);
}
