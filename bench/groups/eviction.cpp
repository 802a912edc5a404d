// How much a request evicts, and how often evicted tensors have to come back.
#include "groups/compute.hpp"
#include "groups/groups.hpp"

#include <cmath>
#include <list>
#include <random>

namespace {

// Tensors that fill a limit. Only their ends are written, each with a random word, so that this takes little
// time.
class Crowd {
public:
  Crowd(Bench &bench, size_t room, size_t size, size_t plain_every)
      : backend(open_backend(bench.framework, room)), size_(size) {
    const coaster::Stream stream(backend);
    while (backend.stats().evicted_bytes == 0) {
      if (plain_every && tensors_.size() % plain_every == 0)
        plain_.emplace_back(backend, size, CO_MEM_UNINITIALIZED);
      words_.push_back(random_());
      const coaster::Memory loan =
          tensors_.emplace_back(CO_U8, std::vector{size}).acquire(backend, CO_DISCARD);
      loan.view(size - end_bytes, end_bytes).fill(words_.back(), stream);
      if (tensors_.size() * size > room) backend.synchronize();
    }
    for (size_t use = 0; use < 4 * tensors_.size(); use++)
      tensors_[tensors_.size() / 8 + random_() % (tensors_.size() / 8 * 7)].acquire(backend);
    backend.synchronize();
  }

  void check_ends() const {
    const coaster::Backend host(CO_NATIVE);
    for (size_t index = 0; index < tensors_.size(); index++) {
      const coaster::Memory end = tensors_[index].slice(size_ - end_bytes, size_).acquire(host, CO_READ);
      expect_words(end.as_native<const byte>(), end_bytes, [&](size_t) { return words_[index]; });
    }
  }

  const coaster::Backend backend;

private:
  static constexpr size_t end_bytes = 64;

  size_t size_;
  std::mt19937 random_;
  std::vector<coaster::Tensor> tensors_;
  std::vector<coaster::Memory> plain_;
  std::vector<uint32_t> words_;
};

void measure_request(Bench &bench, size_t plain_every) {
  const bool is_large = bench.on_gpu() && bench.device.memory_bytes >= 32 * GiB;
  const size_t room = bench.settings.quick ? 8 * MiB : is_large ? 16 * GiB : 512 * MiB;
  const size_t size = bench.settings.quick ? 64 * KiB : 4 * MiB, request = room / 16;
  const Crowd crowd(bench, room, size, plain_every);
  const size_t before = crowd.backend.stats().evicted_bytes;
  const double start = now();
  const coaster::Memory granted(crowd.backend, request, CO_MEM_UNINITIALIZED);
  crowd.backend.synchronize();
  const double seconds = now() - start, evicted = crowd.backend.stats().evicted_bytes - before;
  granted.fill(uint32_t{0});
  crowd.check_ends();
  const std::string name = size_text(request) + " from " + size_text(room) + " of tensors" +
                           (plain_every ? " and 2% plain memory" : "");
  bench.report(name + ", evicted",
               {"MiB", evicted / MiB, "-", {}, {}, {at_most(double(2 * request + size) / MiB)}});
  bench.report(name + ", time", {"ms", seconds * 1e3});
}

size_t ideal_lru_moves(const std::vector<size_t> &uses, size_t room) {
  std::list<size_t> latest_first;
  size_t moves = 0;
  for (size_t used : uses) {
    moves += latest_first.remove(used) == 0;
    latest_first.push_front(used);
    if (latest_first.size() > room) latest_first.pop_back();
  }
  return moves;
}

// Tensors that start on the host, and are only read on a device with room for some of them.
class Shelf {
public:
  Shelf(Bench &bench, size_t count, size_t room, size_t size)
      : device_(open_backend(bench.framework, room * size)), size_(size), bytes_(random_bytes(size + count)) {
    for (size_t index = 0; index < count; index++) tensors_.push_back(tensor_of(host_, bytes_ + index, size));
  }

  // Returns how many tensors were brought in.
  size_t use(const std::vector<size_t> &uses) const {
    const size_t before = device_.stats().bytes_in;
    for (size_t index : uses) tensors_[index].acquire(device_, CO_READ);
    device_.synchronize();
    return (device_.stats().bytes_in - before) / size_;
  }
  void check_bytes() const {
    for (size_t index = 0; index < tensors_.size(); index++)
      expect_same(read_back(tensors_[index].acquire(device_, CO_READ), size_), bytes_ + index, {size_});
  }

private:
  const coaster::Backend host_{CO_NATIVE}, device_;
  size_t size_;
  const byte *bytes_;
  std::vector<coaster::Tensor> tensors_;
};

void measure_layers(Bench &bench) {
  constexpr size_t layers = 16, room = 14, passes = 10;
  const size_t size = bench.bounded(32 * MiB);
  const Shelf shelf(bench, layers, room, size);
  std::vector<size_t> pass;
  while (pass.size() < layers) pass.push_back(pass.size());
  for (int warm_up = 0; warm_up < 2; warm_up++) shelf.use(pass);
  size_t most = 0;
  const double seconds = seconds_per_call(passes, [&] { most = std::max(most, shelf.use(pass)); });
  shelf.check_bytes();
  const std::string name = "a pass over 16 layers of " + size_text(size) + " with room for 14";
  bench.report(name + ", moved", {"tensors", double(most), "ideal LRU", layers, {}, {at_most(3)}});
  bench.report(name + ", time", {"ms", seconds * 1e3});
}

// The chance of tensor n is in proportion to 1 / (n + 1)^skew.
Result measure_random_use(Bench &bench, double skew) {
  constexpr size_t count = 256, room = 128;
  std::vector<double> weights;
  while (weights.size() < count) weights.push_back(std::pow(weights.size() + 1, -skew));
  std::discrete_distribution<size_t> choose(weights.begin(), weights.end());
  std::mt19937 random;
  std::vector<size_t> uses(bench.settings.quick ? 500 : 5000);
  for (size_t &used : uses) used = choose(random);
  const Shelf shelf(bench, count, room, bench.settings.quick ? 4 * KiB : 256 * KiB);
  const double moves = shelf.use(uses), lru = ideal_lru_moves(uses, room);
  shelf.check_bytes();
  return {"tensors", moves, "ideal LRU", lru, {}, {at_most(1.1 * lru)}};
}

} // namespace

void bench_eviction(Bench &bench) {
  for (size_t plain_every : {0, 50})
    bench.attempt("a large request", [&] { measure_request(bench, plain_every); });
  bench.attempt("layers", [&] { measure_layers(bench); });
  bench.row("random use of 256 tensors with room for 128, moved",
            [&] { return measure_random_use(bench, 0); });
  bench.row("skewed use of 256 tensors with room for 128, moved",
            [&] { return measure_random_use(bench, 1); });
}
