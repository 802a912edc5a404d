/* The largest buffers and the most handles. */
#include "suite.h"

#include <sys/resource.h>

static void check_across(co_mem mem, size_t boundary) {
  enum { AROUND = 2049, SIZE = 2 * AROUND };
  size_t start = boundary - AROUND;
  note("boundary %zu", boundary);
  CHECK_MEM_FILLED(mem, start, 0x5a, SIZE);
  OK(co_sync_in(mem, start, noise(SIZE, boundary), SIZE));
  CHECK_MEM(new_view(mem, boundary, AROUND), 0, noise(SIZE, boundary) + AROUND, AROUND);
  CHECK_MEM_FILLED(mem, 0, 0x5a, SIZE);
  OK(co_copy(mem, MIB, mem, start, SIZE, CO_BLOCKING));
  CHECK_MEM(mem, MIB, noise(SIZE, boundary), SIZE);
  co_region far_rows = {.extent = {8, 2, 1}, .src_pitch = {boundary}};
  uint8_t rows[16];
  OK(co_sync_out_strided(mem, rows, &far_rows));
  CHECK_FILLED(rows, 0x5a, 8);
  CHECK_BYTES(rows + 8, noise(SIZE, boundary) + AROUND, 8);
  co_region far_box = {.extent = {4, 2, 2}, .src_offset = boundary + 61, .src_pitch = {64, 256}};
  OK(co_sync_out_strided(mem, rows, &far_box));
  for (size_t row = 0; row < 4; row++)
    CHECK_BYTES(rows + 4 * row, noise(SIZE, boundary) + AROUND + 61 + row % 2 * 64 + row / 2 * 256, 4);
}

TEST(large_buffers_cross_2_and_4_gib) {
  const size_t size = 4 * GIB + 4 * KIB;
  if (options.light) SKIP("light mode");
  if (t->info.max_alloc_bytes < size) SKIP("the device has no buffer of over 4 GiB");
  co_mem exactly_2_gib = new_mem(t->backend, 2 * GIB);
  OK(co_fill(exactly_2_gib, 0, 2 * GIB, "\x11\x11\x11\x11", 4, CO_BLOCKING));
  CHECK_MEM_FILLED(exactly_2_gib, 2 * GIB - KIB, 0x11, KIB);
  OK(co_free(exactly_2_gib));
  co_mem mem = new_mem(t->backend, size);
  OK(co_fill(mem, 0, size, "\x5a", 1, CO_BLOCKING));
  CHECK_MEM_FILLED(mem, size - KIB, 0x5a, KIB);
  foreach (size_t, boundary, 2 * GIB, 4 * GIB) check_across(mem, boundary);
}

TEST(largest_buffer_fits_and_one_byte_more_does_not) {
  size_t largest = t->info.max_alloc_bytes;
  co_mem refused;
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(t->backend, largest + 1, &refused));
  SAYS_NUMBER(largest);
  if (options.light) SKIP("light mode leaves out the allocation that fits");
  for (size_t i = 0; i < chosen_target_count(); i++) OK(co_backend_trim(chosen_targets()[i].backend));
  CHECK_EQ(info_of(new_mem_with(t->backend, largest, CO_MEM_UNINITIALIZED)).size, largest);
}

TEST_ONCE(ten_million_handles_live_at_once) {
  size_t count = scaled(10 * 1000 * 1000, 20 * 1000);
  co_mem root = new_mem(t->backend, count), *views = new_bytes(count * sizeof *views, 0);
  for (size_t i = 0; i < count; i++) OK(co_mem_view(root, 0, i, &views[i]));
  for (size_t i = 0; i < count; i++) CHECK_EQ(info_of(views[i]).size, i);
  for (size_t i = 0; i < count; i++) OK(co_free(views[i]));
  for (size_t i = 0; i < count; i += 9973) FAILS(CO_ERR_STALE_HANDLE, co_free(views[i]));
}

TEST(many_tensors_live_at_once) {
  size_t count = scaled(t->info.framework == CO_OPENCL ? 2000 : 100 * 1000, 200), bytes = 8;
  co_tensor *tensors = new_bytes(count * sizeof *tensors, 0);
  for (size_t i = 0; i < count; i++) {
    tensors[i] = new_tensor(bytes);
    if (i % 100 == 0)
      write_tensor(tensors[i], t->backend, &i);
    else
      OK(co_free(new_loan(tensors[i], t->backend, CO_DISCARD)));
  }
  CHECK_EQ(stats_of(t->backend).live_bytes, count * bytes);
  for (size_t i = 0; i < count; i += 100) CHECK_TENSOR(tensors[i], t->backend, &i);
}

CHILD(allocate_under_an_address_space_cap) {
  target host = find_target("native");
  rlim_t cap = mapped_bytes() + 512 * MIB;
  CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){cap, cap}), 0);
  co_mem mem;
  co_tensor tensor;
  foreach (uint32_t, flags, 0, CO_MEM_PINNED)
    FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc_with(host.backend, GIB, flags, &mem));
  OK(co_tensor_new(CO_U8, &(size_t){GIB}, 1, &tensor));
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(tensor, host.backend, CO_READ, &mem));
  OK(co_alloc(host.backend, 8 * MIB, &mem));
  OK(co_sync_in(mem, 0, noise(8 * MIB, 1), 8 * MIB));
  CHECK_BYTES(raw_memory(&host, mem, CO_READ, CO_BLOCKING), noise(8 * MIB, 1), 8 * MIB);
  return 0;
}

TEST_ONCE(address_space_cap_gives_out_of_memory) {
  if (options.light) SKIP("sanitizers cannot run under such a cap");
  child_result child = run_child("allocate_under_an_address_space_cap", NULL, NULL);
  if (child.status != 0) FAIL("status %d: %s%s", child.status, child.out, child.err);
}
