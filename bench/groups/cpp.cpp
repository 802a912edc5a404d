// coaster.hpp against the C calls that it wraps, on the cheapest calls, where an excess would show.
#include "groups/compute.hpp"
#include "groups/groups.hpp"

#include <array>

void bench_cpp(Bench &bench) {
  constexpr size_t size = 64;
  const co_backend backend = bench.backend;
  const byte *original = random_bytes(size);
  std::array<byte, size> sent, received{};
  std::copy_n(original, size, sent.begin());
  const coaster::Memory memory(backend, size);
  const coaster::Tensor tensor = tensor_of(backend, original, size);
  const coaster::Kernel kernel = load_kernel(bench.backend, Operation::Increment);
  uint32_t launches = 0;

  const auto race = [&](const char *name, auto through_header, auto through_c) {
    bench.row(std::string(name) + " through coaster.hpp", [&] {
      const size_t calls = bench.bounded_count(1000);
      const Timings seconds = bench.compare({timed(calls, through_header), timed(calls, through_c)});
      return as_cost(seconds, "C calls", {times_peer(0.95)});
    });
  };
  race(
      "allocate and free", [&] { coaster::Memory allocated(backend, size); },
      [&] {
        co_mem allocated;
        check(co_alloc(backend, size, &allocated));
        check(co_free(allocated));
      });
  race(
      "sync in and out",
      [&] {
        memory.sync_in(sent);
        memory.sync_out(received);
      },
      [&] {
        check(co_sync_in(memory, 0, sent.data(), size));
        check(co_sync_out(memory, 0, received.data(), size));
      });
  race(
      "acquire and free", [&] { tensor.acquire(backend); },
      [&] {
        co_mem loan;
        check(co_tensor_acquire(tensor, backend, CO_READ_WRITE, &loan));
        check(co_free(loan));
      });
  race(
      "launch",
      [&] {
        coaster::launch(kernel, size / 4, tensor);
        launches++;
      },
      [&] {
        const co_grid grid{{size / 4}, {}, {}};
        const co_arg data = argument(tensor);
        check(co_launch(kernel, &grid, &data, 1, CO_BLOCKING));
        launches++;
      });
  expect_same(received.data(), original, {size});
  expect_tensor_incremented(backend, tensor, original, launches);
}
