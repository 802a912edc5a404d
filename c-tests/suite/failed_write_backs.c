/* A write-back to an import that fails is given up if the caller hears of it, and else tried again. */
#include "faults.h"
#include "partner.h"

enum { SIZE = 16 * 1024 };

static partner *new_host_producer(const target *t) {
  return new_partner((sharing){t, IMPORTED_HOST, NO_STREAM}, noise(SIZE, 1), SIZE);
}

static void fail_in_free(const target *t, co_tensor tensor) {
  const fake_faults *faults = new_faults(t);
  co_mem loan = new_loan(tensor, t->backend, CO_READ_WRITE);
  OK(co_fill(loan, 0, SIZE, "l", 1, CO_BLOCKING));
  faults->fail(copy_call(t, false), 1, true);
  FAILS(CO_ERR_DEVICE, co_free(loan));
  faults->clear();
  FAILS(CO_ERR_STALE_HANDLE, co_free(loan));
}

static void fail_in_launch(const target *t, co_tensor tensor) {
  const fake_faults *faults = new_faults(t);
  co_kernel ramp = new_kernels(t).ramp;
  faults->fail(copy_call(t, false), 1, true);
  FAILS(CO_ERR_DEVICE,
        LAUNCH(ramp, ITEMS(SIZE), CO_BLOCKING, TENSOR(tensor, CO_READ_WRITE), VALUE(uint32_t, 1)));
  faults->clear();
}

static void check_producer_takes_over(const target *t, void (*fail)(const target *, co_tensor)) {
  foreach (bool, is_read_again, true, false) {
    note("read again: %d", is_read_again);
    partner *other = new_host_producer(t);
    fail(t, other->tensor);
    partner_fill(other, 0, 'p', SIZE);
    if (is_read_again) CHECK_TENSOR(other->tensor, t->backend, new_bytes(SIZE, 'p'));
    end_sharing(other);
    CHECK_EQ(other->source->deletions, 1);
    CHECK_FILLED(seen_by(other), 'p', SIZE);
  }
}

TEST_ON(ON_DRIVERS, failed_write_back_of_a_loan_leaves_the_bytes_to_the_producer) {
  check_producer_takes_over(t, fail_in_free);
}

TEST_ON(ON_DRIVERS, failed_write_back_of_a_launch_leaves_the_bytes_to_the_producer) {
  check_producer_takes_over(t, fail_in_launch);
}

TEST_ON(ON_DRIVERS, failed_write_back_of_an_export_is_made_up_by_the_last_free) {
  const fake_faults *faults = new_faults(t);
  partner *other = new_host_producer(t);
  partner *consumer = new_consumer((sharing){t, EXPORTED, OWN_STREAM}, other->tensor, CO_READ_WRITE);
  partner_fill(consumer, 0, 'c', SIZE);
  faults->fail(copy_call(t, false), 1, true);
  end_sharing(consumer);
  CHECK(faults->failed_call());
  faults->clear();
  CHECK_BYTES(seen_by(other), noise(SIZE, 1), SIZE);
  end_sharing(other);
  CHECK_EQ(other->source->deletions, 1);
  CHECK_FILLED(seen_by(other), 'c', SIZE);
}
