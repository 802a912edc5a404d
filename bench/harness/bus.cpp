#include "harness/bus.hpp"

namespace {

// Pinning is slow, so each framework's memory is pinned once and kept until the process ends.
byte *pinned_for(const Bench &bench, Driver &driver, size_t size) {
  static Buffer *const kept = new Buffer[CO_CUDA + 1];
  Buffer &pinned = kept[bench.framework];
  if (!pinned) {
    pinned = driver.pin(size);
    copy_bytes(pinned.get(), random_bytes(size), size);
  }
  return static_cast<byte *>(pinned.get());
}

} // namespace

Bus::Bus(const Bench &bench) : capacity_(bench.bounded(256 * MiB)) {
  if (bench.framework == CO_NATIVE) return;
  up_ = bench.new_driver();
  down_ = bench.new_driver();
  pinned_ = pinned_for(bench, *up_, capacity_);
  for (Buffer &buffer : buffers_) {
    buffer = up_->allocate(capacity_);
    up_->upload(buffer, pinned_, capacity_);
  }
}

void Bus::queue(Direction direction, size_t size) {
  const size_t length = std::min(size, capacity_ / 2);
  if (position_ + length > capacity_) position_ = 0;
  driver(direction).queue_transfer(
      direction, {buffers_[static_cast<size_t>(direction)].get(), position_, pinned_ + position_, length});
  position_ += Windows(length, 0).span();
  if (size > length) queue(direction, size - length);
}

void Bus::transfer(Direction direction, size_t size) {
  if (!exists()) return;
  queue(direction, size);
  driver(direction).finish();
}

void Bus::transfer_both_ways(size_t size) {
  if (!exists()) return;
  // The two directions take turns for the position, so each keeps to its own half of the memory.
  const size_t step = std::min(size, capacity_ / 2);
  position_ = 0;
  for (size_t queued = 0; queued < size; queued += step) {
    for (Direction direction : {Direction::Up, Direction::Down}) {
      queue(direction, step);
      driver(direction).flush();
    }
  }
  up_->finish();
  down_->finish();
}
