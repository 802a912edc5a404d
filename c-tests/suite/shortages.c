/* Work that fails in the background, and memory that runs short behind queued work. */
#include "suite.h"

#include <fake_cuda.h>

static const fake_cuda *require_fake_cuda(void) {
  const fake_cuda *fake = fake_cuda_find();
  if (!fake) SKIP("it needs the fake CUDA driver");
  return fake;
}

TEST_ON(ON_CUDA, failed_stream_is_forgotten_once_freed_and_reported) {
  const fake_cuda *fake = require_fake_cuda();
  const target *host = new_host();
  co_mem source = new_mem_holding(t->backend, noise(MIB, 1), MIB), copy = new_mem(host->backend, MIB);
  co_stream stream = new_stream(t->backend);
  fake->faults.fail("cuMemcpyDtoH", 1, false);
  OK(co_copy(copy, 0, source, 0, MIB, stream));
  FAILS(CO_ERR_DEVICE, co_stream_synchronize(stream));
  fake->faults.clear();
  FAILS(CO_ERR_DEVICE, co_stream_synchronize(stream));
  OK(co_stream_free(stream));
  FAILS(CO_ERR_DEVICE, co_backend_synchronize(t->backend));
  OK(co_backend_synchronize(t->backend));
  OK(co_fill(source, 0, 1, "s", 1, CO_BLOCKING));
  OK(co_copy(copy, 0, source, 0, MIB, new_stream(t->backend)));
  CHECK_MEM(copy, 0, "s", 1);
  CHECK_MEM(copy, 1, noise(MIB, 1) + 1, MIB - 1);
}

TEST_ON(ON_CUDA, failed_background_copy_shows_no_earlier_owners_bytes) {
  const fake_cuda *fake = require_fake_cuda();
  const target *host = new_host();
  OK(co_free(new_mem_holding(host->backend, noise(MIB, 1), MIB)));
  co_mem source = new_mem_holding(t->backend, noise(MIB, 2), MIB), copy = new_mem(host->backend, MIB);
  co_stream stream = new_stream(t->backend);
  fake->faults.fail("cuMemcpyDtoH", 1, true);
  OK(co_copy(copy, 0, source, 0, MIB, stream));
  FAILS(CO_ERR_DEVICE, co_stream_synchronize(stream));
  fake->faults.clear();
  OK(co_stream_free(stream));
  FAILS(CO_ERR_DEVICE, co_backend_synchronize(t->backend));
  CHECK_MEM_FILLED(copy, 0, 0, MIB);
}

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
  require_fake_cuda();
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
