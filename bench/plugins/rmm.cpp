// Plugin: the pool and the arena of the RAPIDS Memory Manager.
#include "peers/allocator.hpp"

#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

namespace {

template <class Resource> class RmmAllocator final : public Allocator {
public:
  explicit RmmAllocator(size_t capacity) : resource_(rmm::mr::cuda_memory_resource{}, capacity) {}

  uintptr_t allocate(size_t size, uintptr_t stream) override {
    return reinterpret_cast<uintptr_t>(resource_.allocate(as_stream(stream), size, alignment));
  }
  void release(uintptr_t block, size_t size, uintptr_t stream) override {
    resource_.deallocate(as_stream(stream), reinterpret_cast<void *>(block), size, alignment);
  }

private:
  static constexpr size_t alignment = 256;
  static cuda::stream_ref as_stream(uintptr_t stream) { return {reinterpret_cast<cudaStream_t>(stream)}; }

  Resource resource_;
};

} // namespace

extern "C" Allocator *make_pool(size_t capacity) {
  return new RmmAllocator<rmm::mr::pool_memory_resource>(capacity);
}

extern "C" Allocator *make_arena(size_t capacity) {
  return new RmmAllocator<rmm::mr::arena_memory_resource>(capacity);
}
