// Plugin: PyTorch's caching allocator.
#include "peers/allocator.hpp"

#include <c10/cuda/CUDACachingAllocator.h>

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

class TorchAllocator final : public Allocator {
public:
  TorchAllocator() { caching::init(c10::cuda::device_count()); }
  ~TorchAllocator() override { caching::emptyCache(); }

  uintptr_t allocate(size_t size, uintptr_t stream) override {
    return reinterpret_cast<uintptr_t>(
        caching::raw_alloc_with_stream(size, reinterpret_cast<cudaStream_t>(stream)));
  }
  void release(uintptr_t block, size_t, uintptr_t) override {
    caching::raw_delete(reinterpret_cast<void *>(block));
  }
};

} // namespace

extern "C" Allocator *make_caching(size_t) { return new TorchAllocator; }
