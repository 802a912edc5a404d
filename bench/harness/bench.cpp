#include "harness/bench.hpp"

#include <cmath>
#include <fstream>
#include <unistd.h>

void restart_watchdog(const Settings &settings) {
  constexpr unsigned seconds_allowed_per_row = 40;
  alarm(seconds_allowed_per_row * settings.effort);
}

const char *framework_name(co_framework framework) {
  return framework == CO_CUDA ? "cuda" : framework == CO_OPENCL ? "opencl" : "native";
}

coaster::Backend open_backend(co_framework framework, size_t memory_limit) {
  co_backend_config config{};
  config.framework = framework;
  config.memory_limit = memory_limit;
  try {
    return coaster::Backend(config);
  } catch (const coaster::Error &error) {
    if (error.status() == CO_ERR_UNAVAILABLE) throw Skipped(error.what());
    throw;
  }
}

Bench::Bench(const Settings &settings, std::string group, co_framework framework)
    : settings(settings), framework(framework), backend(open_backend(framework)), device(backend.info()),
      group_(std::move(group)) {}

Timings Bench::compare(const std::vector<Trial> &trials) const {
  if (settings.quick) return compare_slow(trials, 1);
  return interleave(trials, {5 * settings.effort, 0.04 * settings.effort, 0.2 * settings.effort});
}

Timings Bench::compare_slow(const std::vector<Trial> &trials, size_t samples) const {
  return interleave(trials, {settings.quick ? 1 : samples * settings.effort, 0, INFINITY});
}

std::string Bench::full_name(const std::string &name) const {
  return framework_name(framework) + (" " + name);
}

void Bench::report(const std::string &name, Result result) const {
  if (settings.quick) result.targets.clear();
  print_result(group_, full_name(name), result);
}

void Bench::attempt(const std::string &name, const std::function<void()> &work) {
  restart_watchdog(settings);
  try {
    work();
  } catch (const Skipped &reason) {
    print_unmeasured(group_, full_name(name), std::string("skipped: ") + reason.what());
  } catch (const std::exception &error) {
    failed_ = true;
    print_unmeasured(group_, full_name(name), std::string("FAILED: ") + error.what());
  }
}

void Bench::row(const std::string &name, const std::function<Result()> &measure) {
  attempt(name, [&] { report(name, measure()); });
}

const byte *read_back(co_mem memory, size_t size) {
  byte *host = scratch_bytes(size);
  poison(host, size);
  check(co_sync_out(memory, 0, host, size));
  return host;
}

coaster::Memory random_memory(co_backend backend, size_t size) {
  coaster::Memory memory(backend, size);
  check(co_sync_in(memory, 0, random_bytes(size), size));
  return memory;
}

size_t proc_bytes(const char *path, const std::string &key) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);)
    if (line.starts_with(key + ":")) return std::stoull(line.substr(key.size() + 1)) * KiB;
  throw Skipped(path + (" has no " + key));
}
