// Copies and fills between Coaster's own memories.
#include "groups/groups.hpp"

namespace {

constexpr uint32_t fill_word = 0x9D2C5680;

enum class Job { Copy, Fill };

// A source, a destination and a stream for Coaster, and the same for the driver.
class Lane {
public:
  Lane(const Bench &bench, size_t size)
      : size_(size), source_(random_memory(bench.backend, size)), destination_(bench.backend, size),
        stream_(bench.backend), driver_(bench.new_driver()), peer_source_(driver_->allocate(size)),
        peer_destination_(driver_->allocate_touched(size)) {
    driver_->upload(peer_source_, random_bytes(size), size);
  }

  void queue(Job job) { run(job, stream_); }
  void run(Job job, co_stream stream = CO_BLOCKING) {
    check(job == Job::Copy ? co_copy(destination_, 0, source_, 0, size_, stream)
                           : co_fill(destination_, 0, size_, &fill_word, sizeof fill_word, stream));
  }
  void queue_by_peer(Job job) {
    if (job == Job::Copy)
      driver_->queue_copy(peer_destination_.get(), peer_source_.get(), size_);
    else
      driver_->queue_fill(peer_destination_.get(), size_, fill_word);
  }
  void finish() { stream_.synchronize(); }
  void finish_by_peer() { driver_->finish(); }

  std::string peer_name(Job job) const {
    return job == Job::Copy ? driver_->names().copy : driver_->names().fill;
  }
  void expect_done(Job job) const {
    const byte *held = read_back(destination_, size_);
    if (job == Job::Copy) return expect_same(held, random_bytes(size_), {size_});
    expect_words(held, size_, [](size_t) { return fill_word; });
  }

private:
  size_t size_;
  coaster::Memory source_, destination_;
  coaster::Stream stream_;
  std::unique_ptr<Driver> driver_;
  Buffer peer_source_, peer_destination_;
};

std::string job_name(Job job) { return job == Job::Copy ? "copy " : "fill "; }

Result measure_finished(Bench &bench, Lane &lane, Job job, size_t size) {
  const size_t calls = size <= MiB ? 16 : 1;
  const Timings seconds = bench.compare({timed(calls, [&] { lane.run(job); }), timed(calls, [&] {
                                           lane.queue_by_peer(job);
                                           lane.finish_by_peer();
                                         })});
  lane.expect_done(job);
  const bool is_promised = bench.framework == CO_NATIVE && job == Job::Copy;
  return as_rate(size, seconds, lane.peer_name(job), {is_promised ? times_peer(1) : not_behind});
}

// The calls take turns on the streams. They are too few to fill a driver's queue, and the wait is untimed.
Result measure_queueing(Bench &bench, Job job, size_t streams, size_t size) {
  std::vector<Lane> lanes;
  while (lanes.size() < streams) lanes.emplace_back(bench, size);
  const auto trial = [&](void (Lane::*queue)(Job), void (Lane::*finish)()) -> Trial {
    return [&, queue, finish] {
      const double seconds = seconds_per_call(bench.bounded_count(100), [&] {
        for (Lane &lane : lanes) (lane.*queue)(job);
      });
      for (Lane &lane : lanes) (lane.*finish)();
      return seconds / streams;
    };
  };
  const Timings seconds =
      bench.compare({trial(&Lane::queue, &Lane::finish), trial(&Lane::queue_by_peer, &Lane::finish_by_peer)});
  for (const Lane &lane : lanes) lane.expect_done(job);
  return as_cost(seconds, lanes[0].peer_name(job), {over_peer(300)});
}

// The peer goes through ordinary memory. The limit is a copy within the device.
Result measure_crossing(Bench &bench, const coaster::Backend &from, const coaster::Backend &to, size_t size,
                        double least_rate) {
  const coaster::Memory source = random_memory(from, size), destination(to, size);
  const auto reader = open_driver(from.info()), writer = open_driver(to.info());
  const Buffer peer_source = reader->allocate_touched(size), beside_source = reader->allocate_touched(size),
               peer_destination = writer->allocate_touched(size);
  reader->upload(peer_source, random_bytes(size), size);
  byte *host = scratch_bytes(size);
  const Timings seconds = bench.compare({
      timed(1, [&] { check(co_copy(destination, 0, source, 0, size, CO_BLOCKING)); }),
      timed(1,
            [&] {
              reader->download(peer_source, host, size);
              writer->upload(peer_destination, host, size);
            }),
      timed(1,
            [&] {
              reader->queue_copy(beside_source.get(), peer_source.get(), size);
              reader->finish();
            }),
  });
  expect_same(read_back(destination, size), random_bytes(size), {size});
  const bool both_on_gpu = from.info().type == CO_DEVICE_GPU && to.info().type == CO_DEVICE_GPU;
  return as_rate(size, seconds, "both drivers", {both_on_gpu ? at_least(least_rate) : not_behind});
}

void measure_crossings(Bench &bench, const std::string &suffix, double least_rate) {
  const coaster::Backend opencl = open_backend(CO_OPENCL);
  const size_t size = bench.bounded(256 * MiB);
  bench.row("to opencl " + size_text(size) + suffix,
            [&] { return measure_crossing(bench, bench.backend, opencl, size, least_rate); });
  bench.row("from opencl " + size_text(size) + suffix,
            [&] { return measure_crossing(bench, opencl, bench.backend, size, least_rate); });
}

} // namespace

void bench_copy(Bench &bench) {
  for (size_t size : {MiB, bench.bounded(256 * MiB)}) {
    Lane lane(bench, size);
    for (Job job : {Job::Copy, Job::Fill})
      bench.row(job_name(job) + size_text(size), [&] { return measure_finished(bench, lane, job, size); });
  }
}

void bench_queue(Bench &bench) {
  constexpr size_t size = 4 * KiB;
  for (size_t streams : {1, 2})
    for (Job job : {Job::Copy, Job::Fill})
      bench.row("queue a " + job_name(job) + "of " + size_text(size) +
                    (streams == 1 ? ", one stream" : ", two streams"),
                [&] { return measure_queueing(bench, job, streams, size); });
}

void bench_interop(Bench &bench) { measure_crossings(bench, "", 300); }

void bench_interop_off(Bench &bench) { measure_crossings(bench, ", through the host", 25); }
