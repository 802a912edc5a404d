// What a pool keeps and gives back. Each row has a new backend.
#include "groups/groups.hpp"

namespace {

using Blocks = std::vector<coaster::Memory>;

Blocks allocate(const coaster::Backend &backend, size_t count, size_t size, uint32_t flags = 0) {
  Blocks blocks;
  while (blocks.size() < count) blocks.emplace_back(backend, size, flags | CO_MEM_UNINITIALIZED);
  return blocks;
}

Result reserved_over_live(size_t reserved, size_t live) {
  return {"x live", double(reserved) / live, "-", {}, {}, {at_most(1.2)}};
}

size_t working_set(const Bench &bench) {
  return bench.settings.quick ? 256 * MiB : std::min<size_t>(16 * GiB, bench.device.memory_bytes / 4);
}

// The row fails if the driver cannot have the memory. The peer frees as many buffers of the driver's own.
Result measure_handover(Bench &bench, size_t gibibytes) {
  const coaster::Backend backend = open_backend(bench.framework);
  const auto driver = bench.new_driver();
  const auto hand_over = [&](auto &blocks) {
    const double start = now();
    blocks.clear();
    const Buffer all = driver->allocate(gibibytes * GiB);
    return (now() - start) * 1e3;
  };
  std::vector<Buffer> buffers;
  while (buffers.size() < gibibytes) buffers.push_back(driver->allocate(GiB));
  const double theirs = hand_over(buffers);
  Blocks blocks = allocate(backend, gibibytes, GiB);
  return {"ms", hand_over(blocks), "cuMemFree", theirs};
}

Result measure_phases(Bench &bench) {
  const coaster::Backend backend = open_backend(bench.framework);
  size_t most = 0;
  for (size_t size : {20 * MiB, 250 * MiB, 70 * MiB, 6 * MiB, 130 * MiB}) {
    const Blocks blocks = allocate(backend, working_set(bench) / size, size);
    most = std::max<size_t>(most, backend.stats().reserved_bytes);
  }
  return reserved_over_live(most, backend.stats().peak_live_bytes);
}

Result measure_survivors(Bench &bench) {
  constexpr size_t size = 34 * MiB, one_in = 20;
  const coaster::Backend backend = open_backend(bench.framework);
  Blocks blocks = allocate(
      backend, std::min<size_t>(bench.bounded_count(600), bench.device.memory_bytes / 2 / size), size);
  for (size_t index = 0; index < blocks.size(); index++)
    if (index % one_in != 0) blocks[index].reset();
  backend.trim();
  return reserved_over_live(backend.stats().reserved_bytes, backend.stats().live_bytes);
}

Result measure_filling(Bench &bench, size_t limit, size_t size) {
  const coaster::Backend backend = open_backend(bench.framework, limit);
  Blocks blocks;
  for (co_mem block; co_alloc_with(backend, size, CO_MEM_UNINITIALIZED, &block) == CO_OK;)
    blocks.emplace_back(block);
  const size_t possible = limit / size;
  return {"% unused", 100 - 100.0 * blocks.size() / possible, "-", {}, {}, {at_most(5)}};
}

void measure_loop(Bench &bench, const std::string &name, size_t total, uint32_t flags) {
  const coaster::Backend backend = open_backend(bench.framework);
  const auto round = [&] {
    const Blocks large = allocate(backend, 8, total / 16, flags),
                 middling = allocate(backend, 128, total / 256, flags),
                 small = allocate(backend, 1000, 3000, flags);
  };
  seconds_per_call(3, round);
  const size_t before = backend.stats().driver_allocations;
  const double seconds = seconds_per_call(20, round);
  bench.report(name + ", driver allocations after round 3",
               {"calls", double(backend.stats().driver_allocations - before), "-", {}, {}, {at_most(0)}});
  bench.report(name + ", a later round", {"us", seconds * 1e6});
}

} // namespace

void bench_pools(Bench &bench) {
  const size_t gibibytes =
      bench.settings.quick ? 1 : std::min<size_t>(60, bench.device.memory_bytes / GiB * 4 / 5);
  if (bench.framework == CO_CUDA && bench.device.memory_bytes >= 2 * GiB)
    bench.row("free " + size_text(gibibytes * GiB) + ", then cuMemAlloc it",
              [&] { return measure_handover(bench, gibibytes); });
  bench.row("phases of five block sizes, reserved", [&] { return measure_phases(bench); });
  bench.row("1 in 20 blocks of 34 MiB kept, reserved after a trim", [&] { return measure_survivors(bench); });
  bench.row("a limit of 768 MiB filled with blocks of 3,375,910 B",
            [&] { return measure_filling(bench, 768 * MiB, 3'375'910); });
  bench.attempt("loop", [&] { measure_loop(bench, "loop of 1,136 blocks", working_set(bench), 0); });
  if (bench.framework == CO_CUDA)
    bench.attempt("pinned loop", [&] {
      measure_loop(bench, "loop of 1,136 pinned blocks", bench.bounded(512 * MiB), CO_MEM_PINNED);
    });
}
