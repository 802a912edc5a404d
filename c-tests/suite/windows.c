/* Slices that overlap without nesting, as in stencils and sliding windows. */
#include "dlpack_abi.h"
#include "suite.h"

#define BLOCK (scaled(64 * KIB, 4 * KIB))
enum { BLOCKS = 40 };

TEST(stencil_sweep_needs_room_for_one_step) {
  const target *small = limited(t, 16 * BLOCK);
  co_kernel axpy = new_kernels(small).axpy;
  uint8_t *expected = new_copy(noise(BLOCKS * BLOCK, 1), BLOCKS * BLOCK);
  co_tensor tensor = new_tensor_holding(new_host()->backend, expected, BLOCKS * BLOCK);
  for (size_t at = BLOCK; at + 2 * BLOCK <= BLOCKS * BLOCK; at += BLOCK) {
    note("offset %zu", at);
    OK(LAUNCH(axpy, ITEMS(256), CO_BLOCKING, TENSOR(new_slice(tensor, at, at + BLOCK), CO_READ_WRITE),
              TENSOR(new_slice(tensor, at - BLOCK, at + 2 * BLOCK), CO_READ), VALUE(uint32_t, 3)));
    apply_axpy(expected + at, expected + at - BLOCK, 3, 256);
  }
  CHECK_TENSOR(tensor, t->backend, expected);
}

TEST(overlapping_arguments_need_room_for_their_union_alone) {
  const target *small = limited(t, 16 * BLOCK);
  uint8_t *expected = new_copy(noise(12 * BLOCK, 1), 12 * BLOCK);
  co_tensor tensor = new_tensor_holding(new_host()->backend, expected, 12 * BLOCK);
  OK(LAUNCH(new_kernels(small).axpy, ITEMS(256), CO_BLOCKING,
            TENSOR(new_slice(tensor, 0, 6 * BLOCK), CO_READ_WRITE),
            TENSOR(new_slice(tensor, 5 * BLOCK, 11 * BLOCK), CO_READ), VALUE(uint32_t, 3)));
  apply_axpy(expected, expected + 5 * BLOCK, 3, 256);
  CHECK_TENSOR(tensor, t->backend, expected);
}

TEST(next_window_may_be_acquired_before_the_last_is_freed) {
  const target *small = limited(t, 16 * BLOCK);
  size_t window = BLOCK + 64, size = BLOCKS * BLOCK + 64;
  uint8_t *expected = new_bytes(size, 0);
  co_tensor tensor = new_tensor(size);
  co_mem last = {0};
  for (uint8_t i = 0; i < BLOCKS; i++) {
    note("window %d", i);
    co_mem next = new_loan(new_slice(tensor, i * BLOCK, i * BLOCK + window), small->backend, CO_READ_WRITE);
    OK(co_fill(next, 0, window, &i, 1, CO_BLOCKING));
    memset(expected + i * BLOCK, i, window);
    if (last.id) CHECK_MEM(last, 0, expected + (i - 1) * BLOCK, window);
    OK(co_free(last));
    last = next;
  }
  OK(co_free(last));
  CHECK_TENSOR(tensor, t->backend, expected);
}

TEST(fixed_loan_does_not_hold_back_its_neighbours) {
  foreach (bool, is_exported, false, true) {
    note("fixed by an export: %d", is_exported);
    co_tensor tensor = new_tensor(200), head = new_slice(tensor, 0, 10);
    write_tensor(new_slice(tensor, 0, 100), t->backend, noise(100, 1));
    DLManagedTensorVersioned *exported = NULL;
    if (is_exported)
      OK(co_tensor_to_dlpack(head, t->backend, CO_READ, CO_BLOCKING, &exported));
    else
      raw_memory(t, new_loan(head, t->backend, CO_READ), CO_READ, CO_BLOCKING);
    co_mem tail = new_loan(new_slice(tensor, 90, 100), t->backend, CO_READ);
    co_mem beyond = new_loan(new_slice(tensor, 95, 110), t->backend, CO_READ_WRITE);
    if (exported) exported->deleter(exported);
    OK(co_fill(beyond, 0, 15, "b", 1, CO_BLOCKING));
    CHECK_MEM(tail, 0, noise(100, 1) + 90, 5);
    CHECK_MEM_FILLED(tail, 5, 'b', 5);
  }
}

/* Writes the start of each window, or checks it. The windows are 64 steps long. */
static void slide(co_tensor tensor, const target *t, co_access access, uint8_t *expected, size_t size,
                  size_t step) {
  for (size_t at = 0; at + 64 * step <= size; at += step) {
    co_tensor window = new_slice(tensor, at, at + 64 * step);
    co_mem loan = new_loan(window, t->backend, access);
    if (access == CO_READ)
      CHECK_MEM(loan, 0, expected + at, 16);
    else
      OK(co_sync_in(loan, 0, memcpy(expected + at, noise(16, at), 16), 16));
    OK(co_free(loan));
    OK(co_tensor_free(window));
  }
}

TEST(sliding_window_holds_about_the_tensors_size) {
  enum { STEP = 256, SIZE = 256 * STEP };
  foreach (co_access, access, CO_READ, CO_READ_WRITE) {
    note("access 0x%x", access);
    const target *own = limited(t, 0), *host = new_host();
    uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
    co_tensor tensor = new_tensor_holding(host->backend, expected, SIZE);
    slide(tensor, own, access, expected, SIZE, STEP);
    co_stats stats = settled_stats(own);
    CHECK_LE(stats.peak_live_bytes, 3 * SIZE);
    CHECK_LE(stats.bytes_in, SIZE + SIZE / STEP * 16);
    CHECK_TENSOR(tensor, host->backend, expected);
  }
}

TEST(evicted_windows_take_about_the_tensors_size_on_the_host) {
  enum { STEP = 8 * 1024, SIZE = 320 * STEP };
  if (options.light) SKIP("sanitizers hold on to freed memory");
  const target *small = limited(t, 64 * STEP);
  uint8_t *expected = new_bytes(SIZE, 0);
  slide(new_tensor(SIZE), small, CO_READ_WRITE, expected, 72 * STEP, STEP);
  size_t before = resident_bytes();
  co_tensor tensor = new_tensor(SIZE);
  slide(tensor, small, CO_READ_WRITE, expected, SIZE, STEP);
  OK(co_backend_trim(small->backend));
  /* A copy of each window would be 128 MiB. */
  CHECK_LE(resident_bytes(), before + 48 * MIB);
  CHECK_TENSOR(tensor, t->backend, expected);
}
