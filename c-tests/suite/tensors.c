/* Shapes, slices, loans, and the bytes that they move. */
#include "suite.h"

enum { SIZE = 64 * 1024 };

static co_tensor_info tensor_info(co_tensor tensor) {
  co_tensor_info info;
  OK(co_tensor_get_info(tensor, &info));
  return info;
}

static co_tensor new_shaped(co_dtype dtype, const size_t *shape, size_t rank) {
  co_tensor tensor;
  OK(co_tensor_new(dtype, shape, rank, &tensor));
  return own_tensor(tensor);
}

TEST_ONCE(tensor_size_follows_type_and_shape) {
  const size_t item_sizes[] = {1, 2, 4, 8, 1, 2, 4, 8, 2, 2, 4, 8, 8, 16, 1, 1, 1};
  for (co_dtype dtype = CO_U8; dtype <= CO_F8_E5M2; dtype++) {
    co_tensor_info info = tensor_info(new_shaped(dtype, (size_t[]){3, 5}, 2));
    CHECK(info.dtype == dtype && info.rank == 2 && info.shape[0] == 3 && info.shape[1] == 5);
    CHECK_EQ(info.size, 15 * item_sizes[dtype - CO_U8]);
    CHECK_FILLED(info.reserved, 0, sizeof info.reserved);
  }
  CHECK_EQ(tensor_info(new_shaped(CO_F64, NULL, 0)).size, 8);
  CHECK_EQ(tensor_info(new_shaped(CO_F64, (size_t[]){4, 0, 4}, 3)).size, 0);
}

TEST_ONCE(bad_shapes_and_slices_are_refused) {
  size_t twos[CO_MAX_RANK + 1];
  for (size_t i = 0; i < COUNT(twos); i++) twos[i] = 2;
  co_tensor deepest = new_shaped(CO_U8, twos, CO_MAX_RANK), refused = {7};
  CHECK_EQ(tensor_info(deepest).size, 1 << CO_MAX_RANK);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_tensor_new(CO_U8, twos, CO_MAX_RANK + 1, &refused));
  SAYS_NUMBER(CO_MAX_RANK + 1);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_tensor_new(CO_F8_E5M2 + 1, twos, 1, &refused));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_tensor_new(CO_U8, (size_t[]){4 * GIB, 4 * GIB}, 2, &refused));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_tensor_new(CO_F64, (size_t[]){SIZE_MAX / 8 + 2}, 1, &refused));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_tensor_reshape(deepest, twos, CO_MAX_RANK - 1, &refused));
  FAILS(CO_ERR_INVALID_ARGUMENT,
        co_tensor_reshape(deepest, (size_t[]){SIZE_MAX / 2 + 2, 1 << CO_MAX_RANK}, 2, &refused));
  FAILS(CO_ERR_OUT_OF_RANGE, co_tensor_slice(deepest, 0, 3, &refused));
  FAILS(CO_ERR_OUT_OF_RANGE, co_tensor_slice(deepest, 2, 1, &refused));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_tensor_slice(new_shaped(CO_U8, NULL, 0), 0, 1, &refused));
  CHECK_EQ(refused.id, 7);
}

TEST(new_tensor_reads_as_zeros_and_moves_nothing) {
  dirty_pool(t, SIZE, 0);
  co_tensor tensor = new_tensor(SIZE);
  CHECK_EQ(stats_of(t->backend).live_count, 0);
  const target *host = new_host();
  const uint8_t *zeros = new_bytes(SIZE, 0);
  CHECK_TENSOR(tensor, t->backend, zeros);
  CHECK_TENSOR(tensor, host->backend, zeros);
  CHECK_EQ(settled_stats(t).bytes_in + settled_stats(host).bytes_in, 0);
  CHECK_EQ(stats_of(t->backend).live_bytes, SIZE);
  OK(co_tensor_free(tensor));
  CHECK_EQ(settled_stats(t).live_bytes, 0);
}

TEST(slices_and_reshapes_share_their_parents_bytes) {
  co_tensor parent = new_shaped(CO_U16, (size_t[]){10, 6}, 2), flat;
  uint8_t *expected = new_copy(noise(120, 1), 120);
  write_tensor(parent, t->backend, expected);
  co_tensor rows = new_slice(parent, 2, 7);
  co_tensor_info info = tensor_info(rows);
  CHECK(info.rank == 2 && info.shape[0] == 5 && info.shape[1] == 6 && info.size == 60);
  OK(co_tensor_reshape(rows, (size_t[]){30}, 1, &flat));
  co_tensor items = new_slice(own_tensor(flat), 1, 3);
  write_tensor(items, t->backend, "abcd");
  memcpy(expected + 26, "abcd", 4);
  CHECK_TENSOR(parent, t->backend, expected);
  OK(co_tensor_free(parent));
  OK(co_tensor_free(rows));
  CHECK_TENSOR(flat, new_host()->backend, expected + 24);
}

TEST_PAIR(loans_move_only_what_is_missing) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  for (int round = 0; round < 3; round++) {
    CHECK_TENSOR(tensor, u->backend, noise(SIZE, 1));
    CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
  }
  CHECK_EQ(settled_stats(u).bytes_in, SIZE);
  CHECK_EQ(settled_stats(t).bytes_in, SIZE);

  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  co_mem loan = new_loan(new_slice(tensor, 1001, 1101), u->backend, CO_READ_WRITE);
  OK(co_fill(loan, 0, 10, "w", 1, new_delayed_stream(u)));
  OK(co_free(loan));
  memset(expected + 1001, 'w', 10);
  CHECK_TENSOR(tensor, t->backend, expected);
  CHECK_EQ(settled_stats(u).bytes_in, SIZE);
  CHECK_EQ(settled_stats(t).bytes_in, SIZE + 100);
}

TEST_PAIR(discarding_loan_moves_nothing) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  co_mem loan = new_loan(tensor, u->backend, CO_DISCARD);
  OK(co_fill(loan, 0, SIZE, "d", 1, new_stream(u->backend)));
  OK(co_free(loan));
  CHECK_EQ(settled_stats(u).bytes_in, 0);
  CHECK_TENSOR(tensor, t->backend, new_bytes(SIZE, 'd'));
}

TEST_PAIR(slice_takes_room_and_moves_bytes_for_itself_alone) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  CHECK_TENSOR(new_slice(tensor, 1000, 3000), u->backend, noise(SIZE, 1) + 1000);
  co_stats stats = settled_stats(u);
  CHECK(stats.bytes_in == 2000 && stats.live_bytes == 2000);
  CHECK_TENSOR(new_slice(tensor, 2000, 5000), u->backend, noise(SIZE, 1) + 2000);
  CHECK_EQ(settled_stats(u).bytes_in, 4000);
  CHECK_TENSOR(tensor, u->backend, noise(SIZE, 1));
  stats = settled_stats(u);
  CHECK(stats.bytes_in == SIZE && stats.live_bytes == SIZE);
}

TEST(half_written_on_a_device_reaches_the_host) {
  const target *host = new_host();
  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  co_tensor tensor = new_tensor_holding(host->backend, expected, SIZE);
  OK(LAUNCH(new_kernels(t).ramp, ITEMS(SIZE / 2), new_delayed_stream(t),
            TENSOR(new_slice(tensor, SIZE / 2, SIZE), CO_DISCARD), VALUE(uint32_t, 1)));
  apply_ramp(expected + SIZE / 2, 1, SIZE / 2);
  CHECK_BYTES(raw_memory(host, new_loan(tensor, host->backend, CO_READ), CO_READ, CO_BLOCKING), expected,
              SIZE);
  CHECK_EQ(settled_stats(t).bytes_in, 0);
  CHECK_EQ(settled_stats(t).bytes_out, SIZE / 2);
}

TEST_PAIR(loans_on_two_backends_overlap_only_if_both_read) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  co_tensor left = new_slice(tensor, 0, 1001), touching = new_slice(tensor, 1000, 2000),
            right = new_slice(tensor, 1001, 2000);
  foreach (co_access, first, CO_READ, CO_READ_WRITE)
    foreach (co_access, second, CO_READ, CO_READ_WRITE, CO_DISCARD) {
      note("access 0x%x, then 0x%x", first, second);
      co_mem held = new_loan(left, t->backend, first), other = {0};
      FAILS(first == CO_READ && second == CO_READ ? CO_OK : CO_ERR_BUSY,
            co_tensor_acquire(touching, u->backend, second, &other));
      OK(co_free(other));
      OK(co_free(new_loan(right, u->backend, CO_READ_WRITE)));
      OK(co_free(held));
    }
  CHECK_TENSOR(tensor, u->backend, noise(SIZE, 1));
}

TEST(view_of_a_loan_keeps_it_open) {
  const target *host = new_host();
  co_tensor tensor = new_tensor(SIZE);
  co_mem loan = new_loan(tensor, t->backend, CO_READ_WRITE), view = new_view(loan, 10, 4), refused;
  OK(co_free(loan));
  FAILS(CO_ERR_BUSY, co_tensor_acquire(tensor, host->backend, CO_READ, &refused));
  OK(co_sync_in(view, 0, "late", 4));
  OK(co_free(view));
  CHECK_TENSOR(new_slice(tensor, 10, 14), host->backend, "late");
}

TEST(overlapping_loans_on_one_backend_alias) {
  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  const target *host = new_host();
  co_tensor tensor = new_tensor_holding(host->backend, expected, SIZE);
  co_mem left = new_loan(new_slice(tensor, 0, 3000), t->backend, CO_READ_WRITE);
  OK(co_fill(left, 2000, 500, "l", 1, new_delayed_stream(t)));
  co_mem right = new_loan(new_slice(tensor, 2000, 5000), t->backend, CO_READ_WRITE);
  co_mem whole = new_loan(tensor, t->backend, CO_READ);
  CHECK_MEM_FILLED(right, 0, 'l', 500);
  OK(co_fill(right, 250, 500, "r", 1, CO_BLOCKING));
  memset(expected + 2000, 'l', 250);
  memset(expected + 2250, 'r', 500);
  CHECK_MEM(left, 0, expected, 3000);
  CHECK_MEM(whole, 0, expected, SIZE);
  foreach (co_mem, loan, left, right, whole) OK(co_free(loan));
  CHECK_TENSOR(tensor, host->backend, expected);
}

TEST(loan_with_a_raw_pointer_never_moves) {
  co_tensor tensor = new_tensor(SIZE), right = new_slice(tensor, 2000, 5000);
  co_mem left = new_loan(new_slice(tensor, 0, 3000), t->backend, CO_READ_WRITE), refused;
  void *address = raw_memory(t, left, CO_READ_WRITE, CO_BLOCKING);
  FAILS(CO_ERR_BUSY, co_tensor_acquire(right, t->backend, CO_READ, &refused));
  CHECK(raw_memory(t, left, CO_READ_WRITE, CO_BLOCKING) == address);
  OK(co_free(left));
  CHECK_MEM_FILLED(new_loan(right, t->backend, CO_READ), 0, 0, 3000);
}

TEST(only_copy_outlives_its_backends_handle) {
  const target *passing = limited(t, 0);
  co_tensor tensor = new_tensor_holding(passing->backend, noise(SIZE, 1), SIZE);
  OK(co_backend_free(passing->backend));
  CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
}

TEST(loan_outlives_its_tensor) {
  co_tensor tensor = new_tensor_holding(new_host()->backend, noise(SIZE, 1), SIZE);
  co_mem loan = new_loan(tensor, t->backend, CO_READ);
  OK(co_tensor_free(tensor));
  dirty_pool(t, SIZE, 0);
  CHECK_MEM(loan, 0, noise(SIZE, 1), SIZE);
}

TEST(tensor_of_many_chunks_goes_there_and_back) {
  size_t size = scaled(70 * MIB, MIB) + 3;
  const target *host = new_host();
  co_tensor tensor = new_tensor_holding(host->backend, noise(size, 1), size);
  co_mem loan = new_loan(tensor, t->backend, CO_READ_WRITE);
  OK(co_copy(loan, 0, loan, 1, size - 1, CO_BLOCKING));
  OK(co_free(loan));
  CHECK_BYTES(raw_memory(host, new_loan(tensor, host->backend, CO_READ), CO_READ, CO_BLOCKING),
              noise(size, 1) + 1, size - 1);
}
