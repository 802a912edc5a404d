/* Calls on memory that is tied to a capturing stream succeed, and leave the capture intact. */
#include "capture.h"
#include "partner.h"

/* How the memory is tied to the stream. In each case it holds SIZE bytes of 'p' once its work is done. */
typedef enum tie { LAST_WORK, RAW_USE, OWNS_EXPORT, OWNS_IMPORT, LEGACY_OWNER, RECORDED, TIES } tie;
typedef enum action {
  READ,
  READ_ON_A_STREAM,
  WRITE,
  DOWNLOAD,
  FREE_AND_REUSE,
  FREE_STREAM,
  SETTLE,
  ACTIONS
} action;

typedef struct trial {
  const target *device;
  tie tie;
  action action;
  bool is_blocking, is_on_another_thread;
  const target *t;
  co_stream captured;
  co_event earlier;
  co_mem mem;
  co_tensor tensor;
  DLManagedTensorVersioned **exported;
  producer *source;
} trial;

static void tie_memory(trial *self, void *raw) {
  const target *t = self->t;
  void *address = NULL;
  if (self->tie == OWNS_IMPORT) {
    self->source = new_producer(address = new_foreign_buffer(t, SIZE), SIZE);
    self->source->managed.dl_tensor.device.device_type = kDLCUDA;
    self->source->managed.dl_tensor.device.device_id = t->info.ordinal;
    self->tensor = new_import(&self->source->managed, t, self->captured);
  } else if (self->tie == OWNS_EXPORT || self->tie == LEGACY_OWNER) {
    self->tensor = new_tensor(SIZE);
    self->exported =
        new_export(self->tensor, t, CO_READ_WRITE, self->tie == OWNS_EXPORT ? self->captured : CO_BLOCKING);
    address = (*self->exported)->dl_tensor.data;
  }
  self->mem = self->tensor.id ? new_loan(self->tensor, t->backend, CO_READ_WRITE) : new_mem(t->backend, SIZE);
  if (self->tie == RAW_USE) address = raw_memory(t, self->mem, CO_READ_WRITE, self->captured);
  self->earlier = new_event(self->captured);
  void *stream = self->tie == LEGACY_OWNER ? NULL : raw;
  delay_foreign_stream(t, stream);
  if (address)
    foreign_queue_fill(t, stream, address, 'p', SIZE);
  else
    OK(co_fill(self->mem, 0, SIZE, "p", 1, self->captured));
}

static void free_and_reuse(const trial *self) {
  OK(co_free(self->mem));
  if (self->exported) delete_if_held(self->exported);
  OK(co_tensor_free(self->tensor));
  if (self->source) CHECK_EQ(self->source->deletions, 1);
  co_mem next = new_mem_holding(self->t->backend, noise(SIZE, 1), SIZE);
  OK(co_backend_trim(self->t->backend));
  CHECK_MEM(next, 0, noise(SIZE, 1), SIZE);
}

static void act(size_t thread, void *argument) {
  (void)thread;
  const trial *self = argument;
  co_backend backend = self->t->backend;
  note("tie %d, action %d, blocking stream %d, another thread %d", self->tie, self->action, self->is_blocking,
       self->is_on_another_thread);
  if (self->action == FREE_AND_REUSE) {
    free_and_reuse(self);
    return;
  }
  co_mem result = self->mem;
  if (self->action == READ_ON_A_STREAM || self->action == DOWNLOAD) {
    result = new_mem(self->action == DOWNLOAD ? new_host()->backend : backend, SIZE);
    OK(co_copy(result, 0, self->mem, 0, SIZE, new_stream(backend)));
  }
  if (self->action == WRITE) OK(co_fill(self->mem, 0, SIZE, "w", 1, new_stream(backend)));
  if (self->action == FREE_STREAM) OK(co_stream_free(self->captured));
  if (self->action == SETTLE) {
    OK(co_event_synchronize(self->earlier));
    OK(co_backend_synchronize(backend));
    OK(co_backend_trim(backend));
  }
  CHECK_MEM_FILLED(result, 0, self->action == WRITE ? 'w' : 'p', SIZE);
}

static void run_trial(void *argument) {
  trial *self = argument;
  const target *t = self->t = graph_target(self->device, 0);
  void *raw = self->is_blocking ? new_foreign_blocking_stream(t) : new_foreign_stream(t);
  void *theirs = new_foreign_buffer(t, SIZE);
  self->captured = adopt_stream(t, raw);
  tie_memory(self, raw);
  graph *recorded = begin_capture(t, raw);
  foreign_queue_fill(t, raw, theirs, 'g', SIZE);
  if (self->tie == RECORDED) OK(co_fill(self->mem, 0, SIZE, "r", 1, self->captured));
  if (self->is_on_another_thread)
    run_threads(1, act, self);
  else
    act(0, self);
  end_capture(recorded);

  /* The graph must hold no work of the library's but what was recorded on purpose. */
  bool is_live = self->action != FREE_AND_REUSE;
  if (is_live) OK(co_sync_in(self->mem, 0, new_bytes(SIZE, 'n'), SIZE));
  replay(recorded, raw);
  uint8_t *seen = new_bytes(SIZE, 0);
  foreign_read(t, raw, theirs, 0, seen, SIZE);
  CHECK_FILLED(seen, 'g', SIZE);
  if (is_live) CHECK_MEM_FILLED(self->mem, 0, self->tie == RECORDED ? 'r' : 'n', SIZE);
}

static void try_every_action(const target *t, tie how) {
  for (action next = 0; next < ACTIONS; next++)
    foreach (bool, is_blocking, false, true)
      foreach (bool, is_on_another_thread, true, false) {
        trial each = {.device = t, .tie = how, .action = next};
        each.is_blocking = is_blocking;
        each.is_on_another_thread = is_on_another_thread;
        run_scoped(run_trial, &each);
      }
}

TEST_ON(ON_CUDA, capture_survives_calls_on_memory_whose_last_work_is_on_its_stream) {
  try_every_action(t, LAST_WORK);
}
TEST_ON(ON_CUDA, capture_survives_calls_on_memory_in_raw_use_on_its_stream) { try_every_action(t, RAW_USE); }
TEST_ON(ON_CUDA, capture_survives_calls_on_an_export_to_its_stream) { try_every_action(t, OWNS_EXPORT); }
TEST_ON(ON_CUDA, capture_survives_calls_on_an_import_from_its_stream) { try_every_action(t, OWNS_IMPORT); }
TEST_ON(ON_CUDA, capture_survives_calls_on_an_export_to_the_legacy_stream) {
  try_every_action(t, LEGACY_OWNER);
}
TEST_ON(ON_CUDA, capture_survives_calls_on_memory_that_it_has_recorded) { try_every_action(t, RECORDED); }

TEST_ON(ON_CUDA, capture_survives_background_copies_and_evictions) {
  size_t size = scaled(8 * MIB, 512 * KIB);
  const target *small = limited(t, 2 * size), *host = new_host();
  void *raw = new_foreign_stream(t);
  co_mem device = new_mem_holding(t->backend, noise(size, 1), size),
         downloaded = new_mem(host->backend, size);
  co_stream stream = new_delayed_stream(t);
  OK(co_copy(downloaded, 0, device, 0, size, stream));
  graph *recorded = begin_capture(t, raw);
  co_tensor tensors[4];
  for (size_t i = 0; i < COUNT(tensors); i++)
    tensors[i] = new_tensor_holding(small->backend, noise(size, i), size);
  OK(co_tensor_evict(tensors[3], small->backend));
  OK(co_tensor_prefetch(tensors[0], small->backend));
  OK(co_stream_synchronize(stream));
  OK(co_backend_synchronize(small->backend));
  end_capture(recorded);
  CHECK_MEM(downloaded, 0, noise(size, 1), size);
  for (size_t i = 0; i < COUNT(tensors); i++) CHECK_TENSOR(tensors[i], host->backend, noise(size, i));
}
