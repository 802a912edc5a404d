#include "groups/groups.hpp"

#include <sched.h>
#include <system_error>

namespace {

void keep_two_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0)
    throw std::system_error(errno, std::generic_category(), "sched_getaffinity");
  // Neighbouring numbers can be two threads of one core, and so can numbers half the count apart.
  const int second = CPU_COUNT(&cores) > 4 ? 2 : 1;
  for (int core = 0, seen = 0; core < CPU_SETSIZE; core++) {
    if (!CPU_ISSET(core, &cores)) continue;
    if (seen != 0 && seen != second) CPU_CLR(core, &cores);
    seen++;
  }
  if (sched_setaffinity(0, sizeof cores, &cores) != 0)
    throw std::system_error(errno, std::generic_category(), "sched_setaffinity");
}

void turn_interop_off() { setenv("COASTER_INTEROP", "off", true); }

void silence_starpu() { setenv("STARPU_SILENT", "1", true); }

} // namespace

const std::vector<Group> &all_groups() {
  static const std::vector<co_framework> all{CO_CUDA, CO_OPENCL, CO_NATIVE}, devices{CO_CUDA, CO_OPENCL},
      cuda{CO_CUDA}, native{CO_NATIVE};
  // Groups that leave much behind in their process come last in it.
  static const std::vector<Group> groups{
      {"transfer", "ordinary memory up and down, 4 B to 1 GiB", bench_transfer, all},
      {"odd", "odd sizes and misaligned pointers", bench_odd, all},
      {"threads", "transfers from eight threads at once", bench_threads, all},
      {"cold", "the first transfer after a short rest", bench_cold, devices},
      {"idle", "staging memory, CPU use at rest, the first transfer after a second", bench_idle, devices},
      {"sustained", "transfers back to back, and their CPU time", bench_sustained, devices},
      {"one-core", "transfers in a process that has one core", bench_one_core, devices},
      {"openmp", "transfers after OpenMP has bound the main thread", bench_openmp, all},
      {"busy", "transfers while every core is busy", bench_busy, all},
      {"priority", "the same after a low-priority thread came first", bench_priority, all},
      {"processes", "transfers in eight processes at once", bench_processes, devices},
      {"lifetime", "allocate, sync in and free", bench_lifetime, all},
      {"pinned", "a first pinned GiB", bench_pinned, devices},
      {"copy", "copies and fills within a backend", bench_copy, all},
      {"queue", "the cost of queueing a small copy or fill", bench_queue, devices},
      {"interop", "CUDA to OpenCL and back", bench_interop, cuda},
      {"batch", "4,096 pieces in one call", bench_batch, all},
      {"strided", "two-dimensional copies", bench_strided, all},
      {"pipeline", "a double-buffered loop against hand-written CUDA", bench_pipeline, cuda},
      {"launch", "launch overhead; a large native kernel against OpenMP", bench_launch, all},
      {"tensor", "moving a 1 GiB tensor", bench_tensor, devices},
      {"sweep", "tensors twice the memory limit", bench_sweep, devices},
      {"cpp", "the C++ header against the C calls", bench_cpp, native},
      {"alloc", "allocation churn", bench_alloc, {CO_CUDA, CO_NATIVE}},
      {"traces", "the allocations of seven PyTorch jobs", bench_traces, {CO_CUDA, CO_NATIVE}},
      {"pools", "what a pool keeps and gives back", bench_pools, {CO_CUDA, CO_NATIVE}},
      {"eviction", "how much is evicted, and how often it comes back", bench_eviction, devices},
      {"huge", "4 GiB up and down", bench_huge, all},
      {"file", "a 2 GiB file in the page cache", bench_file, devices},
      {"scale",
       "cost per call with 100,000 tensors and ten million handles",
       bench_scale,
       {CO_CUDA, CO_NATIVE}},
      {"patterns",
       "cost per step of slices, loans and evictions over 100,000 rows",
       bench_patterns,
       {CO_CUDA, CO_NATIVE}},
      {"company", "memory shared with another library or a graph", bench_company, cuda},
      {"two-cores", "transfers in a process that has two cores", bench_two_cores, devices, keep_two_cores},
      {"interop-off", "CUDA to OpenCL and back through the host", bench_interop_off, cuda, turn_interop_off},
      {"tasks", "loans and small native launches against StarPU", bench_tasks, native, silence_starpu},
  };
  return groups;
}
