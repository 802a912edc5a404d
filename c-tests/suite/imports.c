/* Imports are live: between loans the producer's memory is the truth, unless the import is exclusive. */
#include "partner.h"
#include "suite.h"

enum { SIZE = 16 * 1024, ROUNDS = 3 };

/* The producer's memory is on `how.t`, and the library works `elsewhere`. */
typedef struct trial {
  sharing how;
  const target *elsewhere;
  kernels k;
  void (*body)(const struct trial *, partner *);
} trial;

static void run_trial(void *argument) {
  trial *self = argument;
  note("%s, used on %s", sharing_name(self->how), self->elsewhere->name);
  self->body(self, new_partner(self->how, noise(SIZE, 1), SIZE));
}

static void try_imports_of(const target *home, trial each) {
  foreach (origin, from, ANY_IMPORT)
    foreach (handover, by, OWN_STREAM, NO_STREAM, FREED_STREAM) {
      each.how = (sharing){home, from, by};
      if (is_possible(each.how)) run_scoped(run_trial, &each);
    }
}

/* Covers the host's backend at either end too, since a run may have no native device to make pairs with. */
static void try_every_import(const target *t, const target *u, void (*body)(const trial *, partner *)) {
  trial on_second = {.elsewhere = u, .k = new_kernels(u), .body = body};
  try_imports_of(t, on_second);
  if (t->device.id != u->device.id || t->info.framework == CO_NATIVE) return;
  const target *host = new_host();
  try_imports_of(host, on_second);
  try_imports_of(t, (trial){.elsewhere = host, .k = new_kernels(host), .body = body});
}

#define TEST_IMPORTS(name)                                                                                   \
  static void try_##name(const trial *self, partner *other);                                                 \
  TEST_PAIR(name) { try_every_import(t, u, try_##name); }                                                    \
  static void try_##name(const trial *self, partner *other)

static void refill(const partner *other, uint8_t byte) {
  delay_partner(other);
  partner_fill(other, 0, byte, other->size);
}

TEST_IMPORTS(each_loan_of_an_import_fetches_the_producers_bytes) {
  co_backend backend = self->elsewhere->backend;
  uint64_t before = settled_stats(self->elsewhere).bytes_in;
  for (uint8_t round = 1; round <= ROUNDS; round++) {
    refill(other, round);
    CHECK_TENSOR(other->tensor, backend, new_bytes(SIZE, round));
  }
  refill(other, 's');
  CHECK_TENSOR(new_slice(other->tensor, 3, 103), backend, new_bytes(100, 's'));
  CHECK_LE(settled_stats(self->elsewhere).bytes_in - before, ROUNDS * SIZE + 100);
}

TEST_IMPORTS(each_launch_on_an_import_reads_the_producers_bytes) {
  co_backend backend = self->elsewhere->backend;
  co_mem total = new_mem(backend, SIZE);
  uint8_t expected = 0;
  foreach (co_stream, stream, CO_BLOCKING, new_stream(backend), new_delayed_stream(self->elsewhere)) {
    refill(other, expected + 1);
    expected += expected + 1;
    OK(LAUNCH(self->k.axpy, ITEMS(SIZE), stream, MEM(total, CO_READ_WRITE), TENSOR(other->tensor, CO_READ),
              VALUE(uint32_t, 1)));
  }
  partner_fill(other, 0, 'x', SIZE);
  CHECK_FILLED(seen_by(other), 'x', SIZE);
  CHECK_MEM_FILLED(total, 0, expected, SIZE);
}

TEST_IMPORTS(writes_to_an_import_are_home_when_the_loan_ends) {
  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  foreach (co_access, access, CO_READ_WRITE, CO_DISCARD) {
    co_mem loan = new_loan(new_slice(other->tensor, 7, 1007), self->elsewhere->backend, access);
    /* The producer still owns the bytes that are not on loan. */
    partner_fill(other, 1007, access + 1, 50);
    memset(expected + 1007, access + 1, 50);
    OK(co_fill(loan, 0, 1000, memset(expected + 7, access + 2, 1000), 1,
               new_delayed_stream(self->elsewhere)));
    OK(co_free(loan));
    CHECK_BYTES(seen_by(other), expected, SIZE);
  }
}

TEST_IMPORTS(writes_to_an_import_are_home_when_the_launch_returns) {
  uint8_t *expected = new_bytes(SIZE, 0);
  foreach (co_stream, stream, CO_BLOCKING, new_delayed_stream(self->elsewhere)) {
    uint32_t first = stream.id ? 5 : 6;
    OK(LAUNCH(self->k.ramp, ITEMS(SIZE), stream, TENSOR(other->tensor, CO_DISCARD), VALUE(uint32_t, first)));
    apply_ramp(expected, first, SIZE);
    CHECK_BYTES(seen_by(other), expected, SIZE);
  }
  partner_fill(other, 0, 'p', SIZE);
  end_sharing(other);
  CHECK_EQ(other->source->deletions, 1);
  CHECK_FILLED(seen_by(other), 'p', SIZE);
}

TEST_IMPORTS(overlapping_loans_of_an_import_keep_each_others_writes) {
  co_backend backend = self->elsewhere->backend;
  co_mem whole = new_loan(other->tensor, backend, CO_READ_WRITE);
  OK(co_fill(whole, 0, SIZE, "w", 1, CO_BLOCKING));
  co_mem part = new_loan(new_slice(other->tensor, 0, 100), backend, CO_READ_WRITE);
  CHECK_MEM_FILLED(part, 0, 'w', 100);
  OK(co_free(whole));
  OK(co_fill(part, 0, 100, "p", 1, CO_BLOCKING));
  OK(co_free(part));
  CHECK_BYTES(seen_by(other), memset(new_bytes(SIZE, 'w'), 'p', 100), SIZE);
}

TEST_IMPORTS(export_of_an_import_brings_the_consumers_writes_home) {
  refill(other, 'p');
  partner *consumer =
      new_consumer((sharing){self->elsewhere, EXPORTED, LIBRARY_STREAM}, other->tensor, CO_READ_WRITE);
  CHECK_FILLED(seen_by(consumer), 'p', SIZE);
  delay_partner(consumer);
  partner_fill(consumer, 0, 'c', SIZE);
  end_sharing(consumer);
  end_sharing(other);
  CHECK_EQ(other->source->deletions, 1);
  CHECK_FILLED(seen_by(other), 'c', SIZE);
}

TEST_IMPORTS(prefetch_of_an_import_hides_no_later_write) {
  co_backend backend = self->elsewhere->backend;
  for (uint8_t round = 1; round <= ROUNDS; round++) {
    uint64_t before = stats_of(backend).bytes_in;
    OK(co_tensor_prefetch(other->tensor, backend));
    CHECK_EQ(settled_stats(self->elsewhere).bytes_in, before);
    refill(other, round);
    OK(co_free(new_loan(other->tensor, backend, CO_READ_WRITE)));
    CHECK_FILLED(seen_by(other), round, SIZE);
  }
  refill(other, 'n');
  CHECK_TENSOR(other->tensor, backend, new_bytes(SIZE, 'n'));
}

static co_mem queue_read(const trial *self, const partner *other, co_stream stream) {
  co_mem copy = new_mem_holding(self->elsewhere->backend, noise(SIZE, 2), SIZE);
  co_mem loan = new_loan(other->tensor, self->elsewhere->backend, CO_READ);
  OK(co_copy(copy, 0, loan, 0, SIZE, stream));
  OK(co_free(loan));
  return copy;
}

/* The first read holds back the second fetch, which overwrites the same replica. */
TEST_IMPORTS(queued_reads_of_an_import_keep_the_bytes_of_their_loans) {
  co_backend backend = self->elsewhere->backend;
  co_mem first = queue_read(self, other, new_delayed_stream(self->elsewhere));
  partner_fill(other, 0, 'a', SIZE);
  OK(co_tensor_prefetch(other->tensor, backend));
  co_mem second = queue_read(self, other, new_stream(backend));
  partner_fill(other, 0, 'b', SIZE);
  CHECK_FILLED(seen_by(other), 'b', SIZE);
  CHECK_MEM(first, 0, noise(SIZE, 1), SIZE);
  CHECK_MEM_FILLED(second, 0, 'a', SIZE);
}

TEST_IMPORTS(exclusive_import_is_cached_and_written_back_at_the_end) {
  const target *there = self->elsewhere;
  refill(other, 'p');
  OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
  co_mem ones = new_mem_holding(there->backend, new_bytes(SIZE, 1), SIZE);
  co_stats before = settled_stats(there);
  for (int round = 0; round < ROUNDS; round++)
    OK(LAUNCH(self->k.axpy, ITEMS(SIZE), CO_BLOCKING, TENSOR(other->tensor, CO_READ_WRITE),
              MEM(ones, CO_READ), VALUE(uint32_t, 1)));
  CHECK_EQ(settled_stats(there).bytes_in - before.bytes_in, SIZE);
  CHECK_EQ(settled_stats(there).bytes_out, before.bytes_out);
  end_sharing(other);
  CHECK_EQ(other->source->deletions, 1);
  CHECK_FILLED(seen_by(other), 'p' + ROUNDS, SIZE);
}

TEST_IMPORTS(exclusive_advice_does_not_revive_an_outdated_copy) {
  CHECK_TENSOR(other->tensor, self->elsewhere->backend, noise(SIZE, 1));
  refill(other, 'p');
  OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
  CHECK_TENSOR(other->tensor, self->elsewhere->backend, new_bytes(SIZE, 'p'));
}

TEST_IMPORTS(exclusive_import_is_written_after_the_producers_last_work) {
  refill(other, 'p');
  OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
  co_tensor head = new_slice(other->tensor, 0, 100);
  write_tensor(head, self->how.t->backend, noise(100, 2));
  OK(co_tensor_free(head));
  end_sharing(other);
  CHECK_BYTES(seen_by(other), memcpy(new_bytes(SIZE, 'p'), noise(100, 2), 100), SIZE);
}

TEST_IMPORTS(exclusive_advice_on_a_slice_leaves_the_rest_live) {
  OK(co_tensor_advise(new_slice(other->tensor, 0, 100), CO_ADVICE_EXCLUSIVE));
  co_tensor rest = new_slice(other->tensor, 100, SIZE);
  for (uint8_t round = 1; round <= ROUNDS; round++) {
    partner_fill(other, 100, round, SIZE - 100);
    CHECK_TENSOR(rest, self->elsewhere->backend, new_bytes(SIZE, round));
  }
}

TEST_IMPORTS(import_cannot_be_evicted_from_its_own_memory) {
  write_tensor(other->tensor, self->elsewhere->backend, noise(SIZE, 2));
  OK(co_tensor_evict(other->tensor, self->elsewhere->backend));
  CHECK_EQ(settled_stats(self->elsewhere).live_bytes, 0);
  foreach (uint32_t, advice, 0, CO_ADVICE_EXCLUSIVE) {
    if (advice) OK(co_tensor_advise(other->tensor, advice));
    foreach (co_tensor, part, other->tensor, new_slice(other->tensor, 1, 9)) {
      FAILS(is_in_place(self->how) ? CO_ERR_UNSUPPORTED : CO_OK, co_tensor_evict(part, self->how.t->backend));
      if (is_in_place(self->how)) SAYS("import");
    }
  }
  CHECK_TENSOR(other->tensor, self->how.t->backend, noise(SIZE, 2));
}

TEST(launch_on_an_exclusive_host_import_runs_in_the_background) {
  co_kernel ramp = new_kernels(t).ramp;
  uint8_t *bytes = new_bytes(SIZE, 0), *expected = new_bytes(SIZE, 0);
  co_tensor tensor = new_import(&new_producer(bytes, SIZE)->managed, t, CO_BLOCKING);
  OK(co_tensor_advise(tensor, CO_ADVICE_EXCLUSIVE));
  co_stream stream = new_stream(t->backend);
  OK(LAUNCH(ramp, ITEMS(SIZE), CO_BLOCKING, TENSOR(tensor, CO_READ_WRITE), VALUE(uint32_t, 1)));
  stall *held = begin_stall(t, stream);
  OK(LAUNCH(ramp, ITEMS(SIZE), stream, TENSOR(tensor, CO_READ_WRITE), VALUE(uint32_t, 2)));
  END_STALL(held);
  OK(co_tensor_free(tensor));
  apply_ramp(expected, 2, SIZE);
  CHECK_BYTES(bytes, expected, SIZE);
}

TEST(exclusive_advice_does_nothing_to_an_export) {
  partner *other = new_partner((sharing){t, EXPORTED, LIBRARY_STREAM}, noise(SIZE, 1), SIZE);
  OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
  for (uint8_t round = 1; round <= ROUNDS; round++) {
    refill(other, round);
    write_tensor(new_slice(other->tensor, 0, 100), t->backend, noise(100, round));
    CHECK_BYTES(seen_by(other), memcpy(new_bytes(SIZE, round), noise(100, round), 100), SIZE);
  }
}
