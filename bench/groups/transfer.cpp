// co_sync_in and co_sync_out against the driver's copy from ordinary memory.
#include "groups/both_ways.hpp"
#include "groups/groups.hpp"
#include "harness/team.hpp"

#include <ctime>

namespace {

const Target as_fast_as_driver = times_peer(0.95);

Targets targets_for(const Bench &bench, size_t size, Direction direction) {
  if (bench.framework == CO_NATIVE) return {times_peer(1)};
  if (!bench.on_gpu() || size < MiB) return {as_fast_as_driver};
  if (size < 16 * MiB) return {times_peer(1.5), aim(times_peer(2))};
  if (size < 256 * MiB) return {times_peer(direction == Direction::Up ? 3 : 2)};
  return {percent_of_limit(85), aim(percent_of_limit(90))};
}

void sync(Direction direction, co_mem memory, size_t offset, byte *host, size_t size) {
  check(direction == Direction::Up ? co_sync_in(memory, offset, host, size)
                                   : co_sync_out(memory, offset, host, size));
}

struct Conditions {
  std::string suffix = "";
  size_t host_misalignment = 0, offset = 0;
  double rest = 0;
  // Held only to the driver's speed, not to the targets for its size.
  bool is_handicapped = false;
};

void measure_size(Bench &bench, Bus &bus, size_t size, const Conditions &conditions) {
  const size_t offset = conditions.offset;
  const auto driver = bench.new_driver();
  const coaster::Memory memory(bench.backend, offset + size);
  const Buffer buffer = driver->allocate_touched(offset + size);
  const auto targets = [&](Direction direction) {
    return conditions.is_handicapped ? Targets{as_fast_as_driver} : targets_for(bench, size, direction);
  };
  measure_both_ways(
      bench, bus,
      {.name = size_text(size) + conditions.suffix,
       .host_rows = {size},
       .coaster = [&](Direction direction, byte *host) { sync(direction, memory, offset, host, size); },
       .peer =
           [&](Direction direction, byte *host) {
             driver->transfer(direction, {buffer.get(), offset, host, size});
           },
       .peer_name = driver->names().transfer,
       .up_targets = targets(Direction::Up),
       .down_targets = targets(Direction::Down),
       .host_misalignment = conditions.host_misalignment,
       .rest = conditions.rest});
}

void measure_sizes(Bench &bench, const std::vector<size_t> &sizes, const Conditions &conditions = {}) {
  Bus bus(bench);
  for (size_t size : sizes)
    if (size == bench.bounded(size))
      bench.attempt(size_text(size) + conditions.suffix, [&] { measure_size(bench, bus, size, conditions); });
}

// Each thread moves pieces of its own share of the host window to and from its own buffer.
void measure_threads(Bench &bench, Bus &bus, size_t size, size_t pieces, const std::string &name) {
  Team team(8);
  const size_t share = size * pieces;
  std::vector<std::unique_ptr<Driver>> drivers;
  std::vector<Buffer> buffers;
  std::vector<coaster::Memory> memories;
  for (size_t member = 0; member < team.size(); member++) {
    drivers.push_back(bench.new_driver());
    buffers.push_back(drivers.back()->allocate_touched(share));
    memories.emplace_back(bench.backend, share);
  }
  team.run([&](size_t member) { drivers[member]->attach_thread(); });
  const auto on_every_thread = [&](auto move) -> Route {
    return [&, move](Direction direction, byte *host) {
      team.run([&](size_t member) {
        for (size_t offset = 0; offset < share; offset += size)
          move(direction, member, offset, host + member * share + offset);
      });
    };
  };
  // One thread has allocated all the memories, so a lock that their handles share would show here.
  const bool is_small_native = bench.framework == CO_NATIVE && size <= 4 * KiB;
  const Targets targets{is_small_native ? times_peer(0.8) : not_behind};
  measure_both_ways(
      bench, bus,
      {.name = name,
       .host_rows = {share * team.size()},
       .coaster = on_every_thread([&](Direction direction, size_t member, size_t offset, byte *host) {
         sync(direction, memories[member], offset, host, size);
       }),
       .peer = on_every_thread([&](Direction direction, size_t member, size_t offset, byte *host) {
         drivers[member]->transfer(direction, {buffers[member].get(), offset, host, size});
       }),
       .peer_name = drivers[0]->names().transfer,
       .up_targets = targets,
       .down_targets = targets});
}

// Pinned memory is resident, so the growth of the resident set bounds what staging holds.
Result measure_staging(Bench &bench) {
  const size_t size = bench.bounded(256 * MiB);
  const coaster::Memory memory(bench.backend, size);
  const byte *source = random_bytes(size);
  scratch_bytes(size);
  memory.fill(uint32_t{1});
  const double before = proc_bytes("/proc/self/status", "VmRSS");
  check(co_sync_in(memory, 0, source, size));
  expect_same(read_back(memory, size), source, {size});
  Team(8).run([&](size_t member) { check(co_sync_in(memory, member * (size / 8), source, size / 8)); });
  const double growth = proc_bytes("/proc/self/status", "VmRSS") - before;
  return {.unit = "MiB", .coaster = std::max(growth, 0.0) / MiB, .targets = {at_most(128)}};
}

// The drivers' own threads count too, so the target leaves them 1% of a core.
Result measure_idle_cpu(double seconds) {
  const auto rest = [](double duration) {
    std::this_thread::sleep_for(std::chrono::duration<double>(duration));
  };
  rest(seconds); // Lets the drivers settle.
  const std::clock_t start = std::clock();
  rest(seconds);
  const double used = double(std::clock() - start) / CLOCKS_PER_SEC;
  return {.unit = "ms", .coaster = 1e3 * used / seconds, .targets = {at_most(10)}};
}

} // namespace

void bench_transfer(Bench &bench) {
  measure_sizes(bench,
                {4, 256, 4 * KiB, 64 * KiB, 256 * KiB, MiB, 4 * MiB, 16 * MiB, 64 * MiB, 256 * MiB, GiB});
}

void bench_odd(Bench &bench) {
  measure_sizes(bench, {1001, 100'003, MiB + 13, 16 * MiB + 3, 256 * MiB + 7},
                {.suffix = ", misaligned", .host_misalignment = 3, .offset = 5});
}

void bench_two_cores(Bench &bench) {
  measure_sizes(bench, {4 * KiB, 256 * KiB, MiB, 4 * MiB, 16 * MiB, 128 * MiB},
                {.suffix = ", two cores", .is_handicapped = true});
}

void bench_cold(Bench &bench) {
  measure_sizes(
      bench, {4 * KiB, 256 * KiB, MiB, 16 * MiB},
      {.suffix = ", after 20 ms", .rest = bench.settings.quick ? 1e-3 : 0.02, .is_handicapped = true});
}

void bench_idle(Bench &bench) {
  const double second = bench.settings.quick ? 1e-3 : 1;
  bench.row("memory that staging keeps resident", [&] { return measure_staging(bench); });
  bench.row("CPU time per idle second", [&] { return measure_idle_cpu(second / 4); });
  measure_sizes(bench, {MiB}, {.suffix = ", after an idle second", .rest = second, .is_handicapped = true});
}

void bench_huge(Bench &bench) {
  const size_t size = bench.bounded(4 * GiB), copies_in_host_memory = bench.on_gpu() ? 2 : 4;
  if (size > bench.device.max_alloc_bytes) throw Skipped("the device's largest buffer is smaller");
  if (size * copies_in_host_memory * 3 / 2 > proc_bytes("/proc/meminfo", "MemAvailable"))
    throw Skipped("too little free host memory");
  measure_sizes(bench, {size});
}

void bench_threads(Bench &bench) {
  Bus bus(bench);
  for (auto [size, pieces] : {std::pair<size_t, size_t>{4 * KiB, 128}, {MiB, 8}, {16 * MiB, 1}}) {
    if (bench.bounded(8 * size) != 8 * size) continue;
    const std::string name = size_text(size) + ", 8 threads";
    const size_t count = bench.bounded_count(pieces), piece = size;
    bench.attempt(name, [&] { measure_threads(bench, bus, piece, count, name); });
  }
}
