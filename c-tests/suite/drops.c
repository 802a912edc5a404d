/* The end of an export or import: what it waits for, and when its memory may be used again. */
#include "bystander.h"
#include "partner.h"
#include "routes.h"

enum { SIZE = 16 * 1024, ROUNDS = 10 };

/* What PyTorch allows after wait_stream and record_stream: a last use on a stream that was never named. */
static snapshot *upload_read_and_drop(sharing how, void *side, size_t size, uint64_t seed) {
  co_tensor tensor = new_tensor(size), head = new_slice(tensor, 0, MIN(size, SIZE));
  OK(co_free(new_loan(tensor, how.t->backend, CO_READ_WRITE)));
  write_tensor(head, how.t->backend, noise(SIZE, seed));
  OK(co_tensor_free(head));
  partner *consumer = new_consumer(how, tensor, seed % 2 ? CO_READ : CO_READ_WRITE);
  OK(co_tensor_free(tensor));
  move_partner(consumer, side);
  snapshot *taken = partner_read(consumer, 0, MIN(size, SIZE));
  end_sharing(consumer);
  return taken;
}

static void check_snapshots(snapshot **taken, size_t count, size_t size) {
  for (size_t i = 0; i < count; i++) CHECK_BYTES(seen_in(taken[i]), noise(SIZE, i), MIN(size, SIZE));
}

static void drop_behind_a_stall(void *argument) {
  const sharing *how = argument;
  const target *t = how->t;
  void *side = new_foreign_stream(t);
  foreach (size_t, size, 256, scaled(8 * MIB, SIZE)) {
    note("%s, %zu bytes", sharing_name(*how), size);
    snapshot *taken[ROUNDS];
    stall *held = begin_foreign_stall(t, side);
    for (size_t round = 0; round < ROUNDS; round++)
      taken[round] = upload_read_and_drop(*how, side, size, round);
    new_mem_holding(t->backend, noise(size, 99), size);
    END_STALL(held);
    check_snapshots(taken, ROUNDS, size);
  }
}

/* One stream for each export would soon share a hardware queue with the stalled one. */
TEST_ON(ON_CUDA, dropped_export_is_neither_reused_nor_waited_for) {
  run_scoped(drop_behind_a_stall, &(sharing){t, EXPORTED, NO_STREAM});
}

TEST_ON(ON_DRIVERS, dropped_export_keeps_its_bytes_for_an_unnamed_stream) {
  void *side = new_foreign_stream(t);
  foreach (handover, by, ANY_HANDOVER)
    foreach (size_t, size, 256, scaled(MIB, SIZE)) {
      sharing how = {t, EXPORTED, by};
      note("%s, %zu bytes", sharing_name(how), size);
      snapshot *taken[3];
      for (size_t round = 0; round < COUNT(taken); round++) {
        delay_foreign_stream(t, side);
        taken[round] = upload_read_and_drop(how, side, size, round);
      }
      check_snapshots(taken, COUNT(taken), size);
    }
}

typedef enum next_use {
  WRITE_IN_PLACE,
  READ_IN_PLACE,
  READ_ELSEWHERE,
  EVICT_AND_REUSE,
  EXPORT_AGAIN
} next_use;

static void use_after_a_drop(sharing how, next_use use) {
  const target *t = how.t, *host = new_host();
  note("%s, use %d", sharing_name(how), use);
  partner *consumer = new_partner(how, noise(SIZE, 1), SIZE);
  co_tensor tensor = consumer->tensor;
  move_partner(consumer, new_foreign_stream(t));
  delay_partner(consumer);
  partner_fill(consumer, 0, 'c', SIZE);
  snapshot *taken = partner_read(consumer, 0, SIZE);
  end_sharing(consumer);
  const uint8_t *expected = use == WRITE_IN_PLACE ? noise(SIZE, 2) : new_bytes(SIZE, 'c');
  if (use == WRITE_IN_PLACE) write_tensor(tensor, t->backend, expected);
  if (use == EXPORT_AGAIN) CHECK_BYTES(seen_by(new_consumer(how, tensor, CO_READ)), expected, SIZE);
  if (use == EVICT_AND_REUSE) {
    OK(co_tensor_evict(tensor, t->backend));
    new_mem_holding(t->backend, noise(SIZE, 3), SIZE);
  }
  CHECK_TENSOR(tensor, use == READ_IN_PLACE ? t->backend : host->backend, expected);
  CHECK_FILLED(seen_in(taken), 'c', SIZE);
}

TEST_ON(ON_CUDA, tensor_waits_for_unnamed_streams_after_a_drop) {
  foreach (handover, by, OWN_STREAM, NO_STREAM, FREED_STREAM)
    for (next_use use = 0; use <= EXPORT_AGAIN; use++) use_after_a_drop((sharing){t, EXPORTED, by}, use);
}

static void drop_under_queued_work(void *argument) {
  operation op = *(const operation *)argument;
  const target *t = op.t;
  size_t size = scaled(512 * KIB, SIZE);
  note("by %s", route_name(op.route));
  co_tensor tensor = new_tensor_holding(t->backend, noise(size, 1), size);
  partner *reader = new_consumer((sharing){t, EXPORTED, NO_STREAM}, tensor, CO_READ);
  co_mem loan = new_loan(tensor, t->backend, CO_READ);
  op.stream = new_delayed_stream(t);
  co_mem result = library_read(op, loan);
  end_sharing(reader);
  OK(co_free(loan));
  OK(co_tensor_free(tensor));
  new_mem_holding(t->backend, noise(size, 2), size);
  CHECK_RESULT(result, noise(size, 1));
}

TEST(dropped_export_keeps_its_bytes_for_the_librarys_queued_work) {
  operation op = {.t = t, .axpy = new_kernels(t).axpy};
  for (; op.route < READING_ROUTES; op.route++)
    if (takes_stream(op.route)) run_scoped(drop_under_queued_work, &op);
}

static void end_behind_a_stall(void *argument) {
  const sharing *how = argument;
  note("%s", sharing_name(*how));
  partner *other = new_partner(*how, noise(SIZE, 1), SIZE);
  CHECK_TENSOR(other->tensor, how->t->backend, noise(SIZE, 1));
  stall *held = begin_foreign_stall(how->t, other->stream);
  end_sharing(other);
  if (other->source) CHECK_EQ(other->source->deletions, 1);
  if (other->exported) OK(co_tensor_free(other->tensor));
  END_STALL(held);
}

TEST_ON(ON_DRIVERS, end_of_sharing_does_not_wait_for_the_owners_work) {
  foreach (origin, from, EXPORTED, IMPORTED)
    foreach (handover, by, ANY_HANDOVER) run_scoped(end_behind_a_stall, &(sharing){t, from, by});
}

static void end_exclusive_behind_a_stall(void *argument) {
  const sharing *how = argument;
  note("%s", sharing_name(*how));
  partner *other = new_partner(*how, noise(SIZE, 1), SIZE);
  stall *held = begin_foreign_stall(how->t, other->stream);
  OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
  end_sharing(other);
  CHECK_EQ(other->source->deletions, 1);
  END_STALL(held);
}

TEST_ON(ON_DRIVERS, end_of_an_unused_exclusive_import_does_not_wait_for_the_producer) {
  foreach (handover, by, ANY_HANDOVER) run_scoped(end_exclusive_behind_a_stall, &(sharing){t, IMPORTED, by});
}

TEST_ON(ON_DRIVERS, end_of_an_exclusive_import_waits_for_the_librarys_work_on_the_producers_stream) {
  foreach (bool, is_advised_first, false, true) {
    note("advised first: %d", is_advised_first);
    partner *other = new_partner((sharing){t, IMPORTED, OWN_STREAM}, noise(SIZE, 1), SIZE);
    void *unordered = new_foreign_stream(t);
    if (is_advised_first) OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
    co_mem loan = new_loan(other->tensor, t->backend, CO_READ_WRITE);
    delay_partner(other);
    OK(co_fill(loan, 0, SIZE, "l", 1, other->named));
    OK(co_free(loan));
    if (!is_advised_first) OK(co_tensor_advise(other->tensor, CO_ADVICE_EXCLUSIVE));
    end_sharing(other);
    other->stream = unordered;
    CHECK_FILLED(seen_by(other), 'l', SIZE);
  }
}

static void end_read_beside_a_stuck_prefetch(const target *t, bool is_export) {
  co_backend host = new_host()->backend;
  partner *other = new_partner((sharing){t, IMPORTED, OWN_STREAM}, noise(SIZE, 1), SIZE);
  DLManagedTensorVersioned **exported =
      is_export ? new_export(other->tensor, t, CO_READ, other->named) : NULL;
  co_mem loan = is_export ? (co_mem){0} : new_loan(other->tensor, t->backend, CO_READ);
  stall *held = begin_foreign_stall(t, other->stream);
  partner_fill(other, 0, 'p', SIZE);
  OK(co_tensor_prefetch(other->tensor, host));
  if (is_export)
    delete_if_held(exported);
  else
    OK(co_free(loan));
  END_STALL(held);
  CHECK_TENSOR(other->tensor, host, new_bytes(SIZE, 'p'));
}

TEST_ON(ON_DRIVERS, end_of_a_read_loan_of_an_import_does_not_wait_for_a_prefetch) {
  end_read_beside_a_stuck_prefetch(t, false);
}
TEST_ON(ON_DRIVERS, end_of_a_read_export_of_an_import_does_not_wait_for_a_prefetch) {
  end_read_beside_a_stuck_prefetch(t, true);
}

static void write_through_an_export(void *argument) {
  const sharing *how = argument;
  note("%s", sharing_name(*how));
  partner *other = new_partner(*how, noise(SIZE, 1), SIZE);
  partner *consumer = new_consumer((sharing){how->t, EXPORTED, OWN_STREAM}, other->tensor, CO_READ_WRITE);
  delay_partner(consumer);
  partner_fill(consumer, 0, 'c', SIZE);
  end_sharing(consumer);
  CHECK_FILLED(seen_by(other), 'c', SIZE);
}

TEST_ON(ON_DRIVERS, producer_follows_the_consumer_of_a_dropped_export_of_its_import) {
  foreach (origin, from, ANY_IMPORT)
    foreach (handover, by, OWN_STREAM, LIBRARY_STREAM, NO_STREAM) {
      sharing how = {t, from, by};
      if (is_possible(how)) run_scoped(write_through_an_export, &how);
    }
}

static void drop_many(const target *t, size_t count, size_t size) {
  void *side = new_foreign_stream(t);
  snapshot *taken[count];
  for (size_t round = 0; round < count; round++) {
    delay_foreign_stream(t, side);
    taken[round] = upload_read_and_drop((sharing){t, EXPORTED, OWN_STREAM}, side, size, round);
    CHECK_LE(stats_of(t->backend).reserved_bytes, 256 * MIB + 3 * size + 64 * MIB);
  }
  check_snapshots(taken, count, size);
}

TEST_ON(ON_DRIVERS, dropped_exports_hold_a_bounded_number_of_bytes) {
  if (options.light) SKIP("the bound is 256 MiB");
  drop_many(t, 20, 32 * MIB);
}

TEST_ON(ON_DRIVERS, shortage_takes_back_the_memory_of_dropped_exports) {
  size_t size = scaled(MIB, SIZE);
  drop_many(limited(t, 3 * size), ROUNDS, size);
}

TEST_ON(ON_DRIVERS, trim_takes_back_the_memory_of_dropped_exports) {
  void *side = new_foreign_stream(t);
  delay_foreign_stream(t, side);
  snapshot *taken = upload_read_and_drop((sharing){t, EXPORTED, OWN_STREAM}, side, SIZE, 0);
  OK(co_backend_trim(t->backend));
  CHECK_EQ(stats_of(t->backend).live_count, 0);
  CHECK_EQ(stats_of(t->backend).reserved_bytes, 0);
  check_snapshots(&taken, 1, SIZE);
}

static int compare_addresses(const void *first, const void *second) {
  uintptr_t a = *(const uintptr_t *)first, b = *(const uintptr_t *)second;
  return (a > b) - (a < b);
}

TEST_ON(ON_CUDA, dropped_exports_hold_a_bounded_number_of_blocks) {
  enum { BOUND = 4096, EXPORTS = 4 * BOUND };
  uintptr_t *addresses = new_bytes(EXPORTS * sizeof *addresses, 0);
  for (size_t i = 0; i < EXPORTS; i++) {
    co_tensor tensor = new_tensor(256);
    DLManagedTensorVersioned **slot = new_export(tensor, t, CO_DISCARD, CO_BLOCKING);
    addresses[i] = (uintptr_t)(*slot)->dl_tensor.data;
    OK(co_tensor_free(tensor));
    delete_if_held(slot);
  }
  qsort(addresses, EXPORTS, sizeof *addresses, compare_addresses);
  size_t distinct = 1;
  for (size_t i = 1; i < EXPORTS; i++) distinct += addresses[i] != addresses[i - 1];
  CHECK_LE(distinct, 2 * BOUND);
}

/* A leak shows in every attempt, and a cache or a driver's pool only until it is full. */
TEST(dropped_read_only_exports_leave_nothing_on_the_heap) {
  enum { ATTEMPTS = 5, EXPORTS = 10000 };
  if (options.light) SKIP("sanitizers keep a heap of their own");
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
    size_t before = heap_bytes();
    for (size_t i = 0; i < EXPORTS; i++) {
      DLManagedTensorVersioned *exported;
      OK(co_tensor_to_dlpack(tensor, t->backend, CO_READ, CO_BLOCKING, &exported));
      exported->deleter(exported);
    }
    if (heap_bytes() < before + EXPORTS * sizeof(void *)) return;
  }
  FAIL("the heap keeps growing, and holds %zu bytes", heap_bytes());
}

typedef struct deletion_race {
  const target *t;
  co_kernel ramp;
  bystander other_thread;
  bool shares_the_handle;
  uint32_t round;
} deletion_race;

static void import_write_and_free(void *argument) {
  deletion_race *race = argument;
  const target *t = race->t;
  bool is_exclusive = race->round % 2, ends_with_a_loan = race->round / 2 % 2;
  note("round %u", race->round);
  uint8_t *bytes = new_bytes(SIZE, 0), *expected = new_bytes(SIZE, 0);
  apply_ramp(expected, race->round, SIZE);
  producer *source = new_producer(bytes, SIZE);
  co_tensor tensor = new_import(&source->managed, t, CO_BLOCKING);
  if (race->shares_the_handle) race->other_thread.watched[0] = tensor.id;
  if (is_exclusive) OK(co_tensor_advise(tensor, CO_ADVICE_EXCLUSIVE));
  OK(LAUNCH(race->ramp, ITEMS(SIZE), CO_BLOCKING, TENSOR(tensor, CO_READ_WRITE),
            VALUE(uint32_t, race->round)));
  co_mem loan = ends_with_a_loan ? new_loan(tensor, t->backend, CO_READ) : (co_mem){0};
  /* Where the threads share a core, waking up interrupts the other one in the middle of a call. */
  pause_for(0.00001);
  OK(co_tensor_free(tensor));
  CHECK_EQ(source->deletions, !ends_with_a_loan);
  OK(co_free(loan));
  CHECK_EQ(source->deletions, 1);
  CHECK(pthread_equal(source->deleting_thread, pthread_self()));
  CHECK_BYTES(bytes, expected, SIZE);
}

static void import_many(void *argument) {
  deletion_race *race = argument;
  for (; race->round < scaled(500, 40); race->round++) run_scoped(import_write_and_free, race);
}

static void race_the_deleter(const target *t, bool shares_the_handle) {
  const target *small = limited(t, 16 * SIZE);
  deletion_race race = {small, new_kernels(small).ramp, {{small}, 1, SIZE, {0}}, shares_the_handle, 0};
  run_beside(&race.other_thread, import_many, &race);
}

TEST(deleter_runs_within_the_last_free_while_another_thread_allocates_and_reports) {
  race_the_deleter(t, false);
}

TEST(deleter_runs_within_the_last_free_while_another_thread_evicts_that_handle) { race_the_deleter(t, true); }
