/* Memory that runs short behind queued work. */
#include "suite.h"

#include <fake_cuda.h>

static void shift_rows(co_mem mem, size_t width, size_t rows, co_stream stream) {
  co_region region = {
      .extent = {width, rows, 1}, .dst_offset = 8, .dst_pitch = {width + 64}, .src_pitch = {width + 64}};
  OK(co_copy_strided(mem, mem, &region, stream));
}

CHILD(overlap_on_a_device_full_of_idle_memory) {
  fake_cuda_find()->set_memory_bytes(64 * MIB);
  target small = find_target(device);
  co_mem mem, idle;
  OK(co_alloc(small.backend, 20 * MIB, &mem));
  OK(co_sync_in(mem, 0, noise(20 * MIB, 1), 20 * MIB));
  OK(co_alloc(small.backend, 36 * MIB, &idle));
  OK(co_free(idle));
  shift_rows(mem, MIB, 19, CO_BLOCKING);
  CHECK_MEM(mem, 8, noise(20 * MIB, 1), MIB);

  OK(co_backend_trim(small.backend));
  OK(co_sync_in(mem, 0, noise(20 * MIB, 2), 20 * MIB));
  OK(co_alloc(small.backend, 36 * MIB, &idle));
  OK(co_copy(mem, 1, mem, 0, 20 * MIB - 1, CO_BLOCKING));
  CHECK_MEM(mem, 1, noise(20 * MIB, 2), 20 * MIB - 1);
  return 0;
}

TEST_ON(ON_CUDA, overlapping_copy_finds_scratch_on_a_full_device) {
  if (!fake_cuda_find()) SKIP("it needs the fake CUDA driver");
  child_result child = run_child("overlap_on_a_device_full_of_idle_memory", t, NULL);
  if (child.status != 0) FAIL("status %d: %s%s", child.status, child.out, child.err);
}

/* If it waited, a stream that in turn waits for this copy would never end. */
TEST_ON(ON_NATIVE, copy_never_waits_for_another_streams_scratch) {
  enum { ROWS = 260 };
  if (options.light) SKIP("light mode");
  co_mem large = new_mem_with(t->backend, ROWS * (MIB + 64), CO_MEM_UNINITIALIZED);
  co_mem small = new_mem_holding(t->backend, noise(MIB, 1), MIB);
  co_stream stream = new_stream(t->backend);
  stall *held = begin_stall(t, stream);
  shift_rows(large, MIB, ROWS, stream);
  shift_rows(small, KIB, 256, CO_BLOCKING);
  END_STALL(held);
  CHECK_MEM(small, 8, noise(MIB, 1), KIB);
}

TEST_ON(ON_NATIVE, memory_freed_faster_than_its_work_runs_stays_bounded) {
  co_stream stream = new_stream(t->backend);
  for (int round = 0; round < 100; round++) {
    if (round % 20 == 0) delay_stream(t, stream);
    co_mem mem = new_mem_with(t->backend, 32 * MIB, CO_MEM_UNINITIALIZED);
    OK(co_fill(mem, 0, 16, "f", 1, stream));
    OK(co_free(mem));
    CHECK_LE(stats_of(t->backend).reserved_bytes, 384 * MIB);
  }
}
