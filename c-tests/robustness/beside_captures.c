/* No call and no thread of the library harms the program's graph capture. */
#include "captures.h"
#include "children.h"
#include "process.h"
#include "scene.h"
#include "stall.h"

#include <fake_cuda.h>
#include <stdatomic.h>
#include <stdlib.h>

enum { SIZE = 4096, LARGE = 16 * MIB };

static void check_capture(stage *on) {
  note("after %s", on->latest_call);
  CHECK_EQ(capture_status(on->hook_data), CAPTURE_ACTIVE);
  CHECK_EQ(set_capture_mode(GLOBAL_MODE), GLOBAL_MODE);
}

static void play_beside(const target *t, void *capturing) {
  play_all(t, &(stage){.after_each_call = check_capture, .hook_data = capturing});
}

TEST_ON(ON_CUDA, calls_spare_a_capture_on_their_own_thread) {
  make_current(raw_context(t));
  foreach (unsigned, flags, NON_BLOCKING_STREAM, BLOCKING_STREAM) {
    void *stream = new_driver_stream(flags);
    open_capture(stream, GLOBAL_MODE);
    play_beside(t, stream);
    close_empty_capture(stream);
  }
}

typedef struct neighbours {
  const target *t;
  void *capturing;
  atomic_bool has_ended;
} neighbours;

static void play_on_this_thread(size_t index, void *argument) {
  (void)index;
  const neighbours *self = argument;
  play_beside(self->t, self->capturing);
}

TEST_ON(ON_CUDA, calls_spare_another_threads_capture) {
  make_current(raw_context(t));
  foreach (unsigned, flags, NON_BLOCKING_STREAM, BLOCKING_STREAM) {
    void *stream = new_driver_stream(flags);
    open_capture(stream, GLOBAL_MODE);
    run_threads(1, play_on_this_thread, &(neighbours){.t = t, .capturing = stream});
    close_empty_capture(stream);
  }
}

static void start_use_and_stop(void *device) {
  const target *t = own_target(device);
  CHECK_MEM(new_mem_holding(t->backend, noise(LARGE, 1), LARGE), 0, noise(LARGE, 1), LARGE);
}

SCOPED_CHILD(live_within_a_capture) {
  void *context;
  CHECK_EQ(CU(cuInit)(0), 0);
  CHECK_EQ(CU(cuDevicePrimaryCtxRetain)(&context, atoi(getenv("ORDINAL"))), 0);
  make_current(context);
  void *stream = new_driver_stream(NON_BLOCKING_STREAM);
  open_capture(stream, GLOBAL_MODE);
  run_scoped(start_use_and_stop, device);
  close_empty_capture(stream);
}

TEST_ON(ON_CUDA, first_and_last_calls_spare_a_capture) {
  run_silent_child("live_within_a_capture", t,
                   ENVIRONMENT(new_text("ORDINAL=%u", (unsigned)t->info.ordinal)));
}

TEST_ON(ON_CUDA, calls_keep_the_threads_capture_mode) {
  co_mem mem = new_mem(t->backend, SIZE);
  foreach (int, mode, THREAD_LOCAL_MODE, RELAXED_MODE) {
    set_capture_mode(mode);
    CHECK_MEM_FILLED(mem, 0, 0, SIZE);
    CHECK_EQ(set_capture_mode(GLOBAL_MODE), mode);
  }
}

TEST_ON(ON_CUDA, background_copies_spare_a_capture) {
  make_current(raw_context(t));
  void *capturing = new_driver_stream(NON_BLOCKING_STREAM);
  uint8_t *bytes = new_bytes(LARGE, 0);
  co_mem host = new_adopted(t->backend, bytes, LARGE, 0), back = new_mem(t->backend, LARGE);
  co_mem mem = new_mem_holding(t->backend, noise(LARGE, 1), LARGE);
  co_stream stream = new_stream(t->backend);
  stall *held = begin_stall(t, stream);
  OK(co_copy(host, 0, mem, 0, LARGE, stream));
  OK(co_copy(back, 0, host, 0, LARGE, stream));
  open_capture(capturing, GLOBAL_MODE);
  END_STALL(held);
  co_status status = co_stream_synchronize(stream);
  close_empty_capture(capturing);
  OK(status);
  CHECK_MEM(back, 0, noise(LARGE, 1), LARGE);
}

static co_stream borrow(const target *t, void *raw) {
  co_stream stream;
  OK(co_stream_from_raw(t->backend, raw, &stream));
  return own_stream(stream);
}

/* The program's own work leaves the library no event from before the capture. */
static void read_work_from_before_a_capture(const target *t, co_stream writer, void *capturing) {
  co_mem mem = new_mem(t->backend, SIZE), copy = new_mem(t->backend, SIZE);
  void *raw_writer = writer.id ? raw_stream(writer) : NULL;
  foreach (co_stream, reader, CO_BLOCKING, new_stream(t->backend)) {
    uint8_t byte = reader.id ? 1 : 2;
    if (writer.id) delay_stream(t, writer);
    foreign_queue_fill(t, raw_writer, raw_memory(t, mem, CO_READ_WRITE, writer), byte, SIZE);
    open_capture(capturing, GLOBAL_MODE);
    OK(co_copy(copy, 0, mem, 0, SIZE, reader));
    CHECK_MEM_FILLED(copy, 0, byte, SIZE);
    close_empty_capture(capturing);
  }
}

TEST_ON(ON_CUDA, work_from_before_a_capture_is_waited_for) {
  make_current(raw_context(t));
  void *foreign = new_driver_stream(NON_BLOCKING_STREAM), *blocking = new_driver_stream(BLOCKING_STREAM);
  co_stream own = new_stream(t->backend);
  read_work_from_before_a_capture(t, own, raw_stream(own));
  read_work_from_before_a_capture(t, borrow(t, foreign), foreign);
  read_work_from_before_a_capture(t, CO_BLOCKING, blocking);
}

TEST_ON(ON_CUDA, work_from_before_a_capture_is_waited_for_on_a_full_device) {
  faults_of(t);
  make_current(raw_context(t));
  void *foreign = new_driver_stream(NON_BLOCKING_STREAM);
  co_stream stream = borrow(t, foreign);
  co_mem mem = new_mem(t->backend, SIZE);
  CHECK_MEM_FILLED(mem, 0, 0, SIZE);
  size_t room, total;
  CHECK_EQ(CU(cuMemGetInfo_v2)(&room, &total), 0);
  new_foreign_buffer(t, room);
  foreach (uint8_t, byte, 1, 2, 3) {
    foreign_queue_fill(t, foreign, raw_memory(t, mem, CO_READ_WRITE, stream), byte, SIZE);
    open_capture(foreign, GLOBAL_MODE);
    CHECK_MEM_FILLED(mem, 0, byte, SIZE);
    close_empty_capture(foreign);
  }
}

TEST_ON(ON_CUDA, capturing_stream_can_be_borrowed_and_given_back) {
  make_current(raw_context(t));
  void *foreign = new_driver_stream(NON_BLOCKING_STREAM);
  open_capture(foreign, GLOBAL_MODE);
  co_stream stream = borrow(t, foreign);
  FAILS(CO_ERR_UNSUPPORTED, co_event_record(stream, &(co_event){0}));
  SAYS("captur");
  OK(co_stream_free(stream));
  close_empty_capture(foreign);
}

static void note_end(void *argument) { ((neighbours *)argument)->has_ended = true; }

static void capture_or_synchronize(size_t index, void *argument) {
  neighbours *self = argument;
  defer(note_end, self);
  make_current(raw_context(self->t));
  for (size_t round = 0; index == 0 && round < scaled(5000, 200); round++)
    OK(co_backend_synchronize(self->t->backend));
  while (index == 1 && !self->has_ended) {
    open_capture(self->capturing, GLOBAL_MODE);
    /* NVIDIA's driver crashes, with no library in between, if a capture begins and ends around one
     * cuEventRecord on its stream. Real captures last longer. */
    if (!fake_cuda_find()) pause_for(0.005);
    close_empty_capture(self->capturing);
    if (!fake_cuda_find()) pause_for(0.0001);
  }
}

TEST_ON(ON_CUDA, capture_may_begin_on_a_known_stream_at_any_moment) {
  run_threads(2, capture_or_synchronize,
              &(neighbours){.t = t, .capturing = raw_stream(new_stream(t->backend))});
}
