/* Reuse, trimming and limits. */
#include "suite.h"

static co_mem new_touched(const target *t, size_t size) {
  co_mem mem = new_mem_with(t->backend, size, CO_MEM_UNINITIALIZED);
  OK(co_sync_in(mem, size - 1, "x", 1));
  return mem;
}

TEST(pool_reuses_freed_memory_until_trimmed) {
  OK(co_free(new_touched(t, MIB)));
  co_stats warm = stats_of(t->backend);
  CHECK_LE(MIB, warm.reserved_bytes);
  for (int round = 0; round < 50; round++) OK(co_free(new_touched(t, MIB)));
  CHECK_EQ(stats_of(t->backend).driver_allocations, warm.driver_allocations);
  dirty_pool(t, 64 * KIB, CO_MEM_PINNED);
  OK(co_backend_trim(t->backend));
  CHECK_EQ(stats_of(t->backend).reserved_bytes, 0);
  CHECK_MEM_FILLED(new_mem(t->backend, KIB), 0, 0, KIB);
}

TEST(pool_keeps_live_blocks_apart_through_churn) {
  enum { BLOCKS = 64 };
  rng random = {options.seed};
  co_mem blocks[BLOCKS] = {0};
  for (size_t step = 0; step < scaled(1000, 200); step++) {
    size_t slot = random_below(&random, BLOCKS), size = random_size(&random, scaled(MIB / 2, 8 * KIB));
    if (blocks[slot].id) {
      size_t held = info_of(blocks[slot]).size;
      CHECK_MEM(blocks[slot], 0, noise(held, slot), held);
      OK(co_free(blocks[slot]));
    }
    blocks[slot] = new_mem_holding(t->backend, noise(size, slot), size);
    if (step % 97 == 0) OK(co_backend_trim(t->backend));
  }
}

TEST(limit_refuses_names_itself_and_recovers) {
  const target *small = limited(t, 16 * MIB);
  co_mem refused = {7};
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(small->backend, 16 * MIB + 1, &refused));
  SAYS_NUMBER(16 * MIB);
  SAYS_NUMBER(16 * MIB + 1);
  co_mem all = new_touched(small, 16 * MIB);
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(small->backend, 1, &refused));
  CHECK_EQ(refused.id, 7);
  CHECK_EQ(stats_of(small->backend).reserved_bytes, 16 * MIB);
  CHECK_MEM(all, 16 * MIB - 1, "x", 1);
  OK(co_free(all));
  for (int i = 0; i < 16; i++) new_touched(small, MIB);
  CHECK_LE(stats_of(small->backend).reserved_bytes, 16 * MIB);
}

TEST(limit_may_be_tiny_or_odd) {
  foreach (size_t, limit, 4 * KIB, 100 * KIB, 3 * MIB + 4 * KIB) {
    note("limit %zu", limit);
    const target *small = limited(t, limit);
    new_touched(small, limit / 4);
    new_touched(small, limit / 2);
    CHECK_LE(stats_of(small->backend).reserved_bytes, limit);
  }
}

TEST_ON(ON_DRIVERS, limit_leaves_pinned_memory_alone) {
  const target *small = limited(t, 4 * MIB);
  CHECK_EQ(info_of(new_mem_with(small->backend, 8 * MIB, CO_MEM_PINNED)).size, 8 * MIB);
  new_touched(small, 4 * MIB);
}

static void use_and_free_32_mib(size_t index, void *small) {
  (void)index;
  OK(co_free(new_touched(small, 32 * MIB)));
}

TEST(idle_memory_from_another_thread_makes_room) {
  target *small = limited(t, 64 * MIB);
  run_threads(1, use_and_free_32_mib, small);
  new_touched(small, 48 * MIB);
  CHECK_LE(stats_of(small->backend).reserved_bytes, 64 * MIB);
}

TEST(idle_memory_from_a_freed_stream_makes_room) {
  const target *small = limited(t, 64 * MIB);
  co_mem first = new_touched(small, 32 * MIB);
  co_stream stream = new_delayed_stream(small);
  OK(co_fill(first, 0, KIB, "f", 1, stream));
  OK(co_free(first));
  OK(co_stream_free(stream));
  co_mem second = new_touched(small, 48 * MIB);
  OK(co_sync_in(second, 0, noise(KIB, 1), KIB));
  CHECK_LE(settled_stats(small).reserved_bytes, 64 * MIB);
  CHECK_MEM(second, 0, noise(KIB, 1), KIB);
}

TEST(freed_neighbours_merge_to_fit_a_larger_block) {
  const target *small = limited(t, 16 * MIB);
  co_mem blocks[32];
  for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = new_touched(small, MIB / 2);
  for (size_t i = 0; i < COUNT(blocks); i++) OK(co_free(blocks[i * 7 % COUNT(blocks)]));
  new_touched(small, 16 * MIB);
}

TEST(freed_memory_is_not_reused_before_its_work_is_done) {
  enum { SIZE = 256 * 1024 };
  foreach (place, where, ON_DEVICE, PINNED)
    foreach (bool, refill_on_stream, false, true) {
      note("%s memory, refilled on a stream: %d", place_name(where), refill_on_stream);
      co_mem source = new_placed(t, where, noise(SIZE, 1), SIZE), view = new_view(source, 256, SIZE - 256);
      co_mem copy = new_mem(t->backend, SIZE);
      co_stream other = refill_on_stream ? new_stream(t->backend) : CO_BLOCKING;
      OK(co_copy(copy, 0, view, 0, SIZE - 256, new_delayed_stream(t)));
      OK(co_free(view));
      OK(co_free(source));
      co_mem next = new_mem_with(t->backend, SIZE, where == PINNED ? CO_MEM_PINNED : 0);
      OK(co_fill(next, 0, SIZE, "n", 1, other));
      CHECK_MEM_FILLED(next, 0, 'n', SIZE);
      CHECK_MEM(copy, 0, noise(SIZE, 1) + 256, SIZE - 256);
    }
}

TEST(late_write_to_freed_memory_misses_its_next_owner) {
  enum { SIZE = 256 * 1024 };
  foreach (uint32_t, flags, 0, CO_MEM_PINNED) {
    co_mem old = new_mem_with(t->backend, SIZE, flags);
    co_stream stream = new_delayed_stream(t);
    OK(co_fill(old, 0, SIZE, "o", 1, stream));
    OK(co_free(old));
    co_mem halves[] = {new_mem_with(t->backend, SIZE / 2, flags), new_mem_with(t->backend, SIZE, flags)};
    for (size_t i = 0; i < COUNT(halves); i++) OK(co_sync_in(halves[i], 0, noise(SIZE, i), SIZE / 2));
    OK(co_stream_synchronize(stream));
    for (size_t i = 0; i < COUNT(halves); i++) CHECK_MEM(halves[i], 0, noise(SIZE, i), SIZE / 2);
  }
}

TEST(trim_spares_memory_that_is_still_in_use) {
  co_mem source = new_mem_holding(t->backend, noise(4 * MIB, 1), 4 * MIB), copy = new_mem(t->backend, KIB);
  OK(co_copy(copy, 0, source, 3 * MIB, KIB, new_delayed_stream(t)));
  OK(co_free(source));
  OK(co_backend_trim(t->backend));
  CHECK_MEM(copy, 0, noise(4 * MIB, 1) + 3 * MIB, KIB);
}
