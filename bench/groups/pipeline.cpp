// Upload, compute and download with two buffers: with no wait written, and by hand with events.
#include "groups/compute.hpp"
#include "groups/groups.hpp"
#include "harness/bus.hpp"
#include "peers/cuda.hpp"

namespace {

constexpr size_t chunks = 16;

class CoasterLoop {
public:
  CoasterLoop(const coaster::Backend &backend, size_t size)
      : size_(size), chunk_(size / chunks), input_(backend, size, CO_MEM_PINNED),
        output_(backend, size, CO_MEM_PINNED), buffers_{{backend, chunk_}, {backend, chunk_}}, up_(backend),
        compute_(backend), down_(backend), kernel_(load_kernel(backend, Operation::Increment)) {
    check(co_sync_in(input_, 0, random_bytes(size), size));
  }

  void run() {
    const co_grid grid = grid_over(chunk_);
    for (size_t index = 0; index < chunks; index++) {
      const co_mem buffer = buffers_[index % 2];
      const co_arg data = argument(buffer);
      check(co_copy(buffer, 0, input_, index * chunk_, chunk_, up_));
      check(co_launch(kernel_, &grid, &data, 1, compute_));
      check(co_copy(output_, index * chunk_, buffer, 0, chunk_, down_));
    }
    down_.synchronize();
  }
  const void *output() const { return read_back(output_, size_); }

private:
  size_t size_, chunk_;
  coaster::Memory input_, output_, buffers_[2];
  coaster::Stream up_, compute_, down_;
  coaster::Kernel kernel_;
};

class HandWrittenLoop {
public:
  HandWrittenLoop(int ordinal, size_t size)
      : chunk_(size / chunks), up_(ordinal), compute_(ordinal), down_(ordinal), input_(up_.pin(size)),
        output_(up_.pin(size)) {
    copy_bytes(input_.get(), random_bytes(size), size);
    for (Slot &slot : slots_)
      slot = {up_.allocate(chunk_), up_.new_event(), up_.new_event(), up_.new_event()};
  }

  void run() {
    for (size_t index = 0; index < chunks; index++) {
      const Slot &slot = slots_[index % 2];
      void *buffer = slot.buffer.get();
      if (index >= 2) up_.wait_for(slot.drained);
      up_.queue_transfer(Direction::Up, {buffer, 0, chunk_of(input_, index), chunk_});
      up_.record(slot.filled);
      compute_.wait_for(slot.filled);
      compute_.queue_launch(Operation::Increment, chunk_ / 4, {&buffer, 1});
      compute_.record(slot.computed);
      down_.wait_for(slot.computed);
      down_.queue_transfer(Direction::Down, {buffer, 0, chunk_of(output_, index), chunk_});
      down_.record(slot.drained);
    }
    down_.finish();
  }
  const void *output() const { return output_.get(); }

private:
  struct Slot {
    Buffer buffer;
    CudaDriver::Event filled, computed, drained;
  };
  byte *chunk_of(const Buffer &host, size_t index) const {
    return static_cast<byte *>(host.get()) + index * chunk_;
  }

  size_t chunk_;
  CudaDriver up_, compute_, down_;
  Buffer input_, output_;
  Slot slots_[2];
};

Result measure_loop(Bench &bench, size_t size) {
  Bus bus(bench);
  CoasterLoop ours(bench.backend, size);
  HandWrittenLoop theirs(static_cast<int>(bench.device.ordinal), size);
  const Timings seconds = bench.compare({timed(1, [&] { ours.run(); }), timed(1, [&] { theirs.run(); }),
                                         timed(1, [&] { bus.transfer_both_ways(size); })});
  for (const void *output : {ours.output(), theirs.output()})
    expect_incremented(output, random_bytes(size), size, 1);
  return as_rate(size, seconds, "streams and events", {times_peer(1 / 1.1)});
}

} // namespace

void bench_pipeline(Bench &bench) {
  const size_t size = bench.bounded(128 * MiB);
  bench.row("double-buffered loop, " + count_text(chunks) + " chunks of " + size_text(size / chunks),
            [&] { return measure_loop(bench, size); });
}
