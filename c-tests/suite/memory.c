/* Allocation, zeroing, views and statistics. */
#include "suite.h"

TEST(allocations_are_zeroed_aligned_and_described) {
  foreach (uint32_t, flags, 0, CO_MEM_PINNED)
    foreach (size_t, size, 1, 255, 257, 4097, scaled(3 * MIB + 1, 70001)) {
      note("%zu bytes, flags 0x%x", size, flags);
      co_mem mem = new_mem_with(t->backend, size, flags);
      co_mem_info info = info_of(mem);
      CHECK(info.device.id == t->device.id && info.size == size);
      CHECK_EQ(info.flags & CO_MEM_PINNED, flags);
      CHECK_FILLED(info.reserved, 0, sizeof info.reserved);
      CHECK_MEM_FILLED(mem, 0, 0, size);
      if (flags) continue;
      CHECK_EQ(info.framework, t->info.framework);
      void *address = raw_memory(t, mem, CO_READ, CO_BLOCKING);
      if (t->info.framework != CO_OPENCL) CHECK_EQ((uintptr_t)address % 256, 0);
      OK(co_sync_in(mem, 0, noise(size, 1), size));
      OK(co_backend_trim(t->backend));
      CHECK(raw_memory(t, mem, CO_READ, CO_BLOCKING) == address);
      CHECK_MEM(mem, 0, noise(size, 1), size);
    }
}

TEST(pinned_memory_is_host_memory) {
  enum { SIZE = 100001 };
  co_mem pinned = new_mem_with(t->backend, SIZE, CO_MEM_PINNED), device = new_mem(t->backend, SIZE);
  void *host;
  OK(co_mem_as_native(pinned, CO_READ_WRITE, &host));
  CHECK_EQ((uintptr_t)host % 256, 0);
  CHECK_FILLED(host, 0, SIZE);
  memcpy(host, noise(SIZE, 1), SIZE);
  OK(co_copy(device, 0, pinned, 0, SIZE, CO_BLOCKING));
  CHECK_MEM(device, 0, noise(SIZE, 1), SIZE);
}

/* Each first use of reused memory writes at most the bytes that it reports in `expected`. */
enum { FRESH = 64 * 1024 };
typedef void first_use(const target *t, co_mem mem, uint8_t *expected);

static void use_by_partial_write(const target *t, co_mem mem, uint8_t *expected) {
  (void)t;
  OK(co_sync_in(mem, 1, noise(FRESH, 1), FRESH - 1));
  memcpy(expected + 1, noise(FRESH, 1), FRESH - 1);
}

static void use_by_queued_fill(const target *t, co_mem mem, uint8_t *expected) {
  OK(co_fill(mem, 100, 50, "x", 1, new_stream(t->backend)));
  memset(expected + 100, 'x', 50);
}

static void use_by_whole_view(const target *t, co_mem mem, uint8_t *expected) {
  OK(co_fill(new_view(mem, 512, 512), 0, 512, "v", 1, new_stream(t->backend)));
  memset(expected + 512, 'v', 512);
}

static void use_by_rows_that_span_it(const target *t, co_mem mem, uint8_t *expected) {
  (void)t;
  co_region ends = {.extent = {16, 2, 1}, .dst_pitch = {FRESH - 16}};
  OK(co_sync_in_strided(mem, noise(32, 1), &ends));
  apply_region(expected, noise(32, 1), &ends);
}

static void use_by_segments_that_add_up(const target *t, co_mem mem, uint8_t *expected) {
  (void)t;
  co_segment half = {mem, 0, (void *)noise(FRESH, 1), FRESH / 2};
  OK(co_sync_in_batch((co_segment[]){half, half}, 2));
  memcpy(expected, half.host, half.size);
}

static void use_by_copy_onto_itself(const target *t, co_mem mem, uint8_t *expected) {
  (void)t, (void)expected;
  OK(co_copy(mem, 0, mem, 0, FRESH, CO_BLOCKING));
}

static void use_as_source(const target *t, co_mem mem, uint8_t *expected) {
  co_mem copy = new_mem_holding(t->backend, noise(FRESH, 1), FRESH);
  OK(co_copy(copy, 0, mem, 0, FRESH, new_stream(t->backend)));
  CHECK_MEM(copy, 0, expected, FRESH);
}

static void use_by_refused_write(const target *t, co_mem mem, uint8_t *expected) {
  (void)t, (void)expected;
  FAILS(CO_ERR_INVALID_ARGUMENT, co_sync_in(mem, 0, NULL, FRESH));
  FAILS(CO_ERR_IO, co_sync_in_file(mem, 0, new_temp_file().fd, 0, FRESH));
}

TEST(reused_memory_reads_as_zeros_whatever_its_first_use) {
  first_use *uses[] = {
      use_by_partial_write,        use_by_queued_fill,      use_by_whole_view, use_by_rows_that_span_it,
      use_by_segments_that_add_up, use_by_copy_onto_itself, use_as_source,     use_by_refused_write};
  foreach (uint32_t, flags, 0, CO_MEM_PINNED)
    for (size_t i = 0; i < COUNT(uses); i++) {
      note("use %zu, flags 0x%x", i, flags);
      dirty_pool(t, FRESH, flags);
      co_mem mem = new_mem_with(t->backend, FRESH, flags);
      uint8_t *expected = new_bytes(FRESH, 0);
      uses[i](t, mem, expected);
      CHECK_MEM(mem, 0, expected, FRESH);
    }
}

TEST(allocation_refuses_unknown_flags_and_absurd_sizes) {
  co_mem mem = {7};
  foreach (uint32_t, flags, 1, CO_MEM_READ_ONLY, 0x800, CO_MEM_PINNED | 0x80000000)
    FAILS(CO_ERR_INVALID_ARGUMENT, co_alloc_with(t->backend, 16, flags, &mem));
  foreach (uint32_t, flags, 0, CO_MEM_PINNED)
    foreach (size_t, size, SIZE_MAX, SIZE_MAX - 255, SIZE_MAX / 2 + 1, (size_t)1 << 50) {
      FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc_with(t->backend, size, flags, &mem));
      SAYS_NUMBER(size);
    }
  CHECK_EQ(mem.id, 7);
  CHECK_EQ(stats_of(t->backend).peak_live_bytes, 0);
}

TEST(freed_handle_stays_stale_when_its_slot_is_reused) {
  co_mem old = new_mem(t->backend, 100);
  OK(co_free(old));
  for (size_t size = 200; size < scaled(5000, 300); size++) {
    co_mem fresh = new_mem(t->backend, size);
    CHECK(fresh.id != old.id);
    FAILS(CO_ERR_STALE_HANDLE, co_sync_in(old, 0, "x", 1));
    FAILS(CO_ERR_STALE_HANDLE, co_free(old));
    CHECK_EQ(info_of(fresh).size, size);
    OK(co_free(fresh));
  }
}

TEST(views_share_bytes_and_outlive_their_parent) {
  foreach (place, where, ANY_PLACE) {
    uint8_t *expected = new_copy(noise(1000, 1), 1000);
    co_mem root = new_placed(t, where, expected, 1000);
    co_mem view = new_view(root, 101, 800), inner = new_view(view, 3, 10);
    CHECK_EQ(info_of(inner).size, 10);
    OK(co_sync_in(inner, 2, "abcd", 4));
    memcpy(expected + 106, "abcd", 4);
    CHECK_MEM(root, 0, expected, 1000);
    OK(co_free(root));
    dirty_pool(t, 1000, where == PINNED ? CO_MEM_PINNED : 0);
    CHECK_MEM(view, 0, expected + 101, 800);
    OK(co_free(view));
    CHECK_MEM(inner, 0, expected + 104, 10);
  }
}

TEST(views_are_bounded_by_their_own_size) {
  co_mem view = new_view(new_mem(t->backend, 1000), 100, 123), refused;
  CHECK_EQ(info_of(new_view(view, 123, 0)).size, 0);
  FAILS(CO_ERR_OUT_OF_RANGE, co_mem_view(view, 124, 0, &refused));
  FAILS(CO_ERR_OUT_OF_RANGE, co_mem_view(view, 2, SIZE_MAX, &refused));
  FAILS(CO_ERR_OUT_OF_RANGE, co_sync_in(view, 57, noise(67, 1), 67));
  foreach (size_t, number, 57, 67, 123) SAYS_NUMBER(number);
  CHECK_MEM_FILLED(view, 0, 0, 123);
}

TEST(stats_count_live_allocations) {
  co_mem device = new_mem(t->backend, 1000), pinned = new_mem_with(t->backend, 301, CO_MEM_PINNED);
  co_mem view = new_view(device, 0, 10);
  new_placed(t, ADOPTED, noise(50, 1), 50);
  co_stats stats = stats_of(t->backend);
  CHECK(stats.live_count == 2 && stats.live_bytes == 1301 && stats.peak_live_bytes == 1301);
  CHECK_FILLED(stats.reserved, 0, sizeof stats.reserved);
  OK(co_sync_in(device, 0, "x", 1));
  CHECK(stats_of(t->backend).reserved_bytes >= 1000 && stats_of(t->backend).driver_allocations >= 1);
  OK(co_free(pinned));
  OK(co_free(device));
  CHECK_EQ(stats_of(t->backend).live_bytes, 1000);
  OK(co_free(view));
  stats = stats_of(t->backend);
  CHECK(stats.live_count == 0 && stats.live_bytes == 0 && stats.peak_live_bytes == 1301);
}

TEST_PAIR(stats_count_bytes_that_enter_and_leave) {
  co_mem here = new_mem(t->backend, 4096), there = new_mem(u->backend, 4096);
  uint8_t *host = new_bytes(4096, 1);
  OK(co_sync_in(here, 0, host, 1));
  OK(co_sync_in_async(here, 0, host, 2, new_stream(t->backend)));
  OK(co_sync_in_batch(&(co_segment){here, 0, host, 4}, 1));
  OK(co_sync_in_strided(here, host, &(co_region){.extent = {2, 4, 1}, .dst_pitch = {100}}));
  OK(co_sync_out(here, 0, host, 16));
  OK(co_sync_out_file(here, 0, new_temp_file().fd, 0, 32));
  OK(co_copy(there, 0, here, 0, 64, new_stream(u->backend)));
  OK(co_copy(here, 2000, here, 0, 128, CO_BLOCKING));
  OK(co_fill(here, 0, 256, "x", 1, CO_BLOCKING));
  FAILS(CO_ERR_OUT_OF_RANGE, co_sync_in(here, 4000, host, 512));
  CHECK_EQ(settled_stats(u).bytes_in, 64);
  CHECK_EQ(settled_stats(u).bytes_out, 0);
  CHECK_EQ(settled_stats(t).bytes_in, 1 + 2 + 4 + 8);
  CHECK_EQ(settled_stats(t).bytes_out, 16 + 32 + 64);
}
