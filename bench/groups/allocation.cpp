// Allocation against the allocators that users pick today.
#include "groups/churn.hpp"
#include "groups/coaster_allocator.hpp"
#include "groups/groups.hpp"
#include "peers/allocators.hpp"

namespace {

struct Workload {
  size_t threads, live;
  bool zeroed = false;

  std::string name() const {
    return std::string(zeroed ? "zeroed, " : "") + count_text(live) + " live" +
           (threads > 1 ? " on each of " + count_text(threads) + " threads" : "");
  }
  // The mean block is 0.42 MiB, which leaves a pool room to fragment.
  size_t capacity() const { return threads * live * MiB + GiB; }
};

Targets targets_for(co_framework framework, const Workload &workload) {
  if (workload.zeroed) return {not_behind};
  if (framework == CO_CUDA) return {times_peer(workload.threads > 1 ? 50 : 5)};
  return {workload.live > 1 && workload.threads == 1 ? times_peer(2) : not_behind};
}

// Coaster is paired with one peer at a time, since all their blocks together could fill the device.
void measure_churn(Bench &bench, const Workload &workload) {
  if (!bench.settings.quick && 3 * workload.capacity() > bench.device.memory_bytes && bench.on_gpu())
    throw Skipped("too little device memory");
  const double round = bench.settings.quick ? 0 : 0.004, warm_up = 40 * round * bench.settings.effort;
  const coaster::Backend backend = open_backend(bench.framework);
  Team team(workload.threads);
  std::vector<coaster::Stream> streams;
  std::vector<std::unique_ptr<Driver>> drivers;
  std::vector<uintptr_t> stream_ids, peer_streams;
  for (size_t member = 0; member < team.size(); member++) {
    stream_ids.push_back(streams.emplace_back(backend).get().id);
    peer_streams.push_back(allocator_stream(*drivers.emplace_back(bench.new_driver())));
  }
  team.run([&](size_t member) { drivers[member]->attach_thread(); });

  const uint32_t flags = workload.zeroed ? 0 : CO_MEM_UNINITIALIZED;
  Churn ours(team, std::make_unique<CoasterAllocator>(backend, bench.framework, flags), stream_ids,
             workload.live);
  ours.warm_up(warm_up);
  std::function<void(size_t)> settle_ours, settle_theirs;
  if (workload.zeroed) {
    settle_ours = [&](size_t member) { streams[member].synchronize(); };
    settle_theirs = [&](size_t member) { drivers[member]->finish(); };
  }
  for (const AllocatorPeer &peer : allocator_peers(bench.device, workload.zeroed)) {
    bench.row(workload.name() + ", against " + peer.name, [&] {
      Churn theirs(team, peer.make(workload.capacity()), peer_streams, workload.live);
      theirs.warm_up(warm_up);
      const Timings seconds = bench.compare(
          {[&] { return ours.run(round, settle_ours); }, [&] { return theirs.run(round, settle_theirs); }});
      return as_cost(seconds, peer.name, targets_for(bench.framework, workload));
    });
    // Frees in stream order must finish before the next workload's streams can reuse their blocks.
    for (const auto &driver : drivers) driver->finish();
  }
  ours.expect_disjoint([&](uintptr_t block, uintptr_t stream) {
    return CoasterAllocator::address_of(bench.framework, block, stream);
  });
}

Result measure_lifetime(Bench &bench, size_t size) {
  const auto driver = bench.new_driver();
  Windows windows = bench.windows(size);
  const byte *source = random_bytes(windows.span());
  const auto allocate_and_fill = [&](const byte *host) {
    co_mem memory;
    check(co_alloc(bench.backend, size, &memory));
    coaster::Memory owner(memory);
    check(co_sync_in(memory, 0, host, size));
    return owner;
  };
  expect_same(read_back(allocate_and_fill(source), size), source, {size});
  const size_t calls = size < MiB ? 16 : 1;
  const Timings seconds = bench.compare({
      timed(calls, [&] { allocate_and_fill(source + windows.next()); }),
      timed(calls, [&] { driver->upload(driver->allocate(size), source + windows.next(), size); }),
  });
  const std::string peer = driver->names().allocate + " + " + driver->names().transfer;
  if (size < MiB) return as_cost(seconds, peer, {not_behind});
  return as_rate(size, seconds, peer, {bench.framework == CO_NATIVE ? times_peer(5) : not_behind});
}

Result measure_first_pinned(Bench &bench, size_t size) {
  const auto driver = bench.new_driver();
  const size_t sample = size / 64;
  const coaster::Memory on_device = random_memory(bench.backend, sample);
  const Trial coaster = [&] {
    bench.backend.trim();
    const double start = now();
    const coaster::Memory pinned(bench.backend, size, CO_MEM_PINNED);
    pinned.as_native<byte>();
    const double seconds = now() - start;
    check(co_copy(pinned, size - sample, on_device, 0, sample, CO_BLOCKING));
    expect_same(pinned.as_native<const byte>() + size - sample, random_bytes(sample), {sample});
    return seconds;
  };
  const Trial peer = [&] {
    Buffer pinned;
    return seconds_per_call(1, [&] { pinned = driver->pin(size); });
  };
  return as_rate(size, bench.compare({coaster, peer}), driver->names().pin,
                 {bench.framework == CO_CUDA ? times_peer(5) : not_behind});
}

} // namespace

void bench_alloc(Bench &bench) {
  const size_t some = bench.bounded_count(1000), many = bench.settings.quick ? 64 : 20'000;
  for (const Workload &workload :
       {Workload{1, 1}, {1, some}, {1, many}, {8, some}, {1, 1, true}, {1, some, true}})
    bench.attempt(workload.name(), [&] { measure_churn(bench, workload); });
}

void bench_lifetime(Bench &bench) {
  for (size_t size : {4 * KiB, bench.bounded(256 * MiB)})
    bench.row("allocate, sync in and free " + size_text(size), [&] { return measure_lifetime(bench, size); });
}

void bench_pinned(Bench &bench) {
  // Only CUDA has a target, so OpenCL gets a size that takes less time.
  const size_t size = bench.bounded(bench.framework == CO_CUDA ? GiB : 128 * MiB);
  bench.row("first pinned " + size_text(size), [&] { return measure_first_pinned(bench, size); });
}
