/* A background copy that fails spoils its own bytes, is reported once, and stops nothing else. */
#include "faults.h"

/* Each memory has three parts, and the copy that fails goes to the middle one. */
enum { PART = 1 << 20, SIZE = 3 * PART, LAUNCHED = 256 };
enum { SOURCE_SEED = 1, OLD_SEED, NEW_SEED };

/* Copies between a device and ordinary memory, which run on the stream's thread. */
typedef struct scene {
  const fake_faults *faults;
  const char *driver_call;
  const target *device, *from, *to;
  co_mem source, destination;
  co_stream stream;
} scene;

static const uint8_t *source_bytes(void) { return noise(SIZE, SOURCE_SEED); }
static const uint8_t *old_bytes(void) { return noise(SIZE, OLD_SEED); }
static const uint8_t *fresh_bytes(void) { return noise(SIZE, NEW_SEED); }

static scene *new_scene(const target *t, bool upload) {
  scene *self = new_bytes(sizeof *self, 0);
  self->device = t;
  self->driver_call = copy_call(t, upload);
  self->from = upload ? new_host() : t;
  self->to = upload ? t : new_host();
  self->source = new_mem_holding(self->from->backend, source_bytes(), SIZE);
  self->destination = new_mem_holding(self->to->backend, old_bytes(), SIZE);
  self->stream = new_stream(t->backend);
  self->faults = new_faults(t);
  return self;
}

#define TEST_FAILURE(name)                                                                                   \
  static void name(scene *self);                                                                             \
  TEST_ON(ON_DRIVERS, failed_upload_##name) { name(new_scene(t, true)); }                                    \
  TEST_ON(ON_DRIVERS, failed_download_##name) { name(new_scene(t, false)); }                                 \
  static void name(scene *self)

/* The stream is delayed, so the next calls usually come before the failure. */
static void queue_failing_copy(scene *self, co_mem destination, size_t offset) {
  delay_stream(self->device, self->stream);
  self->faults->fail(self->driver_call, 1, false);
  OK(co_copy(destination, offset, self->source, 0, PART, self->stream));
}

static void collect_failure(scene *self) {
  FAILS(CO_ERR_DEVICE, co_stream_synchronize(self->stream));
  SAYS(self->driver_call);
}

static void spoil_middle(scene *self) {
  queue_failing_copy(self, self->destination, PART);
  collect_failure(self);
}

#define CHECK_SPOILED(mem, offset, size)                                                                     \
  (FAILS(CO_ERR_DEVICE, co_sync_out(mem, offset, new_bytes(size, 0), size)), SAYS(self->driver_call))

static void check_ends_are_intact(const scene *self) {
  CHECK_MEM(self->destination, 0, old_bytes(), PART);
  CHECK_MEM(self->destination, 2 * PART, old_bytes() + 2 * PART, PART);
}

static void check_nothing_is_left_to_report(const scene *self) {
  OK(co_stream_synchronize(self->stream));
  OK(co_event_synchronize(new_event(self->stream)));
  OK(co_backend_synchronize(self->from->backend));
  OK(co_backend_synchronize(self->to->backend));
}

TEST_FAILURE(is_reported_once_by_its_stream) {
  for (int round = 0; round < 3; round++) {
    spoil_middle(self);
    check_nothing_is_left_to_report(self);
  }
}

TEST_FAILURE(is_reported_once_by_its_backend) {
  queue_failing_copy(self, self->destination, PART);
  FAILS(CO_ERR_DEVICE, co_backend_synchronize(self->device->backend));
  SAYS(self->driver_call);
  check_nothing_is_left_to_report(self);
}

TEST_FAILURE(is_reported_once_after_its_stream_is_freed) {
  queue_failing_copy(self, self->destination, PART);
  OK(co_stream_free(self->stream));
  FAILS(CO_ERR_DEVICE, co_backend_synchronize(self->device->backend));
  OK(co_backend_synchronize(self->device->backend));
  CHECK_SPOILED(self->destination, PART, PART);
  check_ends_are_intact(self);
}

TEST_ON(ON_DRIVERS, failed_download_into_adopted_memory_is_reported_by_its_last_free) {
  scene *self = new_scene(t, false);
  foreach (bool, is_overwritten, false, true) {
    co_raw raw = {.framework = CO_NATIVE, .data = new_bytes(SIZE, 0), .size = SIZE};
    co_mem adopted, view;
    OK(co_mem_from_raw(self->to->backend, &raw, CO_BLOCKING, &adopted));
    OK(co_mem_view(adopted, 0, 1, &view));
    queue_failing_copy(self, adopted, PART);
    if (is_overwritten) OK(co_sync_in(adopted, PART, fresh_bytes(), PART));
    OK(co_free(adopted));
    CHECK_EQ(co_free(view), is_overwritten ? CO_OK : CO_ERR_DEVICE);
    FAILS(CO_ERR_STALE_HANDLE, co_free(view));
    collect_failure(self);
  }
}

TEST_FAILURE(is_reported_by_the_events_behind_it) {
  co_event before = new_event(self->stream);
  queue_failing_copy(self, self->destination, PART);
  co_event behind = new_event(self->stream);
  FAILS(CO_ERR_DEVICE, co_event_synchronize(behind));
  OK(co_event_synchronize(before));
  FAILS(CO_ERR_DEVICE, co_event_synchronize(new_event(self->stream)));
  collect_failure(self);
  check_nothing_is_left_to_report(self);
}

TEST_FAILURE(is_not_reported_by_other_streams) {
  co_stream other = new_stream(self->device->backend);
  queue_failing_copy(self, self->destination, PART);
  CHECK_SPOILED(self->destination, PART, PART);
  OK(co_copy(self->destination, 0, self->source, 0, PART, other));
  OK(co_stream_synchronize(other));
  CHECK_MEM(self->destination, 0, source_bytes(), PART);
  collect_failure(self);
}

TEST_FAILURE(spoils_only_its_own_bytes) {
  spoil_middle(self);
  check_ends_are_intact(self);
  CHECK_MEM(self->source, 0, source_bytes(), SIZE);
  CHECK_SPOILED(self->destination, PART - 1, 2);
  CHECK_SPOILED(self->destination, 2 * PART - 1, 1);
  CHECK_SPOILED(self->destination, 0, SIZE);
}

static co_status take_pointer(const target *t, co_mem mem, co_access access) {
  void *pointer;
  if (t->info.framework == CO_NATIVE) return co_mem_as_native(mem, access, &pointer);
  return (t->info.framework == CO_CUDA ? co_mem_as_cuda : co_mem_as_opencl)(mem, access, CO_BLOCKING,
                                                                            &pointer);
}

TEST_FAILURE(fails_every_kind_of_read) {
  co_kernel axpy = new_kernels(self->to).axpy;
  co_mem spoiled = new_view(self->destination, PART, PART), near = new_mem(self->to->backend, PART);
  uint8_t *host = new_bytes(PART, 0);
  co_region rows = {.extent = {16, 4, 1}, .src_pitch = {64}};
  spoil_middle(self);
  foreach (size_t, size, 4, 4 * KIB, PART) {
    CHECK_SPOILED(spoiled, 0, size);
    FAILS(CO_ERR_DEVICE, co_sync_out_batch((co_segment[]){{spoiled, 0, host, size}}, 1));
    FAILS(CO_ERR_DEVICE, co_sync_out_file(spoiled, 0, new_temp_file().fd, 0, size));
    FAILS(CO_ERR_DEVICE, co_copy(near, 0, spoiled, 0, size, CO_BLOCKING));
    FAILS(CO_ERR_DEVICE, co_copy(self->source, 0, spoiled, 0, size, CO_BLOCKING));
  }
  FAILS(CO_ERR_DEVICE, co_sync_out_strided(spoiled, host, &rows));
  FAILS(CO_ERR_DEVICE, co_copy_strided(near, spoiled, &rows, CO_BLOCKING));
  foreach (co_access, access, CO_READ, CO_READ_WRITE) {
    FAILS(CO_ERR_DEVICE, take_pointer(self->to, spoiled, access));
    FAILS(CO_ERR_DEVICE,
          LAUNCH(axpy, ITEMS(LAUNCHED), CO_BLOCKING, MEM(new_mem(self->to->backend, PART), CO_READ_WRITE),
                 MEM(spoiled, access), VALUE(uint32_t, 1)));
  }
  CHECK_SPOILED(spoiled, 0, PART);
}

TEST_FAILURE(does_not_stop_its_stream) {
  co_mem on_device = new_mem(self->device->backend, PART);
  queue_failing_copy(self, self->destination, PART);
  OK(co_copy(self->destination, 0, self->source, PART, PART, self->stream));
  OK(co_fill(on_device, 0, PART, "a", 1, self->stream));
  collect_failure(self);
  CHECK_MEM(self->destination, 0, source_bytes() + PART, PART);
  CHECK_MEM_FILLED(on_device, 0, 'a', PART);
  OK(co_copy(self->destination, 2 * PART, self->source, 0, PART, self->stream));
  OK(co_fill(on_device, 0, PART, "b", 1, self->stream));
  check_nothing_is_left_to_report(self);
  CHECK_MEM(self->destination, 2 * PART, source_bytes(), PART);
  CHECK_MEM_FILLED(on_device, 0, 'b', PART);
}

/* For a stream that may have met the failure, through bytes that its work read. */
static void drain(co_stream stream) {
  co_status status = co_stream_synchronize(stream);
  if (status != CO_ERR_DEVICE) OK(status);
  OK(co_stream_synchronize(stream));
}

/* A call that reads spoiled bytes is refused if it knows. If it was queued, its result is spoiled. */
static void check_refused_or_spoiled(const scene *self, co_status queued, co_mem result, size_t size) {
  if (queued == CO_OK)
    CHECK_SPOILED(result, 0, size);
  else
    FAILS(CO_ERR_DEVICE, queued);
}

TEST_FAILURE(spoils_what_queued_work_computes_from_it) {
  co_backend backend = self->to->backend;
  co_kernel axpy = new_kernels(self->to).axpy;
  co_stream first = new_stream(backend), second = new_stream(backend);
  co_mem spoiled = new_view(self->destination, PART, PART),
         copy = new_mem_holding(backend, old_bytes(), SIZE);
  co_mem copy_of_copy = new_mem(backend, PART), sum = new_mem(backend, PART),
         unrelated = new_mem(backend, PART);
  co_mem back = new_mem(self->from->backend, PART);
  queue_failing_copy(self, self->destination, PART);
  co_status copied = co_copy(copy, 0, spoiled, 0, PART, first);
  co_status copied_again = co_copy(copy_of_copy, 0, copy, 0, PART, second);
  co_status summed = LAUNCH(axpy, ITEMS(LAUNCHED), first, MEM(sum, CO_READ_WRITE), MEM(spoiled, CO_READ),
                            VALUE(uint32_t, 1));
  co_status copied_back = co_copy(back, 0, spoiled, 0, PART, self->stream);
  OK(co_copy(unrelated, 0, self->destination, 0, PART, first));
  collect_failure(self);
  drain(first);
  drain(second);
  /* Curing the origin cures nothing that came from it. */
  OK(co_fill(spoiled, 0, PART, "c", 1, CO_BLOCKING));

  check_refused_or_spoiled(self, copied, copy, PART);
  if (copied == CO_OK) check_refused_or_spoiled(self, copied_again, copy_of_copy, PART);
  check_refused_or_spoiled(self, summed, sum, LAUNCHED);
  check_refused_or_spoiled(self, copied_back, back, PART);
  CHECK_MEM(copy, PART, old_bytes() + PART, 2 * PART);
  CHECK_MEM(unrelated, 0, old_bytes(), PART);
}

TEST_FAILURE(does_not_spoil_what_was_read_before_it) {
  co_mem copy = new_mem(self->to->backend, PART);
  OK(co_copy(copy, 0, self->destination, PART, PART, new_delayed_stream(self->to)));
  spoil_middle(self);
  CHECK_MEM(copy, 0, old_bytes() + PART, PART);
}

typedef enum rewrite { SYNC_IN, BATCH, FILL, NEAR_COPY, FAR_COPY, DISCARDING_LAUNCH } rewrite;

/* Spoils the middle, overwrites it, and reads it back. With `early` the failure is collected last. */
static void check_cure(scene *self, rewrite way, co_stream stream, bool early) {
  co_kernel ramp = new_kernels(self->to).ramp;
  co_mem middle = new_view(self->destination, PART, PART);
  co_mem near = new_mem_holding(self->to->backend, fresh_bytes(), PART);
  uint8_t *expected = new_copy(fresh_bytes(), PART);
  note("rewrite %d, %s", way, stream.id ? "queued" : "blocking");
  queue_failing_copy(self, middle, 0);
  if (!early) collect_failure(self);
  switch (way) {
  case SYNC_IN:
    OK(co_sync_in_async(middle, 0, expected, PART, stream));
    break;
  case BATCH:
    OK(co_sync_in_batch((co_segment[]){{middle, 0, expected, 100}, {middle, 100, expected + 100, PART - 100}},
                        2));
    break;
  case FILL:
    OK(co_fill(middle, 0, PART, "f", 1, stream));
    memset(expected, 'f', PART);
    break;
  case NEAR_COPY:
    OK(co_copy(middle, 0, near, 0, PART, stream));
    break;
  case FAR_COPY:
    OK(co_copy(middle, 0, self->source, PART, PART, stream));
    memcpy(expected, source_bytes() + PART, PART);
    break;
  case DISCARDING_LAUNCH:
    OK(LAUNCH(ramp, ITEMS(PART), stream, MEM(middle, CO_DISCARD), VALUE(uint32_t, 5)));
    apply_ramp(expected, 5, PART);
  }
  CHECK_MEM(middle, 0, expected, PART);
  if (early) collect_failure(self);
  if (stream.id) OK(co_stream_synchronize(stream));
  CHECK_MEM(middle, 0, expected, PART);
  check_ends_are_intact(self);
}

static void check_every_cure(scene *self, bool early) {
  co_stream other = new_stream(self->to->backend);
  foreach (rewrite, way, SYNC_IN, BATCH, FILL, NEAR_COPY, FAR_COPY, DISCARDING_LAUNCH) {
    check_cure(self, way, CO_BLOCKING, early);
    check_cure(self, way, other, early);
    if (way == FAR_COPY || self->to == self->device) check_cure(self, way, self->stream, early);
  }
}

TEST_FAILURE(is_cured_by_a_rewrite) { check_every_cure(self, false); }
TEST_FAILURE(is_cured_by_a_rewrite_queued_behind_it) { check_every_cure(self, true); }

TEST_FAILURE(stays_with_the_bytes_that_a_rewrite_misses) {
  spoil_middle(self);
  OK(co_sync_in(self->destination, PART + 1000, fresh_bytes(), 24));
  CHECK_MEM(self->destination, PART + 1000, fresh_bytes(), 24);
  CHECK_SPOILED(self->destination, PART + 999, 1);
  CHECK_SPOILED(self->destination, PART + 1024, 1);

  co_region rows = {.extent = {16, 4, 1}, .dst_offset = PART, .dst_pitch = {64}};
  OK(co_sync_in_strided(self->destination, fresh_bytes(), &rows));
  CHECK_SPOILED(self->destination, PART + 16, 48);
  co_segment pieces[] = {{self->destination, PART + 2000, (void *)fresh_bytes(), 8},
                         {self->destination, PART + 3000, (void *)fresh_bytes(), 8}};
  OK(co_sync_in_batch(pieces, COUNT(pieces)));
  CHECK_SPOILED(self->destination, PART + 2008, 992);
}

TEST_FAILURE(is_not_inherited_with_the_block) {
  foreach (bool, early, false, true) {
    co_backend tight = limited(self->to, 2 * PART)->backend;
    co_mem doomed = new_mem(tight, 2 * PART);
    queue_failing_copy(self, doomed, 0);
    if (!early) collect_failure(self);
    OK(co_free(doomed));
    CHECK_MEM_FILLED(new_mem(tight, 2 * PART), 0, 0, 2 * PART);
    if (early) collect_failure(self);
  }
}

/* The copy covers the new memory, so the library has no need to zero it first. CO_DISCARD uncovers it. */
TEST_FAILURE(shows_no_earlier_owners_bytes) {
  const target *pool = limited(self->to, PART);
  OK(co_fill(self->source, 0, PART, "s", 1, CO_BLOCKING));
  dirty_pool(pool, PART, 0);
  co_mem mem = new_mem(pool->backend, PART);
  queue_failing_copy(self, mem, 0);
  collect_failure(self);
  CHECK_SPOILED(mem, 0, PART);
  OK(take_pointer(pool, mem, CO_DISCARD));
  uint8_t *seen = new_bytes(PART, 0);
  OK(co_sync_out(mem, 0, seen, PART));
  for (size_t i = 0; i < PART; i++) CHECK(seen[i] == 0 || seen[i] == 's');
}

static co_status read_tensor(co_tensor tensor, co_backend backend) {
  co_mem loan;
  co_status status = co_tensor_acquire(tensor, backend, CO_READ, &loan);
  if (status != CO_OK) return status;
  size_t size = info_of(own_mem(loan)).size;
  status = co_sync_out(loan, 0, new_bytes(size, 0), size);
  OK(co_free(loan));
  return status;
}

/* A tensor whose middle is spoiled, and whose only copy is on `where`. */
static co_tensor new_spoiled_tensor(scene *self, const target *where) {
  co_tensor tensor = new_tensor_holding(where->backend, old_bytes(), SIZE);
  co_mem loan = new_loan(tensor, where->backend, CO_READ_WRITE);
  queue_failing_copy(self, loan, PART);
  OK(co_free(loan));
  collect_failure(self);
  return tensor;
}

static void check_only_middle_is_spoiled(co_tensor tensor, co_backend backend) {
  FAILS(CO_ERR_DEVICE, read_tensor(new_slice(tensor, PART, 2 * PART), backend));
  CHECK_TENSOR(new_slice(tensor, 0, PART), backend, old_bytes());
  CHECK_TENSOR(new_slice(tensor, 2 * PART, SIZE), backend, old_bytes() + 2 * PART);
  FAILS(CO_ERR_DEVICE, read_tensor(tensor, backend));
}

static void check_discard_cures(scene *self, co_tensor tensor) {
  uint8_t *expected = new_copy(old_bytes(), SIZE);
  memcpy(expected + PART, fresh_bytes(), PART);
  write_tensor(new_slice(tensor, PART, 2 * PART), self->from->backend, fresh_bytes());
  CHECK_TENSOR(tensor, self->to->backend, expected);
  CHECK_TENSOR(tensor, self->from->backend, expected);
}

TEST_FAILURE(spoils_a_tensors_bytes_on_every_backend) {
  co_tensor tensor = new_spoiled_tensor(self, self->to);
  check_only_middle_is_spoiled(tensor, self->to->backend);
  check_only_middle_is_spoiled(tensor, self->from->backend);
  check_discard_cures(self, tensor);
}

TEST_FAILURE(stays_with_a_tensor_that_is_evicted) {
  const target *tight = limited(self->to, 4 * PART);
  co_tensor tensor = new_spoiled_tensor(self, tight);
  CHECK_MEM_FILLED(new_mem(tight->backend, 4 * PART), 0, 0, 4 * PART);
  check_only_middle_is_spoiled(tensor, self->from->backend);
  check_discard_cures(self, tensor);
}

/* A move only copies, so after its failure the bytes are still where they were. */
TEST_FAILURE(of_a_prefetch_loses_nothing) {
  co_tensor tensor = new_tensor_holding(self->from->backend, source_bytes(), SIZE);
  self->faults->fail(self->driver_call, 1, false);
  co_status outcomes[3];
  outcomes[0] = co_tensor_prefetch(tensor, self->to->backend);
  outcomes[1] = co_backend_synchronize(self->to->backend);
  outcomes[2] = co_backend_synchronize(self->from->backend);
  for (size_t i = 0; i < COUNT(outcomes); i++)
    if (outcomes[i] != CO_ERR_DEVICE) OK(outcomes[i]);
  CHECK(self->faults->failed_call());
  CHECK_TENSOR(tensor, self->to->backend, source_bytes());
  check_nothing_is_left_to_report(self);
}
