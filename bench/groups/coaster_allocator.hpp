#pragma once

#include "harness/bench.hpp"
#include "peers/allocator.hpp"

// Takes the block's address too, since that is what the peers return.
class CoasterAllocator final : public Allocator {
public:
  CoasterAllocator(co_backend backend, co_framework framework, uint32_t flags)
      : backend_(backend), framework_(framework), flags_(flags) {}

  static uintptr_t address_of(co_framework framework, uintptr_t block, uintptr_t stream) {
    void *address = nullptr;
    check(framework == CO_CUDA ? co_mem_as_cuda({block}, CO_READ_WRITE, {stream}, &address)
                               : co_mem_as_native({block}, CO_READ_WRITE, &address));
    return reinterpret_cast<uintptr_t>(address);
  }
  uintptr_t allocate(size_t size, uintptr_t stream) override {
    co_mem memory;
    check(co_alloc_with(backend_, size, flags_, &memory));
    address_of(framework_, memory.id, stream);
    return memory.id;
  }
  void release(uintptr_t block, size_t, uintptr_t) override { check(co_free({block})); }

private:
  co_backend backend_;
  co_framework framework_;
  uint32_t flags_;
};
