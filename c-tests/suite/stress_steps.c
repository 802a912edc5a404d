#include "dlpack_abi.h"
#include "stress.h"

#include <inttypes.h>

typedef struct worker {
  stress *shared;
  size_t thread;
  rng random;
} worker;

static size_t pick(worker *self, size_t bound) { return random_below(&self->random, bound); }
static device *pick_device(worker *self) {
  return &self->shared->devices[pick(self, self->shared->device_count)];
}
static shared_tensor *pick_tensor(worker *self) { return &self->shared->tensors[pick(self, TENSORS)]; }
static uint8_t *own_row(worker *self, shared_tensor *tensor) {
  return tensor->expected + self->thread * row_size();
}

static co_stream pick_stream(worker *self, device *where) {
  return pick(self, 4) ? (co_stream){where->streams[pick(self, STREAMS)]} : CO_BLOCKING;
}

/* Returns false if another thread had freed one of the call's handles, which must then have changed nothing.
 */
#define WON_RACE(self, ...) won_race(self, __LINE__, #__VA_ARGS__, __VA_ARGS__)
static bool won_race(worker *self, int line, const char *call, co_status status) {
  if (status == CO_ERR_STALE_HANDLE)
    self->shared->lost_races++;
  else
    check_status(__FILE__, line, call, status, CO_OK);
  return status == CO_OK;
}

/* Returns what the slot held, and leaves `replacement` there unless that is null. */
static buffer visit_slot(worker *self, const buffer *replacement) {
  slot *chosen = &self->shared->slots[pick(self, SLOTS)];
  pthread_mutex_lock(&chosen->lock);
  buffer held = chosen->buffer;
  if (replacement) chosen->buffer = *replacement;
  pthread_mutex_unlock(&chosen->lock);
  return held;
}

static buffer allocate(worker *self, size_t size, uint64_t seed) {
  buffer fresh = {.size = size, .seed = seed, .device = pick_device(self), .pinned = pick(self, 5) == 0};
  uint32_t flags = (fresh.pinned ? CO_MEM_PINNED : 0) | (pick(self, 2) ? CO_MEM_UNINITIALIZED : 0);
  OK(co_alloc_with(fresh.device->roomy->backend, size, flags, &fresh.mem));
  return fresh;
}

static void publish(worker *self, buffer fresh) { OK(co_free(visit_slot(self, &fresh).mem)); }

static void upload_buffer(worker *self) {
  size_t size = random_size(&self->random, pick(self, 20) ? 2 * row_size() : 48 * row_size());
  buffer fresh = allocate(self, size, random_bits(&self->random));
  while (!WON_RACE(
      self, co_sync_in_async(fresh.mem, 0, noise(size, fresh.seed), size, pick_stream(self, fresh.device))))
    continue;
  publish(self, fresh);
}

static void copy_buffer(worker *self) {
  buffer source = visit_slot(self, NULL);
  if (!source.mem.id) return;
  buffer fresh = allocate(self, source.size, source.seed);
  co_stream stream = pick_stream(self, pick(self, 2) ? source.device : fresh.device);
  if (WON_RACE(self, co_copy(fresh.mem, 0, source.mem, 0, source.size, stream)))
    publish(self, fresh);
  else
    OK(co_free(fresh.mem));
}

static void read_buffer(worker *self) {
  buffer source = visit_slot(self, NULL);
  if (!source.mem.id) return;
  size_t offset = pick(self, 2) * pick(self, source.size), size = source.size - offset;
  co_mem view;
  if (WON_RACE(self, co_mem_view(source.mem, offset, size, &view)))
    CHECK_MEM(own_mem(view), 0, noise(source.size, source.seed) + offset, size);
}

static void allocate_zeros_among_tensors(worker *self) {
  size_t size = random_size(&self->random, row_size());
  device *where = pick_device(self);
  co_mem mem = new_mem(where->cramped->backend, size);
  CHECK_MEM_FILLED(mem, 0, 0, size);
  WON_RACE(self, co_fill(mem, 0, size, "\xee", 1, pick_stream(self, where)));
}

static void launch_on_rows(worker *self) {
  shared_tensor *y = pick_tensor(self), *x = pick_tensor(self);
  device *where = pick_device(self);
  uint32_t factor = 2 * pick(self, 128);
  co_grid grid = {.global = {scaled(row_size(), 256)}, .local = {64}};
  if (WON_RACE(self, LAUNCH(where->axpy, &grid, pick_stream(self, where),
                            TENSOR(y->rows[self->thread], CO_READ_WRITE),
                            TENSOR(x->rows[self->thread], CO_READ), VALUE(uint32_t, factor))))
    apply_axpy(own_row(self, y), own_row(self, x), factor, grid.global[0]);
}

static void copy_buffer_into_row(worker *self) {
  buffer source = visit_slot(self, NULL);
  if (!source.mem.id) return;
  shared_tensor *tensor = pick_tensor(self);
  device *where = pick_device(self);
  size_t size = MIN(source.size, row_size()), offset = pick(self, row_size() - size + 1);
  co_mem loan = new_loan(tensor->rows[self->thread], where->cramped->backend, CO_READ_WRITE);
  if (WON_RACE(self, co_copy(loan, offset, source.mem, 0, size, pick_stream(self, where))))
    memcpy(own_row(self, tensor) + offset, noise(source.size, source.seed), size);
}

static void read_row(worker *self) {
  shared_tensor *tensor = pick_tensor(self);
  CHECK_TENSOR(tensor->rows[self->thread], pick_device(self)->cramped->backend, own_row(self, tensor));
}

typedef struct imported_array {
  DLManagedTensorVersioned managed;
  int64_t size;
  atomic_int deletions;
} imported_array;

static void count_deletion(DLManagedTensorVersioned *managed) { ((imported_array *)managed)->deletions++; }

/* Other threads evict and report meanwhile, which must delay neither the write-back nor the deleter. */
static void launch_on_import(worker *self) {
  size_t size = row_size();
  uint8_t *bytes = new_copy(noise(size, 0), size), *expected = new_copy(bytes, size);
  imported_array *array = new_bytes(sizeof *array, 0);
  array->size = size;
  array->managed = (DLManagedTensorVersioned){
      .version = {1, 0},
      .deleter = count_deletion,
      .dl_tensor = {bytes, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &array->size, NULL, 0}};
  co_tensor y;
  OK(co_tensor_from_dlpack(&array->managed, self->shared->host, CO_BLOCKING, &y));
  own_tensor(y);
  bool is_live = pick(self, 3) > 0;
  if (!is_live) OK(co_tensor_advise(y, CO_ADVICE_EXCLUSIVE));

  shared_tensor *x = pick_tensor(self);
  co_grid grid = {.global = {scaled(size, 256)}, .local = {64}};
  for (int round = 0; round < 3; round++) {
    device *where = pick_device(self);
    if (WON_RACE(self, LAUNCH(where->axpy, &grid, pick_stream(self, where), TENSOR(y, CO_READ_WRITE),
                              TENSOR(x->rows[self->thread], CO_READ), VALUE(uint32_t, 3))))
      apply_axpy(expected, own_row(self, x), 3, grid.global[0]);
    if (!is_live) continue;
    CHECK_BYTES(bytes, expected, size);
    memcpy(expected, noise(size, random_bits(&self->random)), size);
    memcpy(bytes, expected, size);
  }
  OK(co_tensor_free(y));
  CHECK_EQ(array->deletions, 1);
  CHECK_BYTES(bytes, expected, size);
}

static void drop_export(void *managed) { ((DLManagedTensorVersioned *)managed)->deleter(managed); }

/* The consumer reads and writes right after each queued copy, with no wait. */
static void copy_with_exported_row(worker *self) {
  shared_tensor *tensor = pick_tensor(self);
  co_tensor row = tensor->rows[self->thread];
  size_t size = row_size();
  DLManagedTensorVersioned *managed;
  OK(co_tensor_to_dlpack(row, self->shared->host, CO_READ_WRITE, CO_BLOCKING, &managed));
  defer(drop_export, managed);
  uint8_t *bytes = managed->dl_tensor.data;
  CHECK_BYTES(bytes, own_row(self, tensor), size);

  co_mem loan = new_loan(row, self->shared->host, CO_READ_WRITE);
  device *where = pick_device(self);
  co_mem saved = new_mem(where->roomy->backend, size);
  memcpy(own_row(self, tensor), noise(size, random_bits(&self->random)), size);
  memcpy(bytes, own_row(self, tensor), size);
  while (!WON_RACE(self, co_copy(saved, 0, loan, 0, size, pick_stream(self, where)))) continue;
  memset(bytes, 0xee, size);
  while (!WON_RACE(self, co_copy(loan, 0, saved, 0, size, pick_stream(self, where)))) continue;
  CHECK_BYTES(bytes, own_row(self, tensor), size);
}

/* Any thread's row, or all of them, so this is refused whenever a loan is in the way. */
static void move_other_rows(worker *self) {
  shared_tensor *tensor = pick_tensor(self);
  co_tensor row = tensor->rows[pick(self, THREADS)];
  co_backend backend = pick_device(self)->cramped->backend;
  co_status status = pick(self, 2) ? co_tensor_prefetch(row, backend)
                                   : co_tensor_evict(pick(self, 8) ? row : tensor->whole, backend);
  if (status != CO_ERR_BUSY) OK(status);
}

static void disturb_device(worker *self) {
  device *where = pick_device(self);
  co_stream stream = {where->streams[pick(self, STREAMS)]};
  co_event event;
  switch (pick(self, 8)) {
  case 0:
    OK(co_backend_trim((pick(self, 2) ? where->roomy : where->cramped)->backend));
    break;
  case 1:
    OK(co_backend_report(where->roomy->backend, NULL, 0, &(size_t){0}));
    break;
  case 2:
  case 3:
    OK(co_stream_new(where->roomy->backend, &stream));
    OK(co_stream_free((co_stream){atomic_exchange(&where->streams[pick(self, STREAMS)], stream.id)}));
    break;
  case 4:
    CHECK_LE(stats_of(where->cramped->backend).reserved_bytes, cramped_limit());
    break;
  default:
    if (WON_RACE(self, co_event_record(stream, &event))) OK(co_event_synchronize(own_event(event)));
  }
}

static void take_step(void *argument) {
  static void (*const steps[])(worker *) = {upload_buffer,
                                            upload_buffer,
                                            copy_buffer,
                                            copy_buffer,
                                            read_buffer,
                                            read_buffer,
                                            allocate_zeros_among_tensors,
                                            launch_on_rows,
                                            launch_on_rows,
                                            copy_buffer_into_row,
                                            read_row,
                                            launch_on_import,
                                            copy_with_exported_row,
                                            move_other_rows,
                                            disturb_device};
  worker *self = argument;
  size_t chosen = pick(self, COUNT(steps));
  note("seed %" PRIu64 ", round %zu, thread %zu, kind of step %zu", options.seed, self->shared->round,
       self->thread, chosen);
  steps[chosen](self);
  self->shared->steps++;
}

void run_stress_steps(size_t thread, void *shared) {
  worker self = {shared, thread, {options.seed << 40 ^ ((stress *)shared)->round << 8 ^ thread}};
  self.random.state = random_bits(&self.random);
  for (size_t step = 0; step < scaled(100, 15); step++) run_scoped(take_step, &self);
}
