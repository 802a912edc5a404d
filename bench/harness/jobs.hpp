// Runs groups in child processes, so that a crash or a hang costs one group and no more.
#pragma once

#include "groups/groups.hpp"

struct Job {
  const Group *group;
  co_framework framework;
};

// Returns whether none failed. The calling process must not have started a driver.
bool run_jobs(const std::vector<Job> &jobs, const Settings &settings);
