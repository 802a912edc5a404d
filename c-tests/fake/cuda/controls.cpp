// The table that fake_cuda.h describes.
#include "driver.hpp"
#include <cinttypes>
#include <cstdio>

namespace {
auto lock_driver() { return std::unique_lock(driver().mutex); }

fake_cuda_counts counts() {
  auto lock = lock_driver();
  fake_cuda_counts result = driver().counts;
  for (auto &[address, block] : driver().blocks)
    (block->on_device ? result.allocations : result.registrations)++;
  for (uint64_t bytes : driver().used_bytes) result.device_bytes += bytes;
  for (auto &[handle, context] : driver().contexts) {
    result.contexts += handle != driver().primary_contexts[context->device];
    for (auto &stream : context->streams) result.queued_operations += stream->queue.size();
  }
  result.streams = driver().streams.size();
  result.events = driver().events.size();
  result.modules = driver().modules.size();
  result.graphs = driver().graphs.size() + driver().executables.size();
  result.device_waits_of_this_thread = device_waits_of_this_thread();
  for (uint64_t retains : driver().primary_retains) result.primary_retains += retains;
  return result;
}

uint64_t live_objects() {
  fake_cuda_counts live = counts();
  return live.allocations + live.registrations + live.streams + live.events + live.modules + live.contexts;
}

void print_live_objects() {
  fake_cuda_counts live = counts();
  std::fprintf(stderr,
               "fake CUDA: live: %" PRIu64 " allocations, %" PRIu64 " pinned ranges, %" PRIu64
               " streams, %" PRIu64 " events, %" PRIu64 " modules, %" PRIu64 " contexts\n",
               live.allocations, live.registrations, live.streams, live.events, live.modules, live.contexts);
}

void fail(const char *prefix, uint64_t nth, bool for_good) {
  auto lock = lock_driver();
  driver().faults = FaultPlan(prefix, nth, for_good);
}

const char *failed_call() {
  auto lock = lock_driver();
  return driver().faults.failed_call();
}

void clear() {
  auto lock = lock_driver();
  driver().faults = {};
  driver().fault_next_launch = false;
  for (auto &[handle, context] : driver().contexts) {
    if (context->error == SUCCESS) continue;
    for (auto &stream : context->streams) try_reach(stream->end()); // lost work stays lost
    context->error = SUCCESS;
  }
}

uint64_t violations() {
  auto lock = lock_driver();
  return driver().violations;
}

void define_kernel(const char *name, fake_cuda_body body, const size_t *sizes, size_t count) {
  auto lock = lock_driver();
  driver().definitions[name] = {{sizes, sizes + count}, body};
}

void fault_next_launch() {
  auto lock = lock_driver();
  driver().fault_next_launch = true;
}

// A stream of its own needs no current context here, and can be released after it is destroyed.
std::map<Handle, std::shared_ptr<Stream>> &stalled = *new std::map<Handle, std::shared_ptr<Stream>>;

void stall(void *raw) {
  auto lock = lock_driver();
  auto handle = reinterpret_cast<Handle>(raw);
  auto stream = stalled[handle] =
      driver().streams.contains(handle) ? driver().streams[handle] : find_stream(handle);
  enqueue(*stream, {{}, [&now = stream->releases, before = stream->releases] { return now > before; }});
}

void release(void *raw) {
  auto lock = lock_driver();
  if (auto entry = stalled.extract(reinterpret_cast<Handle>(raw))) entry.mapped()->releases++;
  driver().unblocked.notify_all();
}

void set_memory_bytes(uint64_t bytes) {
  auto lock = lock_driver();
  driver().memory_bytes = bytes;
}

void set_peer_access(bool possible) {
  auto lock = lock_driver();
  driver().peers_possible = possible;
}

void wait_for_destructors() {
  auto lock = lock_driver();
  driver().unblocked.wait(lock, [] { return driver().due_destructors == 0; });
}
} // namespace

extern "C" const fake_cuda fake_cuda_controls = {
    {fail, failed_call, clear, live_objects, print_live_objects, violations},
    define_kernel,
    fault_next_launch,
    stall,
    release,
    set_memory_bytes,
    set_peer_access,
    counts,
    wait_for_destructors};
