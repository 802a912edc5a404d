#pragma once

#include "peers/allocator.hpp"
#include "peers/driver.hpp"

#include <functional>

struct AllocatorPeer {
  std::string name;
  // Throws Skipped if the peer is not installed.
  std::function<std::unique_ptr<Allocator>(size_t capacity)> make;
  // Whether it can start with a capacity of 0.
  bool grows = true;
};

// The allocators that users of this device pick today, giving uninitialized or zeroed blocks.
std::vector<AllocatorPeer> allocator_peers(const co_device_info &device, bool zeroed);
// The stream that those allocators take for work by this driver.
uintptr_t allocator_stream(Driver &driver);
