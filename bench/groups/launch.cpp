// co_launch and loans against the drivers' launches, OpenMP and StarPU.
#include "groups/compute.hpp"
#include "groups/groups.hpp"
#include "harness/library.hpp"
#include "peers/task_runtime.hpp"

#include <array>

namespace {

constexpr size_t small_size = 4 * items_per_block;

// sum = left + right on three tensors of random words.
class Addition {
public:
  Addition(const coaster::Backend &backend, size_t size)
      : size_(size), host_(CO_NATIVE), kernel_(load_kernel(backend, Operation::Add)),
        inputs_(random_bytes(2 * size)), sum_(CO_U32, {size / 4}), left_(tensor_of(host_, inputs_, size)),
        right_(tensor_of(host_, inputs_ + size, size)), arguments_{argument(sum_, CO_DISCARD),
                                                                   argument(left_, CO_READ),
                                                                   argument(right_, CO_READ)},
        grid_(backend.info().framework == CO_NATIVE ? coaster::Grid(size / 4) : grid_over(size)) {
    launch(CO_BLOCKING);
  }

  void launch(co_stream stream) {
    check(co_launch(kernel_, &grid_, arguments_.data(), arguments_.size(), stream));
  }
  void expect_done() const {
    const auto *words = reinterpret_cast<const uint32_t *>(inputs_);
    expect_words(sum_.borrow<const uint32_t>(host_).data(), size_,
                 [&](size_t index) { return words[index] + words[size_ / 4 + index]; });
  }

private:
  size_t size_;
  coaster::Backend host_;
  coaster::Kernel kernel_;
  const byte *inputs_;
  coaster::Tensor sum_, left_, right_;
  std::array<co_arg, 3> arguments_;
  co_grid grid_;
};

struct PeerOperands {
  PeerOperands(Driver &driver, size_t size) {
    for (size_t index = 0; index < buffers.size(); index++) {
      buffers[index] = driver.allocate_touched(size);
      driver.upload(buffers[index], random_bytes(2 * size) + index % 2 * size, size);
      handles[index] = buffers[index].get();
    }
  }
  std::array<Buffer, 3> buffers;
  std::array<void *, 3> handles;
};

// The launches are too few to fill a driver's queue, and the wait is untimed.
Result measure_overhead(Bench &bench) {
  Addition addition(bench.backend, small_size);
  const coaster::Stream stream(bench.backend);
  const auto driver = bench.new_driver();
  PeerOperands operands(*driver, small_size);
  const size_t calls = bench.bounded_count(200);
  const Trial coaster = [&] {
    const double seconds = seconds_per_call(calls, [&] { addition.launch(stream); });
    return stream.synchronize(), seconds;
  };
  const Trial peer = [&] {
    const double seconds = seconds_per_call(
        calls, [&] { driver->queue_launch(Operation::Add, small_size / 4, operands.handles); });
    return driver->finish(), seconds;
  };
  peer();
  const Timings seconds = bench.compare({coaster, peer});
  addition.expect_done();
  return as_cost(seconds, driver->names().launch, {over_peer(500)});
}

void add_with_openmp([[maybe_unused]] const PeerOperands &operands, [[maybe_unused]] size_t count) {
#ifdef _OPENMP
  auto *sum = static_cast<uint32_t *>(operands.handles[0]);
  const auto *left = static_cast<const uint32_t *>(operands.handles[1]);
  const auto *right = static_cast<const uint32_t *>(operands.handles[2]);
#pragma omp parallel for
  for (size_t i = 0; i < count; i++) sum[i] = left[i] + right[i];
#else
  throw Skipped("built without OpenMP");
#endif
}

Result measure_large_kernel(Bench &bench, size_t size) {
  Addition addition(bench.backend, size);
  const PeerOperands operands(*bench.new_driver(), size);
  // The other side's threads spin for a while after its turn, so each first runs once untimed.
  const auto after_warm_up = [](auto work) -> Trial {
    return [work] { return work(), seconds_per_call(2, work); };
  };
  const Timings seconds = bench.compare({after_warm_up([&] { addition.launch(CO_BLOCKING); }),
                                         after_warm_up([&] { add_with_openmp(operands, size / 4); })});
  addition.expect_done();
  return as_rate(3 * size, seconds, "OpenMP", {times_peer(0.95)});
}

// One small array of words for Coaster and one for StarPU.
class TaskRace {
public:
  explicit TaskRace(Bench &bench)
      : bench_(bench), calls_(bench.bounded_count(2000)), original_(random_bytes(small_size)),
        tensor_(tensor_of(bench.backend, original_, small_size)),
        kernel_(load_kernel(bench.backend, Operation::Increment)), stream_(bench.backend) {
    copy_bytes(peer_words_.data(), original_, small_size);
    const auto make = Library("coaster-bench-starpu.so").require<MakeTaskRuntime>("make_starpu");
    peer_.reset(make(peer_words_.data(), peer_words_.size()));
  }

  Result loans() {
    const Trial coaster = timed(calls_, [&] {
      co_mem loan;
      check(co_tensor_acquire(tensor_, bench_.backend, CO_READ_WRITE, &loan));
      check(co_free(loan));
    });
    return race(coaster, timed(calls_, [&] { peer_->acquire_and_release(); }), 10);
  }

  Result queued_launches() {
    const auto all_finished = [&](auto queue, auto finish) -> Trial {
      return [=, this] {
        const double queueing = seconds_per_call(calls_, queue);
        return queueing + seconds_per_call(1, finish) / calls_;
      };
    };
    return race(all_finished([&] { launch(stream_); }, [&] { stream_.synchronize(); }),
                all_finished([&] { peer_->queue_increment(); }, [&] { peer_->finish(); }), 3);
  }

  Result blocking_launches() {
    const size_t calls = calls_ / 8;
    return race(timed(calls, [&] { launch(CO_BLOCKING); }),
                timed(calls,
                      [&] {
                        peer_->queue_increment();
                        peer_->finish();
                      }),
                3);
  }

private:
  void launch(co_stream stream) {
    const co_grid grid = coaster::Grid(small_size / 4);
    const co_arg data = argument(tensor_);
    check(co_launch(kernel_, &grid, &data, 1, stream));
    launches_++;
  }

  Result race(const Trial &coaster, const Trial &peer, double ratio) {
    const Trial awake_peer = [&] {
      peer_->wake();
      const double seconds = peer();
      return peer_->sleep(), seconds;
    };
    const Timings seconds = bench_.compare({coaster, awake_peer});
    expect_tensor_incremented(bench_.backend, tensor_, original_, launches_);
    return as_cost(seconds, "StarPU", {times_peer(ratio)});
  }

  Bench &bench_;
  size_t calls_;
  const byte *original_;
  coaster::Tensor tensor_;
  coaster::Kernel kernel_;
  coaster::Stream stream_;
  uint32_t launches_ = 0;
  std::array<uint32_t, small_size / 4> peer_words_;
  std::unique_ptr<TaskRuntime> peer_;
};

} // namespace

void bench_launch(Bench &bench) {
  if (bench.framework != CO_NATIVE)
    return bench.row("launch with three tensors", [&] { return measure_overhead(bench); });
  const size_t size = bench.bounded(128 * MiB);
  bench.row("add two arrays of " + size_text(size), [&] { return measure_large_kernel(bench, size); });
}

void bench_tasks(Bench &bench) {
  TaskRace race(bench);
  bench.row("acquire and free a valid tensor", [&] { return race.loans(); });
  bench.row("small launch, queued", [&] { return race.queued_launches(); });
  bench.row("small launch, blocking", [&] { return race.blocking_launches(); });
}
