// What the allocation benchmark asks of an allocator, its plugins included.
#pragma once

#include <cstddef>
#include <cstdint>

class Allocator {
public:
  virtual ~Allocator() = default;
  // A block is a pointer or a handle. Each thread names a stream of its own, of the allocator's kind.
  virtual uintptr_t allocate(size_t size, uintptr_t stream) = 0;
  virtual void release(uintptr_t block, size_t size, uintptr_t stream) = 0;
};

// A plugin's entry points have this type. capacity is enough for the workload, should a pool need it.
using MakeAllocator = Allocator *(size_t capacity);
