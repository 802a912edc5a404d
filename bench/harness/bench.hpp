// What a group of benchmarks is given: one framework's device, and the means to measure and report.
#pragma once

#include "harness/data.hpp"
#include "harness/timing.hpp"
#include "peers/driver.hpp"

#include <algorithm>
#include <coaster.hpp>

using coaster::check;

struct Settings {
  bool quick = false;
  size_t effort = 1;
};

// The process gets SIGALRM unless this is called again in time, as it is for every row.
void restart_watchdog(const Settings &settings);

const char *framework_name(co_framework framework);
// Throws Skipped if the framework has no device.
coaster::Backend open_backend(co_framework framework, size_t memory_limit = 0);

class Bench {
public:
  Bench(const Settings &settings, std::string group, co_framework framework);

  const Settings settings;
  const co_framework framework;
  const coaster::Backend backend;
  const co_device_info device;

  bool on_gpu() const { return device.type == CO_DEVICE_GPU; }
  bool has_failed() const { return failed_; }
  std::unique_ptr<Driver> new_driver() const { return open_driver(device); }

  // A quick run shrinks every size and count.
  size_t bounded(size_t size) const { return settings.quick ? std::min(size, 2 * MiB) : size; }
  size_t bounded_count(size_t count) const { return settings.quick ? std::min<size_t>(count, 16) : count; }
  Windows windows(size_t size) const { return Windows(size, settings.quick ? 8 * MiB : 512 * MiB); }

  Timings compare(const std::vector<Trial> &trials) const;
  // For trials so slow that each sample has to be paid for.
  Timings compare_slow(const std::vector<Trial> &trials, size_t samples) const;

  void report(const std::string &name, Result result) const;
  // Runs work that reports rows. If it throws, that becomes the row, and the group goes on.
  void attempt(const std::string &name, const std::function<void()> &work);
  void row(const std::string &name, const std::function<Result()> &measure);

private:
  std::string full_name(const std::string &name) const;

  std::string group_;
  bool failed_ = false;
};

// Downloads the first size bytes of memory into poisoned scratch memory.
const byte *read_back(co_mem memory, size_t size);
coaster::Memory random_memory(co_backend backend, size_t size);
// The value of a line such as "VmRSS: 12 kB" in a file under /proc, in bytes.
size_t proc_bytes(const char *path, const std::string &key);
