#include "groups/churn.hpp"

#include "harness/timing.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace {

constexpr size_t planned_steps = 1 << 17, steps_between_clock_reads = 64, warm_up_steps = 60'000;

} // namespace

Churn::Churn(Team &team, std::unique_ptr<Allocator> allocator, const std::vector<uintptr_t> &streams,
             size_t live)
    : team_(team), allocator_(std::move(allocator)), lanes_(team.size()) {
  team_.run([&](size_t member) {
    Lane &lane = lanes_[member];
    lane.stream = streams[member];
    std::minstd_rand random(member + 1);
    std::uniform_real_distribution<float> log_size(8, 22);
    const auto next_size = [&] { return static_cast<uint32_t>(std::exp2(log_size(random))); };
    lane.steps.resize(planned_steps);
    for (Step &step : lane.steps) step = {next_size(), static_cast<uint32_t>(random() % live)};
    while (lane.blocks.size() < live) {
      const size_t size = next_size();
      lane.blocks.push_back({allocator_->allocate(size, lane.stream), size});
    }
  });
}

Churn::~Churn() {
  team_.run([&](size_t member) {
    for (const Block &block : lanes_[member].blocks)
      if (block.id != 0) allocator_->release(block.id, block.size, lanes_[member].stream);
  });
}

void Churn::advance(Lane &lane, size_t steps) {
  for (const size_t end = lane.steps_done + steps; lane.steps_done < end; lane.steps_done++) {
    const Step step = lane.steps[lane.steps_done % planned_steps];
    Block &block = lane.blocks[step.slot];
    allocator_->release(std::exchange(block.id, 0), block.size, lane.stream);
    block = {allocator_->allocate(step.size, lane.stream), step.size};
  }
}

void Churn::warm_up(double seconds) {
  const double deadline = now() + seconds;
  team_.run([&](size_t member) {
    Lane &lane = lanes_[member];
    while (lane.steps_done < warm_up_steps && now() < deadline) advance(lane, steps_between_clock_reads);
  });
}

double Churn::run(double seconds, const std::function<void(size_t)> &settle) {
  std::vector<double> rates(lanes_.size());
  team_.run([&](size_t member) {
    const double start = now();
    size_t steps = 0;
    do {
      advance(lanes_[member], steps_between_clock_reads);
      steps += steps_between_clock_reads;
    } while (now() < start + seconds);
    if (settle) settle(member);
    rates[member] = steps / (now() - start);
  });
  return rates.size() / std::accumulate(rates.begin(), rates.end(), 0.0);
}

void Churn::expect_disjoint(const std::function<uintptr_t(uintptr_t, uintptr_t)> &address_of) const {
  std::vector<std::pair<uintptr_t, size_t>> ranges;
  for (const Lane &lane : lanes_)
    for (const Block &block : lane.blocks) ranges.emplace_back(address_of(block.id, lane.stream), block.size);
  std::sort(ranges.begin(), ranges.end());
  for (size_t index = 1; index < ranges.size(); index++)
    if (ranges[index - 1].first + ranges[index - 1].second > ranges[index].first)
      throw std::runtime_error("two live blocks overlap");
}
