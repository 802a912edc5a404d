/* Memory that lies unused goes back by itself. These tests sleep, so each uses all devices at once. */
#include "pressure.h"

/* The promise is 5 s. The rest is for a busy machine. */
#define DECAY_SECONDS 7.0

enum { TOTAL = 192 * MIB };

static bool is_cuda(const target *t) { return t->info.framework == CO_CUDA; }

/* A backend whose pool has learnt to keep TOTAL bytes of small and large blocks, and some pinned ones. */
static const target *new_hoarder(const target *t) {
  const target *hoarder = limited(t, 0);
  batch *batches[] = {new_batch(hoarder, 0, TOTAL, 64 * KIB, 64 * MIB),
                      new_batch(hoarder, CO_MEM_PINNED, TOTAL / 4, 64 * KIB, 16 * MIB)};
  for (size_t i = 0; i < COUNT(batches); i++) teach_pool(batches[i]);
  /* Memory that work has used must go back too, though nobody waits for that work. */
  allocate_batch(batches[0]);
  co_stream stream = new_delayed_stream(hoarder);
  for (size_t i = 0; i < batches[0]->count; i++) OK(co_fill(batches[0]->blocks[i], 0, KIB, "f", 1, stream));
  free_batch(batches[0]);
  CHECK_LE(TOTAL, stats_of(hoarder->backend).reserved_bytes);
  return hoarder;
}

TEST_TOGETHER(idle_memory_goes_back_and_then_nothing_wakes) {
  if (options.light) SKIP("light mode");
  size_t count = chosen_target_count(), free_before[MAX_TARGETS];
  const target *hoarders[MAX_TARGETS];
  co_mem live[MAX_TARGETS];
  for (size_t i = 0; i < count; i++) {
    live[i] = new_mem_holding(limited(&chosen_targets()[i], 0)->backend, noise(KIB, i), KIB);
    hoarders[i] = new_hoarder(&chosen_targets()[i]);
    if (is_cuda(hoarders[i])) free_before[i] = free_device_bytes(hoarders[i]);
  }
  size_t mapped_before = mapped_bytes();
  pause_for(DECAY_SECONDS);

  /* No call may prompt the library before the driver and the kernel have been asked. */
  activity before = library_activity();
  pause_for(1.5);
  activity after = library_activity();
  CHECK_EQ(before.awake + after.awake, 0);
  CHECK_EQ(after.context_switches, before.context_switches);
  size_t mapped_after = mapped_bytes();
  for (size_t i = 0; i < count; i++) {
    note("%s", hoarders[i]->name);
    if (is_cuda(hoarders[i])) CHECK_LE(free_before[i] + TOTAL, free_device_bytes(hoarders[i]));
    if (hoarders[i]->info.framework == CO_NATIVE) CHECK_LE(mapped_after + TOTAL / 2, mapped_before);
    CHECK_EQ(stats_of(hoarders[i]->backend).reserved_bytes, 0);
    CHECK_MEM(live[i], 0, noise(KIB, i), KIB);
  }
}

TEST_TOGETHER(idle_memory_goes_back_while_a_slow_loop_keeps_its_own) {
  if (options.light) SKIP("light mode");
  size_t count = chosen_target_count();
  batch *loops[MAX_TARGETS];
  uint64_t allocations[MAX_TARGETS];
  for (size_t i = 0; i < count; i++) {
    loops[i] = new_batch(new_hoarder(&chosen_targets()[i]), 0, 4 * MIB, 256, 64 * KIB);
    teach_pool(loops[i]);
    allocations[i] = stats_of(loops[i]->t->backend).driver_allocations;
  }
  for (double end = now() + DECAY_SECONDS; now() < end;) {
    pause_for(1);
    for (size_t i = 0; i < count; i++) {
      allocate_batch(loops[i]);
      free_batch(loops[i]);
    }
  }
  for (size_t i = 0; i < count; i++) {
    note("%s", loops[i]->t->name);
    co_stats stats = stats_of(loops[i]->t->backend);
    CHECK_EQ(stats.driver_allocations, allocations[i]);
    CHECK_LE(stats.reserved_bytes, TOTAL / 2);
  }
}
