// The hardware's limit for transfers: the driver copying between its own pinned and device memory.
#pragma once

#include "harness/bench.hpp"

class Bus {
public:
  explicit Bus(const Bench &bench);

  // Moves size bytes and waits for them. These do nothing on the native backend, which has no bus.
  void transfer(Direction direction, size_t size);
  void transfer_both_ways(size_t size);
  bool exists() const { return pinned_ != nullptr; }

private:
  void queue(Direction direction, size_t size);
  Driver &driver(Direction direction) { return direction == Direction::Up ? *up_ : *down_; }

  size_t capacity_, position_ = 0;
  std::unique_ptr<Driver> up_, down_;
  byte *pinned_ = nullptr;
  Buffer buffers_[2];
};
