// Coaster as PyTorch's pluggable allocator, for one device. It needs none of PyTorch's headers.
#include <algorithm>
#include <coaster.hpp>
#include <mutex>
#include <unordered_map>

namespace {

struct State {
  std::mutex mutex;
  const coaster::Backend backend{CO_CUDA};
  std::unordered_map<void *, coaster::Stream> streams;
  std::unordered_map<void *, coaster::Memory> blocks;
  bool is_watching = false;
  uint64_t most_reserved = 0;
};

State &state() {
  static State *instance = new State; // never destroyed: PyTorch frees while the process exits
  return *instance;
}

} // namespace

// An exception from here reaches Python as a RuntimeError.
extern "C" void *allocate(size_t size, int, void *raw_stream) {
  if (size == 0) return nullptr;
  State &self = state();
  const std::lock_guard lock(self.mutex);
  coaster::Stream &stream = self.streams[raw_stream];
  if (!stream) stream = coaster::Stream::from_raw(self.backend, raw_stream);
  coaster::Memory memory(self.backend, size, CO_MEM_UNINITIALIZED);
  void *pointer = memory.as_cuda<void>(stream);
  self.blocks.emplace(pointer, std::move(memory));
  if (self.is_watching)
    self.most_reserved = std::max(self.most_reserved, self.backend.stats().reserved_bytes);
  return pointer;
}

extern "C" void release(void *pointer, size_t, int, void *) {
  const std::lock_guard lock(state().mutex);
  state().blocks.erase(pointer);
}

// Following the most that is reserved costs time at each allocation.
extern "C" void watch(bool is_watching) {
  const std::lock_guard lock(state().mutex);
  state().is_watching = is_watching;
}

extern "C" void trim() { state().backend.trim(); }

// The peak of live bytes, the most that was reserved while watching, and the driver allocations.
extern "C" void footprint(uint64_t figures[3]) {
  const std::lock_guard lock(state().mutex);
  const co_stats stats = state().backend.stats();
  figures[0] = stats.peak_live_bytes;
  figures[1] = state().most_reserved;
  figures[2] = stats.driver_allocations;
}
