// What it costs to share memory with another library or a graph, beside the driver calls that a careful
// program would write for the same safety.
#include "groups/compute.hpp"
#include "groups/exchange.hpp"
#include "groups/groups.hpp"
#include "peers/cuda.hpp"

namespace {

constexpr size_t small = 4 * KiB;
constexpr uint32_t fill_word = 0x9D2C5680;

void expect_filled(const void *actual, size_t size) {
  expect_words(actual, size, [](size_t) { return fill_word; });
}

// A stream of the program's own, and Coaster's handle for it.
struct SharedStream {
  explicit SharedStream(const Bench &bench)
      : driver(bench.device.ordinal), handle(coaster::Stream::from_raw(bench.backend, driver.stream)) {}
  CudaDriver driver;
  coaster::Stream handle;
};

// The calls are too few to fill a driver's queue, and the wait is untimed.
template <class Queue, class Finish> Trial queueing(const Bench &bench, Queue queue, Finish finish) {
  return [calls = bench.bounded_count(100), queue, finish] {
    const double seconds = seconds_per_call(calls, queue);
    return finish(), seconds;
  };
}

// The copy follows the consumer's stream, which then follows the copy.
Result measure_copy_of_export(Bench &bench) {
  SharedStream consumer(bench);
  const coaster::Tensor tensor(CO_U8, {small});
  const Export exported = export_of(tensor, bench.backend, CO_READ_WRITE, consumer.handle);
  const coaster::Memory source = tensor.acquire(bench.backend, CO_READ), destination(bench.backend, small);
  const coaster::Stream stream(bench.backend);

  CudaDriver own(bench.device.ordinal), peer_consumer(bench.device.ordinal);
  const Buffer peer_source = own.allocate_touched(small), peer_destination = own.allocate_touched(small);
  const CudaDriver::Event produced = own.new_event(), copied = own.new_event();
  const auto copy_by_hand = [&] {
    peer_consumer.record(produced);
    own.wait_for(produced);
    own.queue_copy(peer_destination.get(), peer_source.get(), small);
    own.record(copied);
    peer_consumer.wait_for(copied);
  };

  consumer.driver.queue_fill(exported->dl_tensor.data, small, fill_word);
  const Timings seconds =
      bench.compare({queueing(
                         bench, [&] { check(co_copy(destination, 0, source, 0, small, stream)); },
                         [&] { stream.synchronize(); }),
                     queueing(bench, copy_by_hand, [&] { peer_consumer.finish(); })});
  expect_filled(read_back(destination, small), small);
  return as_cost(seconds, "cuMemcpyDtoD between two events", {over_peer(500)});
}

// Only cuMemFree knows that no stream still uses the memory. A sample is long enough to fill the quarantine.
Result measure_fresh_export(Bench &bench, size_t size) {
  SharedStream consumer(bench);
  const size_t calls = bench.bounded_count(2 * std::min<size_t>(4096, 256 * MiB / size));
  const auto export_and_drop = [&] {
    const coaster::Tensor tensor(CO_U8, {size});
    export_of(tensor, bench.backend, CO_DISCARD, consumer.handle);
  };
  // The driver is much slower to free the last allocation of its size.
  const Buffer neighbour = consumer.driver.allocate(size);
  const Timings seconds =
      bench.compare({timed(calls, export_and_drop),
                     timed(bench.bounded_count(100), [&] { consumer.driver.allocate(size); })});

  const coaster::Tensor tensor(CO_U8, {size});
  consumer.driver.queue_fill(export_of(tensor, bench.backend, CO_DISCARD, consumer.handle)->dl_tensor.data,
                             size, fill_word);
  expect_filled(read_back(tensor.acquire(bench.backend, CO_READ), size), size);
  return as_cost(seconds, "cuMemAlloc, cuMemFree", {times_peer(1)});
}

// A graph may be replayed on any stream, so the peer waits for the whole device.
Result measure_read_beside_graph(Bench &bench) {
  SharedStream stream(bench);
  CudaDriver &driver = stream.driver;
  const coaster::Memory memory = random_memory(bench.backend, small);
  const Buffer buffer = driver.allocate_touched(small);
  const CudaDriver::Graph graph = driver.capture([&] { memory.fill(fill_word, stream.handle); });
  byte *host = scratch_bytes(small);
  const auto read_by_hand = [&] {
    driver.cu.synchronize_context();
    driver.download(buffer, host, small);
  };
  const size_t calls = bench.bounded_count(50);
  const Timings seconds = bench.compare(
      {timed(calls, [&] { check(co_sync_out(memory, 0, host, small)); }), timed(calls, read_by_hand)});
  driver.replay(graph);
  expect_filled(read_back(memory, small), small);
  return as_cost(seconds, "cuCtxSynchronize, cuMemcpy", {not_behind});
}

Result measure_allocation_on_raw_stream(Bench &bench) {
  const coaster::Stream stream(bench.backend);
  void *raw_stream = stream.as_raw();
  CudaDriver driver(bench.device.ordinal);
  const auto allocate_and_free = [&] {
    const coaster::Memory memory(bench.backend, small, CO_MEM_UNINITIALIZED);
    memory.as_cuda<byte>(stream);
  };
  const auto allocate_and_free_by_hand = [&] {
    void *data;
    driver.cu.allocate_async(&data, small, driver.stream);
    driver.cu.free_async(data, driver.stream);
  };
  driver.cu.retentive_pool();
  const Timings seconds =
      bench.compare({queueing(bench, allocate_and_free, [&] { stream.synchronize(); }),
                     queueing(bench, allocate_and_free_by_hand, [&] { driver.finish(); })});

  const coaster::Memory memory(bench.backend, small, CO_MEM_UNINITIALIZED);
  driver.cu.fill_words(memory.as_cuda<byte>(stream), fill_word, small / 4, raw_stream);
  expect_filled(read_back(memory, small), small);
  return as_cost(seconds, "cuMemAllocAsync, cuMemFreeAsync", {times_peer(1)});
}

// An imported host array that a kernel increments.
class ImportedArray {
public:
  ImportedArray(const Bench &bench, size_t size)
      : size_(size), words_(size / 4), kernel_(load_kernel(bench.backend, Operation::Increment)) {
    copy_bytes(words_.data(), random_bytes(size), size);
    tensor_ = import_words(bench.backend, words_.data(), size);
  }

  // Found at run time, so that this program also measures a library that is older than the call.
  void make_exclusive() {
    const auto advise =
        Library("libcoaster.so.0").require<co_status(co_tensor, uint32_t)>("co_tensor_advise");
    check(advise(tensor_, CO_ADVICE_EXCLUSIVE));
  }
  void launch() {
    const co_grid grid = grid_over(size_);
    const co_arg data = argument(tensor_);
    check(co_launch(kernel_, &grid, &data, 1, CO_BLOCKING));
    launches_++;
  }
  void close_and_check() {
    tensor_.reset();
    expect_incremented(words_.data(), random_bytes(size_), size_, launches_);
  }

private:
  size_t size_;
  std::vector<uint32_t> words_;
  coaster::Kernel kernel_;
  coaster::Tensor tensor_;
  uint32_t launches_ = 0;
};

// A live import's bytes go to the device and back at each launch. An exclusive one's stay there.
Result measure_launch_on_import(Bench &bench, size_t size, bool is_exclusive) {
  ImportedArray array(bench, size);
  if (is_exclusive) array.make_exclusive();
  const auto driver = bench.new_driver();
  const Buffer buffer = driver->allocate_touched(size);
  byte *host = scratch_bytes(size);
  const auto launch_by_hand = [&] {
    void *data = buffer.get();
    if (!is_exclusive) driver->queue_transfer(Direction::Up, {data, 0, host, size});
    driver->queue_launch(Operation::Increment, size / 4, {&data, 1});
    if (!is_exclusive) driver->queue_transfer(Direction::Down, {data, 0, host, size});
    driver->finish();
  };
  array.launch();
  launch_by_hand();
  const size_t calls = size <= MiB ? bench.bounded_count(50) : 2;
  const Timings seconds =
      bench.compare({timed(calls, [&] { array.launch(); }), timed(calls, launch_by_hand)});
  array.close_and_check();
  return as_cost(seconds, is_exclusive ? "cuLaunchKernel" : "cuLaunchKernel, cuMemcpy both ways",
                 {not_behind});
}

} // namespace

void bench_company(Bench &bench) {
  bench.row("queue a copy of 4 KiB that is exported", [&] { return measure_copy_of_export(bench); });
  for (size_t size : {small, MiB})
    bench.row("export and drop a fresh tensor of " + size_text(size),
              [&] { return measure_fresh_export(bench, size); });
  bench.row("allocate, take the pointer and free on a raw stream",
            [&] { return measure_allocation_on_raw_stream(bench); });
  for (size_t size : {small, bench.bounded(16 * MiB)})
    for (bool is_exclusive : {false, true})
      bench.row(
          (is_exclusive ? "launch on an exclusive host import of " : "launch on a live host import of ") +
              size_text(size),
          [&] { return measure_launch_on_import(bench, size, is_exclusive); });
  bench.row("read 4 KiB that a graph holds", [&] { return measure_read_beside_graph(bench); });
}
