/* An export or import stays ordered with its other owner for life, in both directions. */
#include "partner.h"
#include "routes.h"

enum { SIZE = 4096, ROUNDS = 3 };

typedef struct trial {
  sharing how;
  operation op;
  size_t size;
  void (*body)(const struct trial *, partner *, uint8_t *expected);
} trial;

static void run_trial(void *argument) {
  const trial *self = argument;
  note("%s, by %s, %zu bytes", sharing_name(self->how), route_name(self->op.route), self->size);
  uint8_t *expected = new_copy(noise(self->size, 1), self->size);
  self->body(self, new_partner(self->how, expected, self->size), expected);
}

/* Copies to and from ordinary memory take other paths when they are large. */
static size_t size_for(route way) {
  bool is_large = way == BY_HOST_COPY || way == BY_FILE || way == BY_ASYNC_UPLOAD;
  return is_large ? scaled(512 * KIB, SIZE) : SIZE;
}

/* Runs the body for every route below `routes`, on every kind of memory that a loan shares in place. */
static void try_everywhere(const target *t, route routes, void (*body)(const trial *, partner *, uint8_t *)) {
  operation op = {.t = t, .axpy = new_kernels(t).axpy, .stream = new_stream(t->backend)};
  foreach (origin, from, EXPORTED, IMPORTED, IMPORTED_PINNED)
    foreach (handover, by, ANY_HANDOVER) {
      sharing how = {t, from, by};
      for (op.route = 0; op.route < routes && is_possible(how); op.route++)
        run_scoped(run_trial, &(trial){how, op, size_for(op.route), body});
    }
}

static void refill(const partner *other, uint8_t *expected, uint8_t byte) {
  partner_fill(other, 0, byte, other->size);
  memset(expected, byte, other->size);
}

static void delay_library(const trial *self) {
  if (takes_stream(self->op.route)) delay_stream(self->op.t, self->op.stream);
}

static void read_after_owner_writes(const trial *self, partner *other, uint8_t *expected) {
  co_mem loan = new_loan(other->tensor, self->how.t->backend, CO_READ);
  for (uint8_t round = 1; round <= ROUNDS; round++) {
    /* The first loan serves twice, and the last round has a new one. */
    if (round == ROUNDS) OK(co_free(loan));
    delay_partner(other);
    refill(other, expected, round);
    if (round == ROUNDS) loan = new_loan(other->tensor, self->how.t->backend, CO_READ);
    co_mem result = library_read(self->op, loan);
    CHECK_RESULT(result, expected);
  }
}

TEST(library_reads_follow_the_owners_writes) { try_everywhere(t, READING_ROUTES, read_after_owner_writes); }

static void write_after_owner_works(const trial *self, partner *other, uint8_t *expected) {
  co_mem loan = new_loan(other->tensor, self->how.t->backend, CO_READ_WRITE);
  for (uint8_t round = 1; round < ROUNDS; round++) {
    delay_partner(other);
    refill(other, expected, round);
    snapshot *before = partner_read(other, 0, self->size);
    library_write(self->op, loan, expected, round);
    CHECK_MEM(loan, 0, expected, self->size);
    CHECK_FILLED(seen_in(before), round, self->size);
    CHECK_BYTES(seen_by(other), expected, self->size);
  }
}

TEST(library_writes_follow_the_owners_work) { try_everywhere(t, WRITING_ROUTES, write_after_owner_works); }

static void write_before_owner_reads(const trial *self, partner *other, uint8_t *expected) {
  co_mem loan = new_loan(other->tensor, self->how.t->backend, CO_READ_WRITE);
  for (uint8_t round = 1; round < ROUNDS; round++) {
    if (round > 1) delay_library(self);
    library_write(self->op, loan, expected, round + 1);
    CHECK_BYTES(seen_by(other), expected, self->size);
  }
}

TEST(owners_reads_follow_the_librarys_writes) { try_everywhere(t, WRITING_ROUTES, write_before_owner_reads); }

static void read_before_owner_writes(const trial *self, partner *other, uint8_t *expected) {
  co_mem loan = new_loan(other->tensor, self->how.t->backend, CO_READ);
  delay_library(self);
  co_mem result = library_read(self->op, loan);
  partner_fill(other, 0, 'o', self->size);
  CHECK_FILLED(seen_by(other), 'o', self->size);
  CHECK_RESULT(result, expected);
}

TEST(owners_writes_follow_the_librarys_reads) { try_everywhere(t, READING_ROUTES, read_before_owner_writes); }

static void take_turns_on_slices(void *argument) {
  const trial *self = argument;
  const target *t = self->how.t;
  note("%s", sharing_name(self->how));
  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  partner *other = new_partner(self->how, expected, SIZE);
  co_tensor ones = new_tensor_holding(t->backend, new_bytes(SIZE, 1), SIZE);
  co_stream streams[] = {new_stream(t->backend), new_stream(t->backend), other->named, CO_BLOCKING};
  for (size_t turn = 0; turn < 2 * COUNT(streams); turn++) {
    size_t begin = turn * 300, count = 1024;
    if (turn % 2) delay_partner(other);
    partner_fill(other, begin + 100, turn, 500);
    memset(expected + begin + 100, turn, 500);
    OK(LAUNCH(self->op.axpy, ITEMS(count), streams[turn / 2],
              TENSOR(new_slice(other->tensor, begin, begin + count), CO_READ_WRITE), TENSOR(ones, CO_READ),
              VALUE(uint32_t, 3)));
    apply_axpy(expected + begin, new_bytes(count, 1), 3, count);
  }
  CHECK_BYTES(seen_by(other), expected, SIZE);
}

TEST(owner_and_launches_on_several_streams_take_turns) {
  operation op = {.axpy = new_kernels(t).axpy};
  foreach (origin, from, EXPORTED, ANY_IMPORT)
    foreach (handover, by, ANY_HANDOVER)
      if (is_possible((sharing){t, from, by}))
        run_scoped(take_turns_on_slices, &(trial){.how = {t, from, by}, .op = op});
}

TEST(two_consumers_are_both_ordered_with_the_library) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  sharing how = {t, EXPORTED, LIBRARY_STREAM};
  co_mem loan = new_loan(tensor, t->backend, CO_READ_WRITE);
  partner *both[] = {new_consumer(how, tensor, CO_READ_WRITE), new_consumer(how, tensor, CO_READ_WRITE)};
  for (uint8_t round = 0; round < 4; round++) {
    partner *writer = both[round % 2], *reader = both[1 - round % 2];
    delay_partner(writer);
    partner_fill(writer, 0, round, SIZE);
    OK(co_fill(loan, 0, SIZE / 2, "l", 1, new_stream(t->backend)));
    CHECK_FILLED(seen_by(reader), 'l', SIZE / 2);
    CHECK_MEM_FILLED(loan, SIZE / 2, round, SIZE / 2);
  }
}

TEST_ON(ON_DRIVERS, raw_use_on_another_stream_follows_the_owner) {
  foreach (origin, from, EXPORTED, IMPORTED) {
    partner *other = new_partner((sharing){t, from, OWN_STREAM}, noise(SIZE, 1), SIZE);
    co_mem loan = new_loan(other->tensor, t->backend, CO_READ);
    co_stream stream = new_stream(t->backend);
    uint8_t *seen = new_bytes(SIZE, 0);
    for (uint8_t round = 1; round <= ROUNDS; round++) {
      delay_partner(other);
      partner_fill(other, 0, round, SIZE);
      foreign_read(t, raw_stream(stream), raw_memory(t, loan, CO_READ, stream), 0, seen, SIZE);
      CHECK_FILLED(seen, round, SIZE);
    }
  }
}

TEST_ON(ON_DRIVERS, owner_stays_ordered_when_its_stream_handle_is_freed_later) {
  foreach (origin, from, EXPORTED, IMPORTED) {
    partner *other = new_partner((sharing){t, from, OWN_STREAM}, noise(SIZE, 1), SIZE);
    co_mem loan = new_loan(other->tensor, t->backend, CO_READ_WRITE);
    delay_partner(other);
    partner_fill(other, 0, 1, SIZE);
    OK(co_stream_free(other->named));
    other->named = CO_BLOCKING;
    CHECK_MEM_FILLED(loan, 0, 1, SIZE);
    delay_partner(other);
    partner_fill(other, 0, 2, SIZE);
    CHECK_MEM_FILLED(loan, 0, 2, SIZE);
    OK(co_fill(loan, 0, SIZE, "l", 1, new_delayed_stream(t)));
    CHECK_FILLED(seen_by(other), 'l', SIZE);
  }
}

TEST_ON(ON_DRIVERS, call_on_a_stream_does_not_block_for_a_named_owner) {
  foreach (origin, from, EXPORTED, IMPORTED) {
    partner *other = new_partner((sharing){t, from, OWN_STREAM}, noise(SIZE, 1), SIZE);
    co_mem copy = new_mem_holding(t->backend, noise(SIZE, 2), SIZE);
    co_stream stream = new_stream(t->backend);
    stall *held = begin_foreign_stall(t, other->stream);
    partner_fill(other, 0, 'o', SIZE);
    co_mem loan = new_loan(other->tensor, t->backend, CO_READ_WRITE);
    OK(co_copy(copy, 0, loan, 0, SIZE, stream));
    OK(co_fill(loan, 0, SIZE, "l", 1, stream));
    OK(co_free(loan));
    END_STALL(held);
    CHECK_FILLED(seen_by(other), 'l', SIZE);
    CHECK_MEM_FILLED(copy, 0, 'o', SIZE);
  }
}

TEST(read_only_export_is_ordered_with_the_librarys_writes) {
  foreach (handover, by, ANY_HANDOVER) {
    sharing how = {t, EXPORTED, by};
    if (!is_possible(how)) continue;
    note("%s", sharing_name(how));
    co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
    partner *reader = new_consumer(how, tensor, CO_READ);
    co_mem loan = new_loan(tensor, t->backend, CO_READ_WRITE);
    delay_partner(reader);
    snapshot *before = partner_read(reader, 0, SIZE);
    OK(co_fill(loan, 0, SIZE, "1", 1, new_stream(t->backend)));
    CHECK_MEM_FILLED(loan, 0, '1', SIZE);
    CHECK_BYTES(seen_in(before), noise(SIZE, 1), SIZE);
    OK(co_fill(loan, 0, SIZE, "2", 1, new_delayed_stream(t)));
    CHECK_FILLED(seen_by(reader), '2', SIZE);
  }
}

TEST_ON(ON_DRIVERS, reads_do_not_wait_for_the_owner_of_a_read_only_export) {
  const target *host = new_host();
  foreach (handover, by, OWN_STREAM, FREED_STREAM) {
    co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
    partner *reader = new_consumer((sharing){t, EXPORTED, by}, tensor, CO_READ);
    stall *held = begin_foreign_stall(t, reader->stream);
    CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
    CHECK_TENSOR(tensor, host->backend, noise(SIZE, 1));
    END_STALL(held);
  }
}

TEST(owner_of_a_read_only_export_does_not_wait_for_reads) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  partner *reader = new_consumer((sharing){t, EXPORTED, LIBRARY_STREAM}, tensor, CO_READ);
  co_mem copy = new_mem_holding(t->backend, noise(SIZE, 2), SIZE);
  co_stream stream = new_stream(t->backend);
  stall *held = begin_stall(t, stream);
  OK(co_copy(copy, 0, new_loan(tensor, t->backend, CO_READ), 0, SIZE, stream));
  CHECK_BYTES(seen_by(reader), noise(SIZE, 1), SIZE);
  END_STALL(held);
  CHECK_MEM(copy, 0, noise(SIZE, 1), SIZE);
}

TEST_ON(ON_CUDA, bytes_beside_an_export_do_not_wait_for_its_owner) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(2 * SIZE, 1), 2 * SIZE);
  partner *other =
      new_consumer((sharing){t, EXPORTED, OWN_STREAM}, new_slice(tensor, 0, SIZE), CO_READ_WRITE);
  co_tensor beside = new_slice(tensor, SIZE, 2 * SIZE);
  stall *held = begin_foreign_stall(t, other->stream);
  write_tensor(beside, t->backend, noise(SIZE, 2));
  CHECK_TENSOR(beside, t->backend, noise(SIZE, 2));
  END_STALL(held);
}

TEST_ON(ON_CUDA, pinned_import_follows_work_queued_before_the_handover) {
  void *pinned = memset(new_foreign_pinned(t, SIZE), 0, SIZE), *stream = new_foreign_stream(t);
  producer *source = new_producer(pinned, SIZE);
  source->managed.dl_tensor.device.device_type = kDLCUDAHost;
  delay_foreign_stream(t, stream);
  foreign_queue_fill(t, stream, pinned, 'p', SIZE);
  co_tensor tensor = new_import(&source->managed, t, adopt_stream(t, stream));
  CHECK_TENSOR(tensor, new_host()->backend, new_bytes(SIZE, 'p'));
}

static void fill_host_bytes(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end;
  memset(*(void **)args[0], 'p', SIZE);
}

/* The library is not told which bytes this writes. */
static void queue_hidden_fill(const target *t, co_stream stream, void *bytes) {
  if (t->info.framework == CO_NATIVE) {
    co_kernel kernel;
    OK(co_kernel_from_function(t->backend, fill_host_bytes, &kernel));
    delay_stream(t, stream);
    OK(LAUNCH(own_kernel(kernel), ITEMS(1), stream, VALUE(void *, bytes)));
    return;
  }
  void *raw = raw_stream(stream), *buffer = new_foreign_buffer(t, SIZE);
  foreign_write(t, raw, buffer, 0, new_bytes(SIZE, 'p'), SIZE);
  delay_stream(t, stream);
  foreign_queue_read(t, raw, buffer, 0, bytes, SIZE);
}

TEST(host_import_follows_work_queued_on_a_stream_that_is_then_freed) {
  bool is_cuda = t->info.framework == CO_CUDA;
  foreach (const target *, reader, t, new_host()) {
    note("read on %s", reader->name);
    /* CUDA finishes a copy to ordinary memory within the call. */
    void *bytes = is_cuda ? memset(new_foreign_pinned(t, SIZE), 0, SIZE) : new_bytes(SIZE, 0);
    co_stream stream =
        t->info.framework == CO_NATIVE ? new_stream(t->backend) : adopt_stream(t, new_foreign_stream(t));
    queue_hidden_fill(t, stream, bytes);
    co_tensor tensor = new_import(&new_producer(bytes, SIZE)->managed, t, stream);
    OK(co_stream_free(stream));
    CHECK_TENSOR(tensor, reader->backend, new_bytes(SIZE, 'p'));
  }
}
