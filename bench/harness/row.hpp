// One line of results, in the format that README.md describes.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

inline constexpr size_t KiB = 1024, MiB = 1024 * KiB, GiB = 1024 * MiB;

// Thrown when a device or peer is absent, which is no failure.
struct Skipped : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Target {
  enum Kind { TimesPeer, PercentOfLimit, OverPeer, AtMost, AtLeast } kind;
  double value;
  bool is_aim = false;
};
using Targets = std::vector<Target>;

inline Target times_peer(double ratio) { return {Target::TimesPeer, ratio}; }
inline Target percent_of_limit(double percent) { return {Target::PercentOfLimit, percent}; }
inline Target over_peer(double excess) { return {Target::OverPeer, excess}; }
inline Target at_most(double figure) { return {Target::AtMost, figure}; }
inline Target at_least(double figure) { return {Target::AtLeast, figure}; }
inline Target aim(Target target) { return {target.kind, target.value, true}; }
inline const Target not_behind = aim(times_peer(1));

struct Result {
  std::string unit;
  double coaster = 0;
  std::string peer_name = "-";
  std::optional<double> peer = {}, limit = {};
  Targets targets = {};
  // The work was cut short for taking too long, so the figures are of its first part, and have no ratio.
  bool gave_up = false;
};

// Seconds for Coaster, then the peer, then the hardware's limit if it was measured.
using Timings = std::vector<double>;
Result as_rate(size_t bytes, const Timings &seconds, const std::string &peer_name, const Targets &targets);
Result as_cost(const Timings &seconds, const std::string &peer_name, const Targets &targets);

void print_result(const std::string &group, const std::string &name, const Result &result);
void print_unmeasured(const std::string &group, const std::string &name, std::string verdict);

std::string size_text(size_t bytes);
std::string count_text(size_t count);
