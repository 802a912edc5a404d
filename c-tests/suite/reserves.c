/* How much a pool reserves for what is live, and when it goes to the driver. */
#include "pressure.h"

#include <fake_cuda.h>

static uint64_t reserved(const target *t) { return stats_of(t->backend).reserved_bytes; }
static size_t a_fifth_more(size_t size) { return size + size / 5; }

/* Only a GPU's memory is cheap to take by the GiB. */
static size_t working_set(const target *t) {
  return MIN(t->info.memory_bytes / 4, t->info.framework == CO_CUDA ? 16 * GIB : 2 * GIB);
}

TEST_LARGE(ON_ALL, pool_follows_phases_of_other_block_sizes) {
  size_t total = working_set(t);
  foreach (size_t, size, 3 * MIB, 20 * MIB, 70 * MIB, 250 * MIB, 11 * MIB, 130 * MIB, 2 * MIB) {
    note("blocks of %zu MiB", size / MIB);
    batch *phase = new_batch(t, 0, total, size, size);
    allocate_batch(phase);
    CHECK_LE(reserved(t), a_fifth_more(total));
    free_batch(phase);
  }
}

TEST_LARGE(ON_ALL, trim_leaves_little_around_scattered_survivors) {
  enum { SIZE = 34 * MIB, ONE_IN = 20 };
  co_mem survivors[30];
  size_t count = MIN(COUNT(survivors), 1 + t->info.memory_bytes / 3 / SIZE / ONE_IN);
  batch *all = new_batch(t, 0, count * ONE_IN * SIZE, SIZE, SIZE);
  allocate_batch(all);
  for (size_t i = 0; i < count; i++) {
    survivors[i] = own_mem(all->blocks[i * ONE_IN]);
    all->blocks[i * ONE_IN].id = 0;
    OK(co_sync_in(survivors[i], SIZE - KIB, noise(KIB, i), KIB));
  }
  free_batch(all);
  OK(co_backend_trim(t->backend));
  CHECK_LE(reserved(t), a_fifth_more(count * SIZE));
  for (size_t i = 0; i < count; i++) CHECK_MEM(survivors[i], SIZE - KIB, noise(KIB, i), KIB);
}

static void fill_the_limit(const target *t, const void *size_at) {
  enum { LIMIT = 768 * MIB };
  size_t size = *(const size_t *)size_at, count = 0;
  const target *small = limited(t, LIMIT);
  co_mem mem;
  for (; co_alloc_with(small->backend, size, CO_MEM_UNINITIALIZED, &mem) == CO_OK; count++) own_mem(mem);
  note("blocks of %zu bytes", size);
  CHECK_LE(LIMIT / size * 95, count * 100);
  CHECK_LE(reserved(small), LIMIT);
}

TEST(limit_is_nearly_filled_by_blocks_of_any_one_size) {
  if (options.light) SKIP("light mode");
  foreach (size_t, size, 3375910, 300001, MIB + 1, 2 * MIB + 1, 11 * MIB + 7, 33 * MIB)
    run_on_new_backend(fill_the_limit, t, &size);
}

TEST(pinned_memory_is_outside_the_limit) {
  const target *small = limited(t, 4 * MIB);
  co_tensor resident = new_tensor_holding(small->backend, noise(2 * MIB, 1), 2 * MIB);
  co_mem pinned = new_mem_with(small->backend, 8 * MIB, CO_MEM_PINNED);
  new_mem_with(small->backend, KIB, CO_MEM_PINNED);
  CHECK_MEM_FILLED(new_mem(small->backend, 2 * MIB), 0, 0, 2 * MIB);
  CHECK_MEM_FILLED(pinned, 0, 0, 8 * MIB);
  CHECK_TENSOR(resident, small->backend, noise(2 * MIB, 1));
  CHECK_EQ(settled_stats(small).evicted_bytes, 0);
}

typedef struct loop {
  uint32_t flags;
  size_t total, smallest, largest;
} loop;

static uint64_t allocations_seen_by_driver(const target *t) {
  return t->info.framework == CO_CUDA && fake_cuda_find() ? fake_cuda_find()->counts().allocations_made : 0;
}

static void run_loop(const target *t, const void *argument) {
  const loop *plan = argument;
  batch *blocks = new_batch(t, plan->flags, plan->total, plan->smallest, plan->largest);
  teach_pool(blocks);
  co_stats settled = stats_of(t->backend);
  uint64_t seen = allocations_seen_by_driver(t);
  for (int round = 4; round <= 10; round++) {
    note("round %d of %zu blocks of %zu to %zu bytes, flags %u", round, blocks->count, plan->smallest,
         plan->largest, plan->flags);
    allocate_batch(blocks);
    free_batch(blocks);
    CHECK_EQ(stats_of(t->backend).driver_allocations, settled.driver_allocations);
    CHECK_EQ(reserved(t), settled.reserved_bytes);
    CHECK_EQ(allocations_seen_by_driver(t), seen);
  }
}

static void run_loops(const target *t, uint32_t flags, size_t total) {
  size_t huge = MIN(total, t->info.max_alloc_bytes);
  foreach (loop, plan, {flags, 8 * MIB, 256, 64 * KIB}, {flags, total / 4, MIB, MIB},
           {flags, total, total / 16, total / 16}, {flags, huge, huge, huge},
           {flags, total, 4 * KIB, huge / 8})
    run_on_new_backend(run_loop, t, &plan);
}

TEST_LARGE(ON_ALL, loop_makes_no_driver_call_after_its_third_round) { run_loops(t, 0, working_set(t)); }

TEST_LARGE(ON_ALL, loop_of_phases_makes_no_driver_call_after_its_third_round) {
  size_t total = working_set(t);
  batch *phases[] = {
      new_batch(t, 0, total, total / 12, total / 12), new_batch(t, 0, total / 8, 16 * KIB, 8 * MIB),
      new_batch(t, 0, total, 20 * MIB, total / 6), new_batch(t, 0, total / 2, 40 * MIB, 40 * MIB)};
  co_stats settled = {0};
  for (int round = 1; round <= 8; round++) {
    for (size_t i = 0; i < COUNT(phases); i++) {
      allocate_batch(phases[i]);
      free_batch(phases[i]);
    }
    if (round <= 3) settled = stats_of(t->backend);
    note("round %d", round);
    CHECK_EQ(stats_of(t->backend).driver_allocations, settled.driver_allocations);
    CHECK_EQ(reserved(t), settled.reserved_bytes);
  }
}

TEST(loop_of_pinned_memory_makes_no_driver_call_after_its_third_round) {
  run_loops(t, CO_MEM_PINNED, scaled(256 * MIB, 16 * MIB));
}

/* Large for the device, so that others would miss it. */
static batch *new_large_batch(const target *t, uint32_t flags) {
  return new_batch(t, flags, t->info.memory_bytes / 2, 128 * MIB, 128 * MIB);
}

static void free_once(const target *t, const void *flags) {
  batch *blocks = new_large_batch(t, *(const uint32_t *)flags);
  allocate_batch(blocks);
  free_batch(blocks);
  note("flags %u", blocks->flags);
  CHECK_LE(reserved(t), blocks->bytes / 4);
}

TEST_LARGE(ON_ALL, large_first_time_surplus_leaves_the_pool_at_once) {
  run_on_new_backend(free_once, t, &(uint32_t){0});
  /* A driver would really pin that much. */
  if (t->info.framework == CO_NATIVE) run_on_new_backend(free_once, t, &(uint32_t){CO_MEM_PINNED});
}

TEST_LARGE(ON_ALL, trim_forgets_what_the_pool_has_learnt) {
  batch *blocks = new_large_batch(t, 0);
  allocate_batch(blocks);
  free_batch(blocks);
  uint64_t kept_at_first = reserved(t);
  teach_pool(blocks);
  CHECK(kept_at_first < blocks->bytes && blocks->bytes <= reserved(t));
  OK(co_backend_trim(t->backend));
  CHECK_EQ(reserved(t), 0);
  allocate_batch(blocks);
  free_batch(blocks);
  CHECK_LE(reserved(t), kept_at_first);
}
