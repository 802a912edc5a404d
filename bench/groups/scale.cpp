// The cost of a call among many objects. The peer is the same call among few, measured just before.
#include "groups/groups.hpp"

namespace {

// Flat means at most a quarter dearer.
const Target flat = times_peer(0.8);

struct Population {
  size_t few, many;
};

Result compare_populations(const Population &population, const std::function<double(size_t)> &cost_among,
                           const Target &target = flat) {
  const double among_few = cost_among(population.few);
  return as_cost({cost_among(population.many), among_few}, "among " + count_text(population.few), {target});
}

void lend(co_tensor tensor, co_backend backend, co_access access) {
  co_mem loan;
  check(co_tensor_acquire(tensor, backend, access, &loan));
  check(co_free(loan));
}

std::vector<coaster::Tensor> resident_tensors(co_backend backend, size_t count, size_t size,
                                              co_access access) {
  std::vector<coaster::Tensor> tensors;
  while (tensors.size() < count) lend(tensors.emplace_back(CO_U8, std::vector{size}), backend, access);
  return tensors;
}

// Visits a number of the tensors in turn. With as many visited in both populations, the caches matter
// equally.
double loan_cost(Bench &bench, size_t count, size_t visited) {
  const auto tensors = resident_tensors(bench.backend, count, 256, CO_DISCARD);
  const size_t first = (count - visited) / 2;
  size_t next = 0;
  const double seconds = bench.compare(
      {timed(visited, [&] { lend(tensors[first + next++ % visited], bench.backend, CO_READ_WRITE); })})[0];
  if (bench.backend.stats().live_count != count)
    throw std::runtime_error("a tensor has no copy on the backend");
  return seconds;
}

// The limit holds count tensors, and a quarter more take turns, so every loan evicts a clean one.
double eviction_cost(Bench &bench, size_t count) {
  constexpr size_t size = 4 * KiB;
  const coaster::Backend limited = open_backend(bench.framework, count * size);
  const auto tensors = resident_tensors(limited, count + count / 4, size, CO_READ);
  size_t next = 0;
  const double seconds =
      bench.compare({timed(200, [&] { lend(tensors[next++ % tensors.size()], limited, CO_READ); })})[0];
  if (limited.stats().live_bytes > count * size) throw std::runtime_error("the limit was passed");
  return seconds;
}

double handle_cost(Bench &bench, size_t count) {
  constexpr size_t size = 4 * KiB;
  const coaster::Memory root(bench.backend, size);
  std::vector<coaster::Memory> views(count);
  for (size_t index = 0; index < count; index++) views[index] = root.view(0, index % size);
  const size_t visited = std::min<size_t>(count, 1000), first = (count - visited) / 2;
  size_t next = 0;
  return bench.compare({timed(visited, [&] {
    const size_t index = first + next++ % visited;
    views[index].reset();
    views[index] = root.view(0, index % size);
    if (views[index].size() != index % size) throw std::runtime_error("a view has the wrong size");
  })})[0];
}

} // namespace

void bench_scale(Bench &bench) {
  const Population tensors{1000, bench.settings.quick ? 2000u : 100'000u};
  const Population handles{1000, bench.settings.quick ? 10'000u : 10'000'000u};
  const std::string among = " among " + count_text(tensors.many) + " tensors";
  bench.row("acquire and free 1,000" + among, [&] {
    return compare_populations(tensors, [&](size_t count) { return loan_cost(bench, count, tensors.few); });
  });
  bench.row("acquire and free each" + among, [&] {
    return compare_populations(
        tensors, [&](size_t count) { return loan_cost(bench, count, count); }, aim(flat));
  });
  if (bench.framework == CO_NATIVE)
    bench.row("replace a view among " + count_text(handles.many) + " handles", [&] {
      return compare_populations(handles, [&](size_t count) { return handle_cost(bench, count); });
    });
  else
    bench.row("acquire with an eviction" + among, [&] {
      return compare_populations(tensors, [&](size_t count) { return eviction_cost(bench, count); });
    });
}
