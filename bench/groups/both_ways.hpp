// The measurement that all transfers between ordinary memory and a backend share: up, down and checked.
#pragma once

#include "harness/bus.hpp"

// Moves the case's bytes between a buffer and the host memory that starts at host, and waits for them.
using Route = std::function<void(Direction direction, byte *host)>;

struct TransferCase {
  std::string name;
  Rows host_rows;
  Route coaster, peer;
  std::string peer_name;
  Targets up_targets, down_targets;
  size_t host_misalignment = 0;
  // If not 0, each sample is a single call after this many seconds of rest.
  double rest = 0;
};

inline const char *direction_name(Direction direction) { return direction == Direction::Up ? "up" : "down"; }

void measure_both_ways(Bench &bench, Bus &bus, const TransferCase &transfer);
