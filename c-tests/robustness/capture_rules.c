/* The driver's own rules of graph capture. These pass on a real driver too, so the fake agrees with it. */
#include "captures.h"
#include "children.h"
#include "process.h"

#include <fake_cuda.h>
#include <stdatomic.h>
#include <string.h>

enum { SIZE = 256, INVALID_VALUE = 1 };
enum { UNSUPPORTED = 900, INVALIDATED = 901, UNJOINED = 904, ISOLATION, IMPLICIT, CAPTURED_EVENT };

static void destroy_event(void *event) { CHECK_EQ(CU(cuEventDestroy_v2)(event), 0); }

static void *event_on(void *stream) {
  enum { DISABLE_TIMING = 2 };
  void *event;
  CHECK_EQ(CU(cuEventCreate)(&event, DISABLE_TIMING), 0);
  defer(destroy_event, event);
  CHECK_EQ(CU(cuEventRecord)(event, stream), 0);
  return event;
}

/* A new stream in the target's context, which becomes current. */
static void *enter_with_stream(const target *t, unsigned flags) {
  make_current(raw_context(t));
  return new_driver_stream(flags);
}

typedef struct attempt {
  void *context, *other_stream, *event, *buffer;
  enum { ALLOCATE, SYNCHRONIZE_STREAM, QUERY_EVENT } call;
  int thread_mode, result;
} attempt;

static void make_unsafe_call(size_t index, void *argument) {
  (void)index;
  attempt *self = argument;
  make_current(self->context);
  int earlier = set_capture_mode(self->thread_mode);
  if (self->call == ALLOCATE) self->result = CU(cuMemAlloc_v2)(&self->buffer, SIZE);
  if (self->call == SYNCHRONIZE_STREAM) self->result = CU(cuStreamSynchronize)(self->other_stream);
  if (self->call == QUERY_EVENT) self->result = CU(cuEventQuery)(self->event);
  set_capture_mode(earlier);
}

static void check_unsafe_call(attempt self, void *stream, int capture_mode, bool is_same_thread) {
  note("call %d in mode %d, capture in mode %d, same thread %d", self.call, self.thread_mode, capture_mode,
       is_same_thread);
  bool is_harmful = is_same_thread ? capture_mode != RELAXED_MODE && self.thread_mode != RELAXED_MODE
                                   : capture_mode == GLOBAL_MODE && self.thread_mode == GLOBAL_MODE;
  open_capture(stream, capture_mode);
  if (is_same_thread)
    make_unsafe_call(0, &self);
  else
    run_threads(1, make_unsafe_call, &self);
  CHECK_EQ(capture_status(stream), is_harmful ? CAPTURE_INVALID : CAPTURE_ACTIVE);
  CHECK_EQ(close_capture(stream), is_harmful ? INVALIDATED : 0);
  CHECK_EQ(self.result, is_harmful ? UNSUPPORTED : 0);
  if (self.call == ALLOCATE && !is_harmful) CHECK_EQ(CU(cuMemFree_v2)(self.buffer), 0);
}

TEST_ON(ON_CUDA, capture_rule_modes_decide_whom_an_unsafe_call_harms) {
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM);
  attempt self = {.context = raw_context(t), .other_stream = new_driver_stream(NON_BLOCKING_STREAM)};
  self.event = event_on(self.other_stream);
  CHECK_EQ(CU(cuEventSynchronize)(self.event), 0);
  for (self.call = ALLOCATE; self.call <= QUERY_EVENT; self.call++)
    for (self.thread_mode = GLOBAL_MODE; self.thread_mode <= RELAXED_MODE; self.thread_mode++)
      foreach (int, capture_mode, GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE)
        foreach (bool, is_same_thread, true, false)
          check_unsafe_call(self, stream, capture_mode, is_same_thread);
}

#define CHECK_INVALIDATES(stream, call, code)                                                                \
  (open_capture(stream, RELAXED_MODE), CHECK_EQ(call, code), CHECK_EQ(close_capture(stream), INVALIDATED))

TEST_ON(ON_CUDA, capture_rule_conflicts_invalidate_in_any_mode) {
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM);
  void *outside = event_on(new_driver_stream(NON_BLOCKING_STREAM));
  CHECK_INVALIDATES(stream, CU(cuStreamQuery)(stream), UNSUPPORTED);
  CHECK_INVALIDATES(stream, CU(cuStreamSynchronize)(stream), UNSUPPORTED);
  CHECK_INVALIDATES(stream, CU(cuCtxSynchronize)(), UNSUPPORTED);
  CHECK_INVALIDATES(stream, CU(cuStreamWaitEvent)(stream, outside, 0), ISOLATION);
  CHECK_INVALIDATES(stream, CU(cuEventQuery)(event_on(stream)), CAPTURED_EVENT);
}

TEST_ON(ON_CUDA, capture_rule_events_belong_to_where_they_were_last_recorded) {
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM), *other = new_driver_stream(NON_BLOCKING_STREAM);
  void *before = event_on(stream);
  open_capture(stream, RELAXED_MODE);
  void *captured = event_on(stream);
  CHECK_EQ(CU(cuEventSynchronize)(before), 0);
  CHECK_EQ(CU(cuStreamWaitEvent)(other, before, 0), 0);
  close_empty_capture(stream);
  CHECK_EQ(CU(cuEventQuery)(captured), INVALID_VALUE);
  CHECK_EQ(CU(cuEventSynchronize)(captured), INVALID_VALUE);
  CHECK_EQ(CU(cuStreamWaitEvent)(other, captured, 0), INVALID_VALUE);
  CHECK_EQ(CU(cuEventRecord)(captured, stream), 0);
  CHECK_EQ(CU(cuEventSynchronize)(captured), 0);
}

TEST_ON(ON_CUDA, capture_rule_only_a_blocking_stream_bars_the_legacy_one) {
  void *blocking = enter_with_stream(t, BLOCKING_STREAM), *apart = new_driver_stream(NON_BLOCKING_STREAM);
  void *buffer = new_foreign_buffer(t, SIZE);
  open_capture(apart, RELAXED_MODE);
  CHECK_EQ(capture_status(NULL), NOT_CAPTURING);
  CHECK_EQ(CU(cuEventSynchronize)(event_on(NULL)), 0);
  close_empty_capture(apart);
  open_capture(blocking, RELAXED_MODE);
  CHECK_EQ(CU(cuStreamIsCapturing)(NULL, &(int){0}), IMPLICIT);
  close_empty_capture(blocking);
  CHECK_INVALIDATES(blocking, CU(cuMemsetD8Async)(buffer, 0, SIZE, NULL), IMPLICIT);
}

TEST_ON(ON_CUDA, capture_rule_a_stream_that_joins_must_be_joined_back) {
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM), *side = new_driver_stream(NON_BLOCKING_STREAM);
  void *buffer = new_foreign_buffer(t, SIZE);
  foreach (bool, joins_back, true, false) {
    open_capture(stream, GLOBAL_MODE);
    CHECK_EQ(CU(cuStreamWaitEvent)(side, event_on(stream), 0), 0);
    CHECK_EQ(capture_status(side), CAPTURE_ACTIVE);
    foreign_queue_fill(t, side, buffer, 1, SIZE);
    if (joins_back) CHECK_EQ(CU(cuStreamWaitEvent)(stream, event_on(side), 0), 0);
    CHECK_EQ(close_capture(stream), joins_back ? 0 : UNJOINED);
  }
}

static void free_pinned(void *bytes) { CHECK_EQ(CU(cuMemFreeHost)(bytes), 0); }

static uint8_t *new_pinned(uint8_t byte) {
  void **bytes = new_bytes(sizeof *bytes, 0);
  CHECK_EQ(CU(cuMemHostAlloc)(bytes, SIZE, 0), 0);
  defer(free_pinned, *bytes);
  return memset(*bytes, byte, SIZE);
}

TEST_ON(ON_CUDA, capture_rule_a_free_waits_for_earlier_work_and_harms_nothing) {
  foreach (unsigned, flags, BLOCKING_STREAM, NON_BLOCKING_STREAM) {
    void *stream = enter_with_stream(t, flags), *buffer;
    uint8_t *pinned = new_pinned(0);
    CHECK_EQ(CU(cuMemAlloc_v2)(&buffer, SIZE), 0);
    foreign_queue_fill(t, stream, pinned, 7, SIZE);
    open_capture(stream, RELAXED_MODE);
    CHECK_EQ(CU(cuMemFree_v2)(buffer), 0);
    CHECK_FILLED(pinned, 7, SIZE);
    close_empty_capture(stream);
  }
}

/* Ends the capture, and keeps only an executable. */
static void *instantiate(void *stream, size_t expected_nodes) {
  void *graph, *executable;
  size_t nodes;
  CHECK_EQ(CU(cuStreamEndCapture)(stream, &graph), 0);
  CHECK_EQ(CU(cuGraphGetNodes)(graph, NULL, &nodes), 0);
  CHECK_EQ(nodes, expected_nodes);
  CHECK_EQ(CU(cuGraphInstantiateWithFlags)(&executable, graph, 0), 0);
  CHECK_EQ(CU(cuGraphDestroy)(graph), 0);
  return executable;
}

TEST_ON(ON_CUDA, capture_rule_work_runs_at_each_replay_and_not_before) {
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM), *other = new_driver_stream(NON_BLOCKING_STREAM);
  uint8_t *source = new_pinned(1), *copy = new_pinned(0);
  open_capture(stream, GLOBAL_MODE);
  CHECK_EQ(CU(cuMemcpyDtoDAsync_v2)(copy, source, SIZE, stream), 0);
  foreign_queue_fill(t, stream, source, 2, SIZE);
  void *executable = instantiate(stream, 2);
  foreign_finish(t, stream);
  CHECK_FILLED(copy, 0, SIZE);
  foreach (uint8_t, expected, 1, 2) {
    CHECK_EQ(CU(cuGraphLaunch)(executable, other), 0);
    foreign_finish(t, other);
    CHECK_FILLED(copy, expected, SIZE);
  }
  CHECK_EQ(CU(cuGraphExecDestroy)(executable), 0);
}

static void count_call(void *count) { atomic_fetch_add((atomic_int *)count, 1); }

static void keep_in_graph(void *stream, void (*destroy)(void *), void *data) {
  enum { NO_DESTRUCTOR_SYNC = 1, MOVE = 1 };
  void *graph, *object;
  CHECK_EQ(CU(cuStreamGetCaptureInfo_v2)(stream, &(int){0}, NULL, &graph, NULL, NULL), 0);
  CHECK_EQ(CU(cuUserObjectCreate)(&object, data, destroy, 1, NO_DESTRUCTOR_SYNC), 0);
  CHECK_EQ(CU(cuGraphRetainUserObject)(graph, object, 1, MOVE), 0);
}

TEST_ON(ON_CUDA, capture_rule_a_user_object_lives_as_long_as_an_executable) {
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM);
  void *buffer = new_foreign_buffer(t, SIZE);
  atomic_int *destroyed = new_bytes(sizeof *destroyed, 0);
  open_capture(stream, GLOBAL_MODE);
  keep_in_graph(stream, count_call, destroyed);
  foreign_queue_fill(t, stream, buffer, 1, SIZE);
  void *executable = instantiate(stream, 1);
  CHECK_EQ(CU(cuGraphLaunch)(executable, stream), 0);
  foreign_finish(t, stream);
  if (fake_cuda_find()) fake_cuda_find()->wait_for_destructors();
  CHECK_EQ(*destroyed, 0);
  CHECK_EQ(CU(cuGraphExecDestroy)(executable), 0);
  while (*destroyed == 0) pause_for(0.001);
  CHECK_EQ(*destroyed, 1);
}

static void call_the_driver(void *context) { CU(cuCtxGetCurrent)(&context); }

SCOPED_CHILD(misuse_a_graph) {
  const target *t = own_target(device);
  void *stream = enter_with_stream(t, NON_BLOCKING_STREAM), *buffer;
  CHECK_EQ(CU(cuMemAlloc_v2)(&buffer, SIZE), 0);
  open_capture(stream, GLOBAL_MODE);
  CHECK(CU(cuMemcpyDtoHAsync_v2)(new_bytes(SIZE, 0), buffer, SIZE, stream) != 0);
  CHECK_EQ(close_capture(stream), INVALIDATED);
  open_capture(stream, GLOBAL_MODE);
  keep_in_graph(stream, call_the_driver, NULL);
  foreign_queue_fill(t, stream, buffer, 1, SIZE);
  void *executable = instantiate(stream, 1);
  CHECK_EQ(CU(cuMemFree_v2)(buffer), 0);
  CHECK_EQ(CU(cuGraphLaunch)(executable, stream), 0);
  CHECK_EQ(CU(cuGraphExecDestroy)(executable), 0);
  fake_cuda_find()->wait_for_destructors();
  CHECK_EQ(faults_of(t)->violations(), 1); /* the replay has yet to run, and holds the object */
  foreign_finish(t, stream);
  fake_cuda_find()->wait_for_destructors();
  CHECK_EQ(faults_of(t)->violations(), 3);
}

TEST_ON(ON_CUDA, fake_driver_reports_misuse_of_graphs) {
  faults_of(t);
  child_result result = run_child("misuse_a_graph", t, NULL);
  CHECK_EQ(result.status, 0);
  foreach (const char *, report, "pageable memory", "its memory was freed", "destructor must not call")
    CHECK_CONTAINS(result.err, report);
}
