#pragma once

#include "harness/bench.hpp"

struct Group {
  const char *name, *summary;
  void (*run)(Bench &bench);
  std::vector<co_framework> frameworks;
  // If set, the group runs in a new process, which calls this before the library starts.
  void (*prepare_process)() = nullptr;
};

const std::vector<Group> &all_groups();

void bench_transfer(Bench &bench);
void bench_odd(Bench &bench);
void bench_threads(Bench &bench);
void bench_cold(Bench &bench);
void bench_idle(Bench &bench);
void bench_huge(Bench &bench);
void bench_two_cores(Bench &bench);
void bench_sustained(Bench &bench);
void bench_one_core(Bench &bench);
void bench_openmp(Bench &bench);
void bench_busy(Bench &bench);
void bench_priority(Bench &bench);
void bench_processes(Bench &bench);
void bench_batch(Bench &bench);
void bench_strided(Bench &bench);
void bench_file(Bench &bench);
void bench_alloc(Bench &bench);
void bench_traces(Bench &bench);
void bench_pools(Bench &bench);
void bench_eviction(Bench &bench);
void bench_lifetime(Bench &bench);
void bench_pinned(Bench &bench);
void bench_copy(Bench &bench);
void bench_queue(Bench &bench);
void bench_interop(Bench &bench);
void bench_interop_off(Bench &bench);
void bench_pipeline(Bench &bench);
void bench_launch(Bench &bench);
void bench_tasks(Bench &bench);
void bench_tensor(Bench &bench);
void bench_sweep(Bench &bench);
void bench_scale(Bench &bench);
void bench_patterns(Bench &bench);
void bench_company(Bench &bench);
void bench_cpp(Bench &bench);
