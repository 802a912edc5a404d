#pragma once

#include "harness/row.hpp"

#include <chrono>
#include <functional>

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class Work> double seconds_per_call(size_t calls, Work &&work) {
  const double start = now();
  for (size_t call = 0; call < calls; call++) work();
  return (now() - start) / calls;
}

// Does the work once and returns the seconds that count, so that it can prepare and clean up untimed.
using Trial = std::function<double()>;

template <class Work> Trial timed(size_t calls, Work work) {
  return [calls, work]() mutable { return seconds_per_call(calls, work); };
}

struct Rounds {
  size_t at_least;
  double seconds;      // more rounds run until this much time has passed
  double peer_seconds; // a slow peer drops out after using this much
};

// Runs the trials in turn, Coaster's first, and returns the median of each.
Timings interleave(const std::vector<Trial> &trials, const Rounds &rounds);
