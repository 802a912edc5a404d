#include "groups/both_ways.hpp"

#include <thread>

namespace {

// A second round trip by a slow peer would cost more than its measurement.
constexpr size_t largest_checked_for_peer = 32 * MiB;
constexpr size_t smallest_shown_as_rate = 64 * KiB;

class HostSide {
public:
  HostSide(const Bench &bench, const TransferCase &transfer)
      : rows_(transfer.host_rows), misalignment_(transfer.host_misalignment),
        windows_(bench.windows(rows_.extent() + misalignment_)),
        source_(const_cast<byte *>(random_bytes(windows_.span()))), sink_(scratch_bytes(windows_.span())) {}

  byte *next(Direction direction) {
    return (direction == Direction::Up ? source_ : sink_) + windows_.next() + misalignment_;
  }

  void check_round_trip(const Route &route) {
    byte *sent = next(Direction::Up), *received = next(Direction::Down);
    poison(received, rows_.extent());
    route(Direction::Up, sent);
    route(Direction::Down, received);
    expect_same(received, sent, rows_);
  }

private:
  Rows rows_;
  size_t misalignment_;
  Windows windows_;
  byte *source_, *sink_;
};

Timings time_direction(Bench &bench, Bus &bus, const TransferCase &transfer, HostSide &host,
                       Direction direction) {
  const size_t payload = transfer.host_rows.payload();
  const size_t calls =
      transfer.rest > 0 ? 1 : std::clamp<size_t>(32 * MiB / transfer.host_rows.extent(), 1, 16);
  const auto trial_of = [&](const Route &route) -> Trial {
    return [&] {
      if (transfer.rest > 0) std::this_thread::sleep_for(std::chrono::duration<double>(transfer.rest));
      return seconds_per_call(calls, [&] { route(direction, host.next(direction)); });
    };
  };
  std::vector<Trial> trials{trial_of(transfer.coaster), trial_of(transfer.peer)};
  if (transfer.rest > 0) return bench.compare_slow(trials, transfer.rest < 1 ? 5 : 1);
  if (bus.exists()) trials.push_back(timed(calls, [&] { bus.transfer(direction, payload); }));
  return payload > GiB ? bench.compare_slow(trials, 1) : bench.compare(trials);
}

} // namespace

void measure_both_ways(Bench &bench, Bus &bus, const TransferCase &transfer) {
  const size_t payload = transfer.host_rows.payload();
  HostSide host(bench, transfer);
  if (payload <= largest_checked_for_peer) host.check_round_trip(transfer.peer);
  host.check_round_trip(transfer.coaster);
  for (Direction direction : {Direction::Up, Direction::Down}) {
    const Timings seconds = time_direction(bench, bus, transfer, host, direction);
    const Targets &targets = direction == Direction::Up ? transfer.up_targets : transfer.down_targets;
    bench.report(direction_name(direction) + (" " + transfer.name),
                 payload < smallest_shown_as_rate ? as_cost(seconds, transfer.peer_name, targets)
                                                  : as_rate(payload, seconds, transfer.peer_name, targets));
  }
  // Again, now that staging chunks have been reused many times.
  if (payload <= GiB) host.check_round_trip(transfer.coaster);
}
