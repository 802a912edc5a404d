#include "harness/timing.hpp"

#include <algorithm>

namespace {

// Of two samples this takes the faster, so a peer that dropped out early is not judged by its first run.
double median(std::vector<double> samples) {
  std::sort(samples.begin(), samples.end());
  return samples[(samples.size() - 1) / 2];
}

} // namespace

Timings interleave(const std::vector<Trial> &trials, const Rounds &rounds) {
  std::vector<std::vector<double>> samples(trials.size());
  std::vector<double> spent(trials.size());
  const double start = now();
  for (size_t round = 0; round < rounds.at_least || now() - start < rounds.seconds; round++) {
    for (size_t index = 0; index < trials.size(); index++) {
      const double allowance = rounds.peer_seconds * (round < 2 ? 2 : 1);
      if (index > 0 && spent[index] > allowance) continue;
      spent[index] += seconds_per_call(1, [&] { samples[index].push_back(trials[index]()); });
    }
  }
  Timings medians;
  for (const auto &taken : samples) medians.push_back(median(taken));
  return medians;
}
