/* Loading the library's copy kernels waits for the whole device, and the driver may refuse them. */
#include "children.h"
#include "stall.h"

#include <fake_cuda.h>

enum { ROW = 24, ROWS = 512, SIZE = ROW * ROWS };
static const co_region GATHER = {.extent = {ROW, ROWS, 1}, .src_pitch = {2 * ROW}};

static const uint8_t *spread_bytes(void) { return noise(2 * SIZE, 1); }

static void check_gathered(co_mem dense) {
  for (size_t row = 0; row < ROWS; row++) CHECK_MEM(dense, row * ROW, spread_bytes() + 2 * row * ROW, ROW);
}

static void gather_as_a_batch(co_mem dense) {
  co_segment rows[ROWS];
  for (size_t row = 0; row < ROWS; row++)
    rows[row] = (co_segment){dense, row * ROW, (void *)(spread_bytes() + 2 * row * ROW), ROW};
  OK(co_sync_in_batch(rows, ROWS));
}

static uint64_t device_waits(void) { return fake_cuda_find() ? fake_cuda_find()->counts().device_waits : 0; }

SCOPED_CHILD(copy_pieces_beside_a_stall) {
  const target *t = own_target(device);
  co_mem spread = new_mem_holding(t->backend, spread_bytes(), 2 * SIZE);
  co_mem strided = new_mem(t->backend, SIZE), batched = new_mem(t->backend, SIZE);
  co_stream stream = new_stream(t->backend);
  stall *unrelated = begin_stall(t, new_stream(t->backend));
  uint64_t waits = device_waits();
  OK(co_copy_strided(strided, spread, &GATHER, stream));
  gather_as_a_batch(batched);
  CHECK_EQ(device_waits(), waits);
  END_STALL(unrelated);
  check_gathered(strided);
  check_gathered(batched);
}

TEST_ON(ON_CUDA, first_strided_copy_and_batch_wait_for_no_unrelated_work) {
  run_silent_child("copy_pieces_beside_a_stall", t, NULL);
}

static const char *const NO_JIT[] = {"CUDA_DISABLE_PTX_JIT=1", "CUDA_CACHE_DISABLE=1", NULL};

SCOPED_CHILD(copy_rows_without_kernels) {
  const target *t = own_target(device);
  co_mem spread = new_mem_holding(t->backend, spread_bytes(), 2 * SIZE);
  foreach (uint32_t, flags, 0, CO_MEM_PINNED) {
    co_mem dense = new_mem_with(t->backend, SIZE, flags);
    OK(co_copy_strided(dense, spread, &GATHER, CO_BLOCKING));
    check_gathered(dense);
  }
  if (fake_cuda_find()) CHECK_EQ(fake_cuda_find()->counts().launches, 0);
}

TEST_ON(ON_CUDA, strided_copies_need_no_ptx_compiler) {
  run_silent_child("copy_rows_without_kernels", t, NO_JIT);
}

SCOPED_CHILD(copy_a_batch_without_kernels) {
  co_mem dense = new_mem(own_target(device)->backend, SIZE);
  gather_as_a_batch(dense);
  check_gathered(dense);
}

TEST_ON(ON_CUDA, batches_need_no_ptx_compiler) {
  run_silent_child("copy_a_batch_without_kernels", t, NO_JIT);
}
