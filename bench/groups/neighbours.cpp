// Transfers among other threads and processes, each beside the driver's copy in the same situation.
// The figures are sums over stretches of transfers, since a median would hide lost time slices.
#include "groups/both_ways.hpp"
#include "groups/groups.hpp"
#include "harness/member.hpp"

#include <list>
#include <thread>

namespace {

using Members = std::list<Member>;

constexpr size_t largest_size = 256 * MiB;
constexpr size_t rounds = 3;
// A stretch under load has to span many time slices.
constexpr double quiet_stretch = 0.015, loaded_stretch = 0.05;
const Target as_fast_as_driver = times_peer(0.95);

Members start_members(const Bench &bench, Start start, size_t count = 1) {
  Members members;
  while (members.size() < count) members.emplace_back(bench, start, bench.bounded(largest_size));
  return members;
}

void check_bytes(const Members &members, size_t size) {
  for (const Member &member : members) member.begin_check(size);
  for (const Member &member : members) member.finish();
}

// Keeps every core busy while it lives.
class Load {
public:
  Load() {
    while (threads_.size() < usable_cores())
      threads_.emplace_back([](std::stop_token stop) {
        while (!stop.stop_requested()) continue;
      });
  }

private:
  std::vector<std::jthread> threads_;
};

struct Contender {
  const Members &members;
  Mover mover;
  Effort sum = {};

  void run(Direction direction, size_t size, double seconds) {
    for (const Member &member : members) member.begin_transfers(mover, direction, size, seconds);
    for (const Member &member : members) {
      const Effort effort = member.finish();
      sum.bytes += effort.bytes;
      sum.seconds += effort.seconds / members.size();
      sum.cpu_seconds += effort.cpu_seconds;
    }
  }
  double rate() const { return sum.bytes / sum.seconds / 1e9; }
  double cpu_ms_per_gb() const { return 1e3 * sum.cpu_seconds / (sum.bytes / 1e9); }
};

struct Situation {
  std::string name;
  std::vector<size_t> sizes = {MiB, 16 * MiB, largest_size};
  double stretch = quiet_stretch;
  Target target = as_fast_as_driver;
  // If set, the peer is Coaster in this process, and not the driver.
  const Members *unbound = nullptr;
};

void measure_size(Bench &bench, const Members &members, const Situation &situation, size_t size) {
  const std::string peer_name = situation.unbound ? "unbound" : bench.new_driver()->names().transfer;
  for (Direction direction : {Direction::Up, Direction::Down}) {
    Contender coaster{members, Mover::Coaster};
    Contender peer =
        situation.unbound ? Contender{*situation.unbound, Mover::Coaster} : Contender{members, Mover::Peer};
    for (size_t round = 0; round < (bench.settings.quick ? 1 : rounds * bench.settings.effort); round++)
      for (Contender *contender : {&coaster, &peer})
        contender->run(direction, size, bench.settings.quick ? 0 : situation.stretch);
    const std::string name =
        std::string(direction_name(direction)) + " " + size_text(size) + ", " + situation.name;
    bench.report(name, {"GB/s", coaster.rate(), peer_name, peer.rate(), {}, {situation.target}});
    if (size < bench.bounded(16 * MiB) || situation.unbound) continue;
    const Targets at_most_twice = bench.on_gpu() ? Targets{times_peer(0.5)} : Targets{};
    bench.report(name + ", CPU time per GB",
                 {"ms", coaster.cpu_ms_per_gb(), peer_name, peer.cpu_ms_per_gb(), {}, at_most_twice});
  }
  check_bytes(members, size);
}

void measure(Bench &bench, const Members &members, const Situation &situation) {
  for (size_t size : situation.sizes)
    if (size == bench.bounded(size) || size == largest_size)
      bench.attempt(size_text(size) + ", " + situation.name,
                    [&] { measure_size(bench, members, situation, bench.bounded(size)); });
}

// A member sets itself up at its first order.
Members ready_members(const Bench &bench, Start start, size_t count = 1) {
  Members members = start_members(bench, start, count);
  check_bytes(members, MiB);
  return members;
}

} // namespace

void bench_sustained(Bench &bench) {
  const Members members = ready_members(bench, Start::Plain);
  const Target target = bench.on_gpu() ? times_peer(1.5) : as_fast_as_driver;
  measure(
      bench, members,
      {.name = "sustained", .sizes = {256 * KiB, MiB, 16 * MiB, 64 * MiB, largest_size}, .target = target});
}

void bench_one_core(Bench &bench) { measure(bench, ready_members(bench, Start::OneCore), {"one core"}); }

void bench_openmp(Bench &bench) {
  const Members bound = ready_members(bench, Start::BoundByOpenMp),
                unbound = ready_members(bench, Start::Plain);
  measure(bench, bound, {.name = "OMP_PROC_BIND", .target = times_peer(0.9), .unbound = &unbound});
}

void bench_busy(Bench &bench) {
  const Members members = ready_members(bench, Start::Plain);
  const Load load;
  measure(bench, members, {.name = "every core busy", .stretch = loaded_stretch});
}

void bench_priority(Bench &bench) {
  const Members members = ready_members(bench, Start::LowPriorityThreadFirst);
  const Load load;
  measure(bench, members, {.name = "busy after a low-priority thread", .stretch = loaded_stretch});
}

void bench_processes(Bench &bench) {
  constexpr size_t count = 8;
  const size_t copies_in_host_memory = bench.on_gpu() ? 2 : 4;
  if (count * bench.bounded(largest_size) * copies_in_host_memory * 2 >
      proc_bytes("/proc/meminfo", "MemAvailable"))
    throw Skipped("too little free host memory");
  measure(bench, ready_members(bench, Start::Plain, count),
          {.name = "8 processes", .stretch = loaded_stretch});
}
