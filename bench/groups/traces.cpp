// Replays the allocations of real jobs on one stream, each from an empty pool.
#include "groups/coaster_allocator.hpp"
#include "groups/groups.hpp"
#include "peers/allocators.hpp"
#include "peers/cuda.hpp"

#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>

namespace {

struct Trace {
  struct Event {
    bool allocates;
    size_t block;
  };
  std::vector<Event> events;
  std::vector<size_t> sizes;
  size_t peak = 0;
};

// A quick run takes the start of the trace, with a thousandth of each size.
Trace read_trace(const std::string &name, bool quick) {
  const auto path =
      std::filesystem::read_symlink("/proc/self/exe").parent_path() / "traces" / (name + ".trace");
  std::ifstream file(path);
  if (!file) throw std::runtime_error("cannot read " + path.string());
  Trace trace;
  size_t live = 0, number;
  for (char sign; file >> sign >> number && !(quick && trace.events.size() == 2000);) {
    if (sign == '+') {
      trace.events.push_back({true, trace.sizes.size()});
      live += trace.sizes.emplace_back(quick ? number / 1000 + 1 : number);
      trace.peak = std::max(trace.peak, live);
    } else {
      trace.events.push_back({false, number});
      live -= trace.sizes.at(number);
    }
  }
  return trace;
}

class Replay {
public:
  Replay(const Trace &trace, Allocator &allocator, uintptr_t stream)
      : trace_(trace), allocator_(allocator), stream_(stream), blocks_(trace.sizes.size()) {}
  ~Replay() {
    for (size_t block = 0; block < blocks_.size(); block++)
      if (blocks_[block] != 0) release(block);
  }

  // Returns the seconds that it took. observe(event, block) runs after an allocation, and before a free.
  template <class Observer> double run(Observer observe) {
    const double start = now();
    for (const Trace::Event &event : trace_.events) {
      if (event.allocates) blocks_[event.block] = allocator_.allocate(trace_.sizes[event.block], stream_);
      observe(event, blocks_[event.block]);
      if (!event.allocates) release(event.block);
    }
    return now() - start;
  }
  double run() {
    return run([](const Trace::Event &, uintptr_t) {});
  }

private:
  void release(size_t block) {
    allocator_.release(std::exchange(blocks_[block], 0), trace_.sizes[block], stream_);
  }

  const Trace &trace_;
  Allocator &allocator_;
  uintptr_t stream_;
  std::vector<uintptr_t> blocks_;
};

// The most memory that a CUDA device has lost since this was made. On the host it stays 0.
class DeviceGauge {
public:
  explicit DeviceGauge(Driver &driver) : cuda_(dynamic_cast<CudaDriver *>(&driver)), start_(free_bytes()) {}
  void read() { most_ = std::max(most_, start_ - std::min(start_, free_bytes())); }
  size_t most_taken() const { return most_; }

private:
  size_t free_bytes() const { return cuda_ ? cuda_->cu.free_bytes() : 0; }

  CudaDriver *cuda_;
  size_t start_, most_ = 0;
};

class LiveRanges {
public:
  void add(uintptr_t address, size_t size) {
    const auto after = ends_.upper_bound(address);
    if (after != ends_.end() && after->second < address + size)
      throw std::runtime_error("two live blocks overlap");
    ends_.emplace(address + size, address);
  }
  void remove(uintptr_t address, size_t size) { ends_.erase(address + size); }

private:
  std::map<uintptr_t, uintptr_t> ends_; // to the start of each range
};

struct Footprint {
  size_t reserved = 0, taken = 0, driver_allocations = 0;
};

// Looking at the statistics takes time, so this replay is not the timed one.
Footprint watch_coaster(Bench &bench, const Trace &trace, Driver &driver) {
  const coaster::Backend backend = open_backend(bench.framework);
  const coaster::Stream stream(backend);
  CoasterAllocator allocator(backend, bench.framework, CO_MEM_UNINITIALIZED);
  DeviceGauge gauge(driver);
  LiveRanges live;
  Footprint most;
  Replay(trace, allocator, stream.get().id).run([&](const Trace::Event &event, uintptr_t block) {
    const uintptr_t address = CoasterAllocator::address_of(bench.framework, block, stream.get().id);
    if (!event.allocates) return live.remove(address, trace.sizes[event.block]);
    live.add(address, trace.sizes[event.block]);
    const co_stats stats = backend.stats();
    most.reserved = std::max<size_t>(most.reserved, stats.reserved_bytes);
    if (std::exchange(most.driver_allocations, stats.driver_allocations) != stats.driver_allocations)
      gauge.read();
  });
  most.taken = gauge.most_taken();
  backend.trim();
  return most;
}

double time_coaster(Bench &bench, const Trace &trace) {
  const coaster::Backend backend = open_backend(bench.framework);
  const coaster::Stream stream(backend);
  CoasterAllocator allocator(backend, bench.framework, CO_MEM_UNINITIALIZED);
  const double seconds = Replay(trace, allocator, stream.get().id).run();
  backend.trim();
  return seconds;
}

void measure_trace(Bench &bench, const std::string &name) {
  const Trace trace = read_trace(name, bench.settings.quick);
  if ((bench.on_gpu() ? 2 : 1.2) * trace.peak > bench.device.memory_bytes)
    throw Skipped("too little device memory");
  const auto over_peak = [&](size_t bytes) { return double(bytes) / trace.peak; };
  const auto driver = bench.new_driver();
  const Footprint ours = watch_coaster(bench, trace, *driver);
  bench.report(name + ", reserved", {"x peak", over_peak(ours.reserved), "-", {}, {}, {at_most(1.2)}});
  bench.report(name + ", driver allocations",
               {"calls", double(ours.driver_allocations), "-", {}, {}, {at_most(500)}});
  const size_t samples = bench.settings.quick ? 1 : bench.settings.effort;
  const Rounds rounds{samples, 0, INFINITY};
  const double our_seconds = interleave({[&] { return time_coaster(bench, trace); }}, rounds)[0];

  for (const AllocatorPeer &peer : allocator_peers(bench.device, false)) {
    if (!peer.grows) continue;
    bench.attempt(name + ", against " + peer.name, [&] {
      size_t taken = 0;
      const Trial replay = [&] {
        DeviceGauge gauge(*driver);
        const auto allocator = peer.make(0);
        const double seconds = Replay(trace, *allocator, allocator_stream(*driver)).run();
        // These peers give nothing back unasked, so they end with their most.
        gauge.read();
        taken = gauge.most_taken();
        return seconds;
      };
      const double seconds = interleave({replay}, rounds)[0];
      bench.report(name + ", time against " + peer.name, {"ms", our_seconds * 1e3, peer.name, seconds * 1e3});
      if (taken > 0)
        bench.report(name + ", taken from the device against " + peer.name,
                     {"x peak", over_peak(ours.taken), peer.name, over_peak(taken)});
    });
  }
}

} // namespace

void bench_traces(Bench &bench) {
  for (const char *name : {"generate", "train", "vision", "encoder", "translate", "experts", "fixed"})
    bench.attempt(name, [&] { measure_trace(bench, name); });
}
