// Tensors that move between the host and a device.
#include "groups/both_ways.hpp"
#include "groups/compute.hpp"
#include "groups/groups.hpp"

namespace {

constexpr size_t swept_tensors = 32, prefetch_distance = 2;

// A loan for writing leaves the only valid copy on that backend, so the next one has to move it all.
void move_to(const coaster::Tensor &tensor, const coaster::Backend &backend) {
  co_mem loan;
  check(co_tensor_acquire(tensor, backend, CO_READ_WRITE, &loan));
  // Reading its last bytes waits for the move, on whichever stream that runs.
  co_mem_info info;
  uint32_t last_word;
  check(co_mem_get_info(loan, &info));
  check(co_sync_out(loan, info.size - sizeof last_word, &last_word, sizeof last_word));
  check(co_free(loan));
  backend.synchronize();
}

Result measure_move(Bench &bench, Bus &bus, const coaster::Backend &host, const coaster::Tensor &tensor,
                    size_t size, Direction direction) {
  const coaster::Backend &from = direction == Direction::Up ? host : bench.backend;
  const coaster::Backend &to = direction == Direction::Up ? bench.backend : host;
  const auto driver = bench.new_driver();
  const Buffer buffer = driver->allocate_touched(size);
  byte *ordinary = direction == Direction::Up ? const_cast<byte *>(random_bytes(size)) : scratch_bytes(size);
  const Trial coaster = [&] {
    move_to(tensor, from);
    return seconds_per_call(1, [&] { move_to(tensor, to); });
  };
  const Timings seconds =
      bench.compare({coaster,
                     timed(1,
                           [&] {
                             driver->transfer(direction, {buffer.get(), 0, ordinary, size});
                           }),
                     timed(1, [&] { bus.transfer(direction, size); })});
  expect_same(read_back(tensor.acquire(to, CO_READ), size), random_bytes(size), {size});
  return as_rate(size, seconds, driver->names().transfer,
                 {bench.on_gpu() ? percent_of_limit(90) : not_behind});
}

// The rate is for each direction: every sweep takes all the bytes to the device, and as many back.
Result measure_sweep(Bench &bench, size_t size) {
  const size_t total = swept_tensors * size;
  const coaster::Backend host(CO_NATIVE), device = open_backend(bench.framework, total / 2);
  const coaster::Kernel kernel = load_kernel(device, Operation::Increment);
  const coaster::Stream stream(device);
  const byte *original = random_bytes(total);
  std::vector<coaster::Tensor> tensors;
  for (size_t index = 0; index < swept_tensors; index++)
    tensors.push_back(tensor_of(host, original + index * size, size));
  const co_grid grid = grid_over(size);
  uint32_t sweeps = 0;
  const auto sweep = [&] {
    for (size_t index = 0; index < swept_tensors; index++) {
      const co_arg data = argument(tensors[index]);
      check(co_launch(kernel, &grid, &data, 1, stream));
      check(co_tensor_prefetch(tensors[(index + prefetch_distance) % swept_tensors], device));
    }
    device.synchronize();
    sweeps++;
  };

  Bus bus(bench);
  const auto driver = bench.new_driver();
  const Buffer buffer = driver->allocate_touched(size);
  byte *ordinary = scratch_bytes(total);
  copy_bytes(ordinary, original, total);
  const auto sweep_by_hand = [&] {
    void *data = buffer.get();
    for (size_t offset = 0; offset < total; offset += size) {
      driver->upload(buffer, ordinary + offset, size);
      driver->queue_launch(Operation::Increment, size / 4, {&data, 1});
      driver->download(buffer, ordinary + offset, size);
    }
  };

  sweep();
  const Timings seconds = bench.compare(
      {timed(1, sweep), timed(1, sweep_by_hand), timed(1, [&] { bus.transfer_both_ways(total); })});
  for (size_t index = 0; index < swept_tensors; index++)
    expect_tensor_incremented(host, tensors[index], original + index * size, sweeps);
  return as_rate(total, seconds, driver->names().transfer + " by hand",
                 bench.on_gpu() ? Targets{times_peer(3), percent_of_limit(80)} : Targets{not_behind});
}

} // namespace

void bench_tensor(Bench &bench) {
  const size_t size = bench.bounded(GiB);
  Bus bus(bench);
  const coaster::Backend host(CO_NATIVE);
  const coaster::Tensor tensor = tensor_of(host, random_bytes(size), size);
  for (Direction direction : {Direction::Up, Direction::Down})
    bench.row(direction_name(direction) + (" a tensor of " + size_text(size)),
              [&] { return measure_move(bench, bus, host, tensor, size, direction); });
}

void bench_sweep(Bench &bench) {
  const size_t size = bench.settings.quick ? 256 * KiB : 32 * MiB;
  bench.row("sweep " + count_text(swept_tensors) + " tensors of " + size_text(size) + ", twice the limit",
            [&] { return measure_sweep(bench, size); });
}
