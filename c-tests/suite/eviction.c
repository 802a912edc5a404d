/* Working sets that outgrow a device. */
#include "dlpack_abi.h"
#include "suite.h"

/* A backend of four blocks. */
#define BLOCK (scaled(2 * MIB, 64 * KIB))
static const target *new_small(const target *t) { return limited(t, 4 * BLOCK); }

static void touch(co_tensor tensor, const target *t, co_access access) {
  OK(co_free(new_loan(tensor, t->backend, access)));
}

TEST_ON(ON_DRIVERS, evict_writes_back_dirty_bytes_and_drops_clean_ones) {
  const target *host = new_host();
  uint8_t *expected = new_copy(noise(BLOCK, 1), BLOCK);
  co_tensor tensor = new_tensor_holding(host->backend, expected, BLOCK);
  touch(tensor, t, CO_READ);
  OK(co_tensor_evict(tensor, t->backend));
  co_stats stats = settled_stats(t);
  CHECK(stats.live_bytes == 0 && stats.evicted_bytes == 0 && stats.bytes_out == 0);

  touch(tensor, t, CO_READ);
  co_mem loan = new_loan(new_slice(tensor, 100, 1100), t->backend, CO_READ_WRITE);
  OK(co_fill(loan, 0, 1000, "d", 1, new_delayed_stream(t)));
  memset(expected + 100, 'd', 1000);
  FAILS(CO_ERR_BUSY, co_tensor_evict(tensor, t->backend));
  OK(co_free(loan));
  OK(co_tensor_evict(tensor, t->backend));
  OK(co_tensor_evict(tensor, t->backend));
  CHECK_TENSOR(tensor, host->backend, expected);
  stats = settled_stats(t);
  CHECK(stats.live_bytes == 0 && stats.bytes_in == 2 * BLOCK);
  CHECK_EQ(stats.evicted_bytes, 1000);
  CHECK_EQ(stats.bytes_out, 1000);
}

TEST(evict_keeps_the_only_copy) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(BLOCK, 1), BLOCK);
  OK(co_tensor_evict(new_slice(tensor, 10, 5000), t->backend));
  CHECK_TENSOR(tensor, t->backend, noise(BLOCK, 1));
  OK(co_tensor_evict(tensor, t->backend));
  dirty_pool(t, BLOCK, 0);
  CHECK_TENSOR(tensor, t->backend, noise(BLOCK, 1));
  OK(co_tensor_evict(tensor, t->backend));
  OK(co_tensor_free(tensor));
}

TEST_ON(ON_DRIVERS, least_recently_used_copy_goes_first) {
  const target *small = new_small(t);
  co_tensor tensors[5];
  for (size_t i = 0; i < 4; i++) tensors[i] = new_tensor_holding(small->backend, noise(BLOCK, i), BLOCK);
  touch(tensors[0], small, CO_READ);
  tensors[4] = new_tensor_holding(small->backend, noise(BLOCK, 4), BLOCK);
  CHECK_EQ(settled_stats(small).evicted_bytes, BLOCK);
  foreach (size_t, resident, 0, 2, 3, 4)
    CHECK_TENSOR(tensors[resident], small->backend, noise(BLOCK, resident));
  CHECK_EQ(settled_stats(small).bytes_in, 5 * BLOCK);
  CHECK_TENSOR(tensors[1], small->backend, noise(BLOCK, 1));
  CHECK_EQ(settled_stats(small).bytes_in, 6 * BLOCK);
  CHECK_LE(settled_stats(small).reserved_bytes, 4 * BLOCK);
}

TEST_ON(ON_DRIVERS, allocation_evicts_tensors_but_not_loans) {
  const target *small = new_small(t);
  co_tensor tensors[4];
  for (size_t i = 0; i < 4; i++) tensors[i] = new_tensor_holding(small->backend, noise(BLOCK, i), BLOCK);
  co_mem loan = new_loan(tensors[0], small->backend, CO_READ), refused;
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(small->backend, 4 * BLOCK, &refused));
  for (size_t i = 0; i < 3; i++) OK(co_fill(new_mem(small->backend, BLOCK), 0, BLOCK, "m", 1, CO_BLOCKING));
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(tensors[1], small->backend, CO_READ_WRITE, &refused));
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(tensors[2], small->backend, CO_DISCARD, &refused));
  CHECK_MEM(loan, 0, noise(BLOCK, 0), BLOCK);
  for (size_t i = 0; i < 4; i++) CHECK_TENSOR(tensors[i], t->backend, noise(BLOCK, i));
}

TEST_ON(ON_DRIVERS, read_only_sweep_writes_nothing_back) {
  const target *small = new_small(t);
  co_tensor tensor = new_tensor_holding(new_host()->backend, noise(8 * BLOCK, 1), 8 * BLOCK);
  for (size_t i = 0; i < 8; i++) touch(new_slice(tensor, i * BLOCK, (i + 1) * BLOCK), small, CO_READ);
  co_stats stats = settled_stats(small);
  CHECK(stats.bytes_in == 8 * BLOCK && stats.bytes_out == 0 && stats.evicted_bytes == 0);
}

TEST(tensor_twice_the_limit_works_slice_by_slice) {
  const target *small = new_small(t), *host = new_host();
  size_t size = 8 * BLOCK, items = scaled(BLOCK, KIB);
  uint8_t *expected = new_copy(noise(size, 1), size);
  co_tensor tensor = new_tensor_holding(host->backend, expected, size), slices[8];
  co_mem refused;
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(tensor, small->backend, CO_READ, &refused));
  for (size_t i = 0; i < 8; i++) slices[i] = new_slice(tensor, i * BLOCK, (i + 1) * BLOCK);
  co_kernel axpy = new_kernels(small).axpy;
  co_stream stream = new_delayed_stream(small);
  for (size_t step = 0; step < 16; step++) {
    size_t i = step % 8;
    OK(LAUNCH(axpy, ITEMS(items), stream, TENSOR(slices[i], CO_READ_WRITE), TENSOR(slices[i], CO_READ),
              VALUE(uint32_t, 2)));
    if (step >= 8 && i < 7) OK(co_tensor_prefetch(slices[i + 1], small->backend));
    apply_axpy(expected + i * BLOCK, expected + i * BLOCK, 2, items);
    CHECK_LE(stats_of(small->backend).reserved_bytes, 4 * BLOCK);
  }
  CHECK_TENSOR(tensor, host->backend, expected);
  // The second round may find some slices still there.
  co_stats stats = settled_stats(small);
  CHECK_LE(2 * size - 4 * BLOCK, stats.bytes_in);
  CHECK_LE(stats.bytes_in, 2 * size);
  CHECK_EQ(stats.bytes_out, stats.bytes_in);
}

TEST_ON(ON_DRIVERS, launch_never_evicts_its_own_arguments) {
  const target *small = new_small(t), *host = new_host();
  co_kernel axpy = new_kernels(small).axpy;
  uint8_t *expected = new_copy(noise(2 * BLOCK, 1), 2 * BLOCK);
  co_tensor y = new_tensor_holding(small->backend, expected, 2 * BLOCK);
  co_tensor bystander = new_tensor_holding(small->backend, noise(2 * BLOCK, 2), 2 * BLOCK);
  co_tensor x = new_tensor_holding(host->backend, noise(2 * BLOCK, 3), 2 * BLOCK);
  OK(LAUNCH(axpy, ITEMS(KIB), CO_BLOCKING, TENSOR(y, CO_READ_WRITE), TENSOR(x, CO_READ), VALUE(uint32_t, 3)));
  apply_axpy(expected, noise(2 * BLOCK, 3), 3, KIB);
  FAILS(CO_ERR_OUT_OF_MEMORY, LAUNCH(axpy, ITEMS(KIB), CO_BLOCKING, TENSOR(bystander, CO_DISCARD),
                                     TENSOR(new_tensor(3 * BLOCK), CO_READ), VALUE(uint32_t, 3)));
  CHECK_TENSOR(y, host->backend, expected);
  CHECK_TENSOR(bystander, host->backend, noise(2 * BLOCK, 2));
}

TEST(launch_makes_room_from_other_tensors_than_its_arguments) {
  const target *small = new_small(t);
  co_tensor resident[4];
  for (size_t i = 0; i < 4; i++) resident[i] = new_tensor_holding(small->backend, noise(BLOCK, i), BLOCK);
  co_tensor absent = new_tensor_holding(new_host()->backend, noise(BLOCK, 4), BLOCK);
  OK(LAUNCH(new_kernels(small).axpy, ITEMS(KIB), CO_BLOCKING, TENSOR(absent, CO_READ_WRITE),
            TENSOR(resident[0], CO_READ), VALUE(uint32_t, 3)));
  CHECK_EQ(settled_stats(small).bytes_in, 5 * BLOCK);
  CHECK_EQ(settled_stats(small).evicted_bytes, BLOCK);
}

TEST(small_slice_of_a_resident_tensor_leaves_room_for_the_next_argument) {
  const target *small = new_small(t);
  uint8_t *expected = new_copy(noise(3 * BLOCK, 1), 3 * BLOCK);
  co_tensor resident = new_tensor_holding(small->backend, expected, 3 * BLOCK);
  co_tensor absent = new_tensor_holding(new_host()->backend, noise(2 * BLOCK, 2), 2 * BLOCK);
  OK(LAUNCH(new_kernels(small).axpy, ITEMS(KIB), CO_BLOCKING,
            TENSOR(new_slice(resident, 0, KIB), CO_READ_WRITE), TENSOR(absent, CO_READ), VALUE(uint32_t, 3)));
  apply_axpy(expected, noise(2 * BLOCK, 2), 3, KIB);
  CHECK_TENSOR(resident, t->backend, expected);
}

TEST(slice_and_its_whole_need_room_only_once) {
  const target *small = new_small(t);
  uint8_t *expected = new_copy(noise(3 * BLOCK, 1), 3 * BLOCK);
  co_tensor whole = new_tensor_holding(new_host()->backend, expected, 3 * BLOCK);
  OK(LAUNCH(new_kernels(small).axpy, ITEMS(KIB), CO_BLOCKING,
            TENSOR(new_slice(whole, BLOCK, 3 * BLOCK), CO_READ_WRITE), TENSOR(whole, CO_READ),
            VALUE(uint32_t, 3)));
  apply_axpy(expected + BLOCK, expected, 3, KIB);
  CHECK_TENSOR(whole, t->backend, expected);
}

TEST(end_of_a_loan_counts_as_a_use) {
  const target *small = new_small(t);
  co_tensor first = new_tensor_holding(small->backend, noise(BLOCK, 0), BLOCK);
  co_mem loan = new_loan(first, small->backend, CO_READ_WRITE);
  for (size_t i = 1; i < 4; i++) new_tensor_holding(small->backend, noise(BLOCK, i), BLOCK);
  OK(co_free(loan));
  new_tensor_holding(small->backend, noise(BLOCK, 4), BLOCK);
  CHECK_TENSOR(first, small->backend, noise(BLOCK, 0));
  CHECK_EQ(settled_stats(small).bytes_in, 5 * BLOCK);
}

TEST(copy_that_was_passed_over_is_evicted_after_its_loan) {
  const target *small = new_small(t);
  co_tensor lent = new_tensor_holding(small->backend, noise(BLOCK, 0), BLOCK);
  co_mem loan = new_loan(lent, small->backend, CO_READ);
  for (size_t i = 1; i < 6; i++) new_tensor_holding(small->backend, noise(BLOCK, i), BLOCK);
  OK(co_free(loan));
  new_mem(small->backend, 4 * BLOCK);
  CHECK_TENSOR(lent, t->backend, noise(BLOCK, 0));
}

TEST(copy_that_was_passed_over_is_evicted_after_its_loan_has_moved) {
  const target *tight = limited(t, 16 * BLOCK);
  co_tensor tensor = new_tensor(11 * BLOCK), head = new_slice(tensor, 0, 10 * BLOCK);
  write_tensor(head, tight->backend, noise(10 * BLOCK, 1));
  co_mem loan = new_loan(new_slice(tensor, 9 * BLOCK, 10 * BLOCK), tight->backend, CO_READ_WRITE);
  /* Making room for the second of these passes over the copy that is on loan. */
  for (int i = 0; i < 2; i++) touch(new_tensor(4 * BLOCK), tight, CO_READ_WRITE);
  /* This reaches past the first copy, so the open loan joins it in a new one. */
  touch(new_slice(tensor, 9 * BLOCK, 11 * BLOCK), tight, CO_READ_WRITE);
  OK(co_free(loan));
  new_mem(tight->backend, 16 * BLOCK);
  CHECK_TENSOR(head, t->backend, noise(10 * BLOCK, 1));
}

TEST(outdated_copy_goes_before_an_older_one) {
  const target *small = new_small(t);
  co_tensor newest;
  for (size_t i = 0; i < 4; i++) newest = new_tensor_holding(small->backend, noise(BLOCK, i), BLOCK);
  write_tensor(newest, new_host()->backend, noise(BLOCK, 4));
  new_tensor_holding(small->backend, noise(BLOCK, 5), BLOCK);
  CHECK_EQ(settled_stats(small).evicted_bytes, 0);
}

/* A tensor that is dirty on the target. Its home is imported host memory, so evictions run on a thread. */
static co_tensor new_slow_to_evict(const target *t) {
  DLTensor bytes = {.data = new_bytes(8 * KIB, 0),
                    .device = {kDLCPU, 0},
                    .ndim = 1,
                    .dtype = {kDLUInt, 8, 1},
                    .shape = &(int64_t){8 * KIB}};
  DLManagedTensorVersioned *managed =
      new_copy(&(DLManagedTensorVersioned){.version = {1, 0}, .dl_tensor = bytes}, sizeof *managed);
  co_tensor tensor;
  OK(co_tensor_from_dlpack(managed, new_host()->backend, CO_BLOCKING, &tensor));
  OK(co_tensor_advise(tensor, CO_ADVICE_EXCLUSIVE));
  OK(co_tensor_advise(tensor, CO_ADVICE_EXCLUSIVE));
  write_tensor(own_tensor(tensor), t->backend, noise(8 * KIB, 1));
  return tensor;
}

TEST_ON(ON_DRIVERS, loan_calls_off_an_eviction_for_good) {
  co_tensor tensor = new_slow_to_evict(t), left = new_slice(tensor, 0, 4 * KIB);
  OK(co_tensor_evict(left, t->backend));
  touch(left, t, CO_READ);
  OK(co_tensor_evict(new_slice(tensor, 4 * KIB, 8 * KIB), t->backend));
  uint64_t before = settled_stats(t).bytes_in;
  CHECK_TENSOR(left, t->backend, noise(8 * KIB, 1));
  CHECK_EQ(settled_stats(t).bytes_in, before);
}

TEST_ON(ON_DRIVERS, later_evictions_complete_earlier_ones_without_a_synchronize) {
  co_tensor tensor = new_slow_to_evict(t), other = new_tensor(1);
  OK(co_tensor_evict(tensor, t->backend));
  for (; stats_of(t->backend).live_bytes > 0; pause_for(0.001)) OK(co_tensor_evict(other, t->backend));
  CHECK_TENSOR(tensor, t->backend, noise(8 * KIB, 1));
}
