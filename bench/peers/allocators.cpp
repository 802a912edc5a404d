#include "peers/allocators.hpp"

#include "peers/cuda.hpp"

#include <cstdlib>

namespace {

class HostAllocator final : public Allocator {
public:
  using Allocate = void *(*)(size_t);
  using Release = void (*)(void *);
  HostAllocator(Allocate allocate, Release release) : allocate_(allocate), release_(release) {}

  uintptr_t allocate(size_t size, uintptr_t) override {
    void *block = allocate_(size);
    if (!block) throw std::bad_alloc();
    return reinterpret_cast<uintptr_t>(block);
  }
  void release(uintptr_t block, size_t, uintptr_t) override { release_(reinterpret_cast<void *>(block)); }

private:
  Allocate allocate_;
  Release release_;
};

class StreamOrderedAllocator final : public Allocator {
public:
  StreamOrderedAllocator(int ordinal, bool zeroed) : driver_(ordinal), cu_(driver_.cu), zeroed_(zeroed) {
    pool_ = cu_.retentive_pool();
  }
  // The pool outlives this object, and would keep its memory from the rows that follow.
  ~StreamOrderedAllocator() override {
    cu_.synchronize_context.unchecked();
    cu_.trim_pool.unchecked(pool_, 0);
  }

  uintptr_t allocate(size_t size, uintptr_t stream) override {
    void *block = nullptr;
    cu_.allocate_async(&block, size, reinterpret_cast<void *>(stream));
    if (zeroed_) cu_.fill_bytes(block, 0, size, reinterpret_cast<void *>(stream));
    return reinterpret_cast<uintptr_t>(block);
  }
  void release(uintptr_t block, size_t, uintptr_t stream) override {
    cu_.free_async(reinterpret_cast<void *>(block), reinterpret_cast<void *>(stream));
  }

private:
  CudaDriver driver_;
  CudaContext &cu_;
  bool zeroed_;
  void *pool_ = nullptr;
};

AllocatorPeer plugin(const char *name, const char *file, const char *entry, bool grows = true) {
  return {name,
          [=](size_t capacity) {
            return std::unique_ptr<Allocator>(Library(file).require<MakeAllocator>(entry)(capacity));
          },
          grows};
}

std::vector<AllocatorPeer> cuda_peers(int ordinal, bool zeroed) {
  const auto stream_ordered = [=](size_t) {
    return std::make_unique<StreamOrderedAllocator>(ordinal, zeroed);
  };
  if (zeroed) return {{"cuMemAllocAsync + memset", stream_ordered}};
  return {plugin("RMM pool", "coaster-bench-rmm.so", "make_pool"),
          plugin("RMM arena", "coaster-bench-rmm.so", "make_arena", false),
          plugin("PyTorch", "coaster-bench-torch.so", "make_caching"),
          {"cuMemAllocAsync", stream_ordered}};
}

std::vector<AllocatorPeer> host_peers(bool zeroed) {
  const auto glibc = [=](size_t) {
    const HostAllocator::Allocate allocate_zeroed = [](size_t size) { return std::calloc(1, size); };
    return std::make_unique<HostAllocator>(zeroed ? allocate_zeroed : std::malloc, std::free);
  };
  const auto mimalloc = [=](size_t) {
    const Library library("libmimalloc.so.2");
    return std::make_unique<HostAllocator>(
        library.require<void *(size_t)>(zeroed ? "mi_zalloc" : "mi_malloc"),
        library.require<void(void *)>("mi_free"));
  };
  return {{"glibc", glibc}, {"mimalloc", mimalloc}};
}

} // namespace

std::vector<AllocatorPeer> allocator_peers(const co_device_info &device, bool zeroed) {
  return device.framework == CO_CUDA ? cuda_peers(static_cast<int>(device.ordinal), zeroed)
                                     : host_peers(zeroed);
}

uintptr_t allocator_stream(Driver &driver) {
  const auto *cuda = dynamic_cast<CudaDriver *>(&driver);
  return cuda ? reinterpret_cast<uintptr_t>(cuda->stream) : 0;
}
