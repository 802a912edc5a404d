/* Which calls wait for work that is stuck behind a stalled stream, and which pass it. */
#include "stuck.h"

#include <fake_cuda.h>

/* The call must succeed while `gate`, an event behind the stall, is not yet done. */
#define PASSES(gate, ...) (note("%s", #__VA_ARGS__), OK(__VA_ARGS__), CHECK(is_held_back(gate)))

/* The fake CUDA driver answers "not ready" twice for any work. */
static bool is_held_back(co_event gate) { return !is_done(gate) && !is_done(gate) && !is_done(gate); }

#define ROW (scaled(256 * KIB, 4 * KIB))
enum { STUCK_ROWS = 4, ROWS = 2 * STUCK_ROWS, LAUNCHED = 256 };

/* A tensor on `from`. Its first half waits for a fill on a stalled stream, and so does any move of that half.
 */
typedef struct scene {
  const target *from, *to;
  co_kernel axpy_from, axpy_to;
  co_tensor whole, stuck_half, rows[ROWS];
  uint8_t *expected;
  co_stream stream;
  stall *held;
  co_event gate;
} scene;

typedef void move(void *scene);

static uint8_t *expected_row(const scene *self, size_t row) { return self->expected + row * ROW; }

/* Triples the first bytes of the tensor. */
static co_status launch_on(co_kernel axpy, co_tensor tensor, co_stream stream) {
  return LAUNCH(axpy, ITEMS(LAUNCHED), stream, TENSOR(tensor, CO_READ_WRITE), TENSOR(tensor, CO_READ),
                VALUE(uint32_t, 2));
}

static void expect_launch(scene *self, size_t row) {
  apply_axpy(expected_row(self, row), expected_row(self, row), 2, LAUNCHED);
}

/* A driver may wait for the whole device when it first runs a kernel. */
static co_kernel new_warm_axpy(const target *t) {
  co_kernel axpy = new_kernels(t).axpy;
  co_tensor tensor = new_tensor(ROW);
  OK(launch_on(axpy, tensor, CO_BLOCKING));
  OK(co_tensor_free(tensor));
  return axpy;
}

static scene *new_scene(const target *from, const target *to) {
  scene *self = new_bytes(sizeof *self, 0);
  *self = (scene){.from = from, .to = to, .axpy_from = new_warm_axpy(from), .axpy_to = new_warm_axpy(to)};
  self->expected = new_copy(noise(ROWS * ROW, 1), ROWS * ROW);
  self->whole = new_tensor(ROWS * ROW);
  self->stuck_half = new_slice(self->whole, 0, STUCK_ROWS * ROW);
  for (size_t row = 0; row < ROWS; row++)
    self->rows[row] = new_slice(self->whole, row * ROW, (row + 1) * ROW);
  /* OpenCL orders all work on one buffer, so there each half gets its own. */
  if (from->info.framework == CO_OPENCL) {
    write_tensor(self->stuck_half, from->backend, self->expected);
    write_tensor(new_slice(self->whole, STUCK_ROWS * ROW, ROWS * ROW), from->backend,
                 expected_row(self, STUCK_ROWS));
  } else {
    write_tensor(self->whole, from->backend, self->expected);
  }
  self->stream = new_stream(from->backend);
  return self;
}

static void stall_first_half(scene *self) {
  co_mem loan = new_loan(self->stuck_half, self->from->backend, CO_READ_WRITE);
  self->held = begin_stall(self->from, self->stream);
  OK(co_fill(loan, 0, STUCK_ROWS * ROW, "s", 1, self->stream));
  memset(self->expected, 's', STUCK_ROWS * ROW);
  self->gate = new_event(self->stream);
  OK(co_free(loan));
}

static void end_scene(scene *self, side_call *mover) {
  END_STALL(self->held);
  finish_side_call(mover);
  CHECK_TENSOR(self->whole, self->to->backend, self->expected);
  CHECK_TENSOR(self->whole, self->from->backend, self->expected);
}

static void move_by_acquire(void *argument) {
  scene *self = argument;
  co_mem loan = new_loan(self->stuck_half, self->to->backend, CO_READ);
  CHECK_MEM_FILLED(loan, 0, 's', ROW);
}

static void move_by_launch(void *argument) {
  scene *self = argument;
  OK(launch_on(self->axpy_to, self->stuck_half, CO_BLOCKING));
  expect_launch(self, 0);
}

static void launch_in_place(void *argument) {
  scene *self = argument;
  OK(launch_on(self->axpy_from, self->stuck_half, CO_BLOCKING));
  expect_launch(self, 0);
}

static void move_by_prefetch(void *argument) {
  scene *self = argument;
  OK(co_tensor_prefetch(self->stuck_half, self->to->backend));
}

static void move_by_eviction(void *argument) {
  scene *self = argument;
  OK(co_tensor_evict(self->stuck_half, self->from->backend));
}

static void use_row(scene *self, size_t row, const target *where, co_kernel axpy) {
  note("a loan of row %zu on %s", row, where->name);
  co_mem loan = new_loan(self->rows[row], where->backend, CO_READ_WRITE);
  CHECK(is_held_back(self->gate));
  CHECK_MEM(loan, 0, expected_row(self, row), ROW);
  PASSES(self->gate, co_sync_in(loan, 7, "row", 3));
  memcpy(expected_row(self, row) + 7, "row", 3);
  PASSES(self->gate, co_free(loan));
  PASSES(self->gate, launch_on(axpy, self->rows[row], CO_BLOCKING));
  expect_launch(self, row);
}

static void ask_for_reports(scene *self, co_mem loan) {
  PASSES(self->gate, co_mem_get_info(loan, &(co_mem_info){0}));
  PASSES(self->gate, co_mem_set_label(loan, "a label"));
  PASSES(self->gate, co_tensor_get_info(self->stuck_half, &(co_tensor_info){0}));
  foreach (co_backend, backend, self->from->backend, self->to->backend) {
    PASSES(self->gate, co_backend_get_stats(backend, &(co_stats){0}));
    PASSES(self->gate, co_backend_report(backend, new_bytes(4 * KIB, 0), 4 * KIB, &(size_t){0}));
  }
}

static void check_other_half_passes(const target *from, const target *to, move *stuck) {
  if (options.light && from->info.framework == CO_CUDA && !fake_cuda_find())
    SKIP("compute-sanitizer lets no kernel pass a stalled stream");
  enum { LENT = STUCK_ROWS, USED, PREFETCHED, EVICTED };
  scene *self = new_scene(from, to);
  co_mem loan = new_loan(self->rows[LENT], from->backend, CO_READ_WRITE);
  stall_first_half(self);
  side_call *mover = start_side_call(stuck, self);

  ask_for_reports(self, loan);
  PASSES(self->gate, co_free(loan));
  use_row(self, USED, from, self->axpy_from);
  use_row(self, USED, to, self->axpy_to);
  use_row(self, USED, from, self->axpy_from);
  PASSES(self->gate, co_tensor_prefetch(self->rows[PREFETCHED], to->backend));
  PASSES(self->gate, co_tensor_evict(self->rows[EVICTED], from->backend));
  use_row(self, PREFETCHED, to, self->axpy_to);
  use_row(self, EVICTED, to, self->axpy_to);
  PASSES(self->gate, co_tensor_free(self->rows[USED]));
  end_scene(self, mover);
}

#define TEST_OTHER_HALF_PASSES(what, stuck)                                                                  \
  TEST(other_half_passes_a_stuck_##what##_from_the_device) {                                                 \
    check_other_half_passes(t, new_host(), stuck);                                                           \
  }                                                                                                          \
  TEST_ON(ON_DRIVERS, other_half_passes_a_stuck_##what##_from_the_host) {                                    \
    check_other_half_passes(new_host(), t, stuck);                                                           \
  }

TEST_OTHER_HALF_PASSES(acquire, move_by_acquire)
TEST_OTHER_HALF_PASSES(launch, move_by_launch)
TEST_OTHER_HALF_PASSES(prefetch, move_by_prefetch)
TEST_OTHER_HALF_PASSES(eviction, move_by_eviction)

TEST(other_half_passes_a_blocked_launch) { check_other_half_passes(t, new_host(), launch_in_place); }

TEST(loan_of_moving_bytes_is_described_and_freed_without_a_wait) {
  foreach (move *, stuck, move_by_acquire, move_by_prefetch) {
    scene *self = new_scene(t, new_host());
    stall_first_half(self);
    co_mem loan = new_loan(self->rows[1], t->backend, CO_READ);
    side_call *mover = start_side_call(stuck, self);
    ask_for_reports(self, loan);
    PASSES(self->gate, co_free(loan));
    end_scene(self, mover);
  }
}

/* The row before the middle is stuck, and the one after it is not. */
static void read_across_the_middle(void *argument) {
  scene *self = argument;
  co_tensor middle = new_slice(self->whole, (STUCK_ROWS - 1) * ROW, (STUCK_ROWS + 1) * ROW);
  CHECK_TENSOR(middle, self->to->backend, expected_row(self, STUCK_ROWS - 1));
}

static void read_on_a_third_backend(void *argument) {
  scene *self = argument;
  CHECK_TENSOR(self->rows[2], new_host()->backend, expected_row(self, 2));
}

TEST(readers_of_moving_bytes_wait_and_see_them) {
  foreach (move *, stuck, move_by_acquire, move_by_prefetch, move_by_eviction) {
    scene *self = new_scene(t, new_host());
    stall_first_half(self);
    side_call *mover = start_side_call(stuck, self);
    side_call *near = start_side_call(read_across_the_middle, self);
    side_call *far = start_side_call(read_on_a_third_backend, self);
    use_row(self, ROWS - 1, self->to, self->axpy_to);
    END_STALL(self->held);
    finish_side_call(near);
    finish_side_call(far);
    end_scene(self, mover);
  }
}

typedef struct row_write {
  scene *scene;
  size_t row;
  const target *where;
  co_access access;
} row_write;

static void write_row(void *argument) {
  const row_write *write = argument;
  size_t size = write->access == CO_DISCARD ? ROW : ROW / 2;
  co_mem loan = new_loan(write->scene->rows[write->row], write->where->backend, write->access);
  OK(co_sync_in(loan, 0, noise(size, 2), size));
  memcpy(expected_row(write->scene, write->row), noise(size, 2), size);
}

TEST(move_that_ends_late_does_not_undo_a_write) {
  foreach (move *, stuck, move_by_prefetch, move_by_eviction)
    foreach (co_access, access, CO_READ_WRITE, CO_DISCARD) {
      scene *self = new_scene(t, new_host());
      row_write writes[] = {
          {self, 0, self->from, access}, {self, 1, self->to, access}, {self, 2, new_host(), access}};
      side_call *writers[COUNT(writes)];
      stall_first_half(self);
      side_call *mover = start_side_call(stuck, self);
      for (size_t i = 0; i < COUNT(writes); i++)
        writers[i] = start_side_call(write_row, new_copy(&writes[i], sizeof writes[i]));
      END_STALL(self->held);
      for (size_t i = 0; i < COUNT(writes); i++) finish_side_call(writers[i]);
      end_scene(self, mover);
    }
}

#define BLOCK (scaled(2 * MIB, 64 * KIB))
enum { RESIDENTS = 4 };

/* Why the least recently used tensor on a full backend cannot go at once. */
typedef enum busy_with { QUEUED_WRITE, QUEUED_READ, ANOTHER_THREADS_MOVE, PREFETCH } busy_with;

typedef struct tensor_read {
  co_tensor tensor;
  co_backend backend;
  const void *expected;
} tensor_read;

static void read_tensor(void *argument) {
  const tensor_read *read = argument;
  CHECK_TENSOR(read->tensor, read->backend, read->expected);
}

/* Fills the backend with clean copies. With `related`, they are slices of one tensor. */
static void make_residents(const target *full, const target *host, bool related, const uint8_t *bytes,
                           co_tensor residents[RESIDENTS]) {
  co_tensor parent = new_tensor(RESIDENTS * BLOCK);
  for (size_t i = 0; i < RESIDENTS; i++) {
    residents[i] = related ? new_slice(parent, i * BLOCK, (i + 1) * BLOCK) : new_tensor(BLOCK);
    write_tensor(residents[i], host->backend, bytes + i * BLOCK);
    CHECK_TENSOR(residents[i], full->backend, bytes + i * BLOCK);
  }
}

static void check_idle_victims_go_first(const target *t, busy_with reason, bool related) {
  const target *full = limited(t, RESIDENTS * BLOCK), *host = new_host();
  uint8_t *expected = new_copy(noise(RESIDENTS * BLOCK, 1), RESIDENTS * BLOCK);
  co_tensor residents[RESIDENTS], newcomer = new_tensor_holding(host->backend, noise(BLOCK, 2), BLOCK);
  make_residents(full, host, related, expected, residents);
  co_mem copy = new_mem_holding(t->backend, noise(BLOCK, 3), BLOCK);
  co_stream stream = new_stream(full->backend);

  stall *held = begin_stall(full, stream);
  co_mem busy = new_loan(residents[0], full->backend, reason == QUEUED_READ ? CO_READ : CO_READ_WRITE);
  if (reason == QUEUED_READ) {
    OK(co_copy(copy, 0, busy, 0, BLOCK, stream));
  } else {
    OK(co_fill(busy, 0, BLOCK, "b", 1, stream));
    memset(expected, 'b', BLOCK);
  }
  OK(co_free(busy));
  co_event gate = new_event(stream);
  if (reason == PREFETCH) OK(co_tensor_prefetch(residents[0], host->backend));
  for (size_t i = 1; i < RESIDENTS; i++) OK(co_free(new_loan(residents[i], full->backend, CO_READ)));
  tensor_read *read = new_copy(&(tensor_read){residents[0], host->backend, expected}, sizeof *read);
  side_call *mover = reason == ANOTHER_THREADS_MOVE ? start_side_call(read_tensor, read) : NULL;

  CHECK_MEM_FILLED(new_mem(full->backend, BLOCK), 0, 0, BLOCK);
  CHECK(is_held_back(gate));
  CHECK_TENSOR(newcomer, full->backend, noise(BLOCK, 2));
  END_STALL(held);

  if (mover) finish_side_call(mover);
  CHECK_EQ(settled_stats(full).evicted_bytes, 0);
  if (reason == QUEUED_READ) CHECK_MEM(copy, 0, expected, BLOCK);
  for (size_t i = 0; i < RESIDENTS; i++) CHECK_TENSOR(residents[i], host->backend, expected + i * BLOCK);
}

#define TEST_IDLE_VICTIMS(what, reason)                                                                      \
  TEST(eviction_passes_over_a_tensor_with_##what) { check_idle_victims_go_first(t, reason, false); }         \
  TEST(eviction_passes_over_a_slice_with_##what) { check_idle_victims_go_first(t, reason, true); }

TEST_IDLE_VICTIMS(a_queued_write, QUEUED_WRITE)
TEST_IDLE_VICTIMS(a_queued_read, QUEUED_READ)
TEST_IDLE_VICTIMS(another_threads_move, ANOTHER_THREADS_MOVE)
TEST_IDLE_VICTIMS(a_prefetch, PREFETCH)

/* CUDA queues an eviction behind the victim's work, so there the search ends sooner. */
TEST_ON(ON_NATIVE | ON_OPENCL, eviction_finds_an_idle_tensor_behind_many_busy_ones) {
  enum { BUSY = 30 };
  const target *full = limited(t, (BUSY + 1) * BLOCK);
  co_tensor busy[BUSY], idle = new_tensor_holding(new_host()->backend, noise(BLOCK, 1), BLOCK);
  for (size_t i = 0; i < BUSY; i++) busy[i] = new_tensor_holding(full->backend, noise(BLOCK, 2), BLOCK);
  CHECK_TENSOR(idle, full->backend, noise(BLOCK, 1));
  co_stream stream = new_stream(full->backend);

  stall *held = begin_stall(full, stream);
  for (uint8_t i = 0; i < BUSY; i++) {
    co_mem loan = new_loan(busy[i], full->backend, CO_DISCARD);
    OK(co_fill(loan, 0, BLOCK, &i, 1, stream));
    OK(co_free(loan));
  }
  OK(co_free(new_loan(idle, full->backend, CO_READ)));
  new_mem(full->backend, BLOCK);
  END_STALL(held);

  CHECK_EQ(settled_stats(full).evicted_bytes, 0);
  for (size_t i = 0; i < BUSY; i++) CHECK_MEM_FILLED(new_loan(busy[i], full->backend, CO_READ), 0, i, BLOCK);
}

/* Freeing a program waits for the whole device on the library's thread, and makes no room under the limit. */
TEST_ON(ON_DRIVERS, eviction_passes_a_release_that_is_stuck) {
  const target *full = limited(t, RESIDENTS * BLOCK);
  co_tensor residents[RESIDENTS];
  make_residents(full, new_host(), false, noise(RESIDENTS * BLOCK, 1), residents);
  co_program program = new_program(t, language_of(t), source_of(t), strlen(source_of(t)), NULL);
  stall *held = begin_stall(t, new_stream(t->backend));
  OK(co_program_free(program));
  new_mem(full->backend, BLOCK);
  END_STALL(held);
}

TEST(eviction_waits_when_every_victim_is_busy) {
  const target *full = limited(t, BLOCK), *host = new_host();
  co_tensor busy = new_tensor(BLOCK);
  co_mem loan = new_loan(busy, full->backend, CO_DISCARD);
  OK(co_fill(loan, 0, BLOCK, "b", 1, new_delayed_stream(full)));
  OK(co_free(loan));
  OK(co_tensor_prefetch(busy, host->backend));
  CHECK_MEM_FILLED(new_mem(full->backend, BLOCK), 0, 0, BLOCK);
  CHECK_TENSOR(busy, host->backend, new_bytes(BLOCK, 'b'));
}
