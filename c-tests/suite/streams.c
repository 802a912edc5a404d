/* Streams, events, and work that must not wait. */
#include "suite.h"

enum { SIZE = 64 * 1024 };

TEST(event_is_done_only_after_the_work_before_it) {
  co_stream stream = new_stream(t->backend);
  co_event before = new_event(stream);
  OK(co_event_synchronize(before));
  stall *held = begin_stall(t, stream);
  co_event after = new_event(stream);
  for (int poll = 0; poll < 5; poll++) CHECK(is_done(before) && !is_done(after));
  END_STALL(held);
  while (!is_done(after)) pause_for(0.001);
}

static void wait_by_stream(const target *t, co_stream stream) {
  (void)t;
  OK(co_stream_synchronize(stream));
}

static void wait_by_backend(const target *t, co_stream stream) {
  OK(co_stream_free(stream));
  OK(co_backend_synchronize(t->backend));
}

static void wait_by_event(const target *t, co_stream stream) {
  (void)t;
  co_event event = new_event(stream);
  OK(co_stream_free(stream));
  OK(co_event_synchronize(event));
  CHECK(is_done(event));
}

static void wait_by_polling(const target *t, co_stream stream) {
  (void)t;
  for (co_event event = new_event(stream); !is_done(event);) pause_for(0.001);
}

TEST(every_way_of_waiting_finishes_a_background_download) {
  void (*waits[])(const target *, co_stream) = {wait_by_stream, wait_by_backend, wait_by_event,
                                                wait_by_polling};
  foreach (place, where, PINNED, ADOPTED)
    for (size_t i = 0; i < COUNT(waits); i++) {
      note("%s memory, wait %zu", place_name(where), i);
      co_mem src = new_mem_holding(t->backend, noise(SIZE, i), SIZE),
             dst = new_placed(t, where, noise(SIZE, 9), SIZE);
      void *host;
      OK(co_mem_as_native(dst, CO_READ, &host));
      co_stream stream = new_delayed_stream(t);
      OK(co_copy(dst, 0, src, 0, SIZE, stream));
      waits[i](t, stream);
      CHECK_BYTES(host, noise(SIZE, i), SIZE);
    }
}

TEST(elapsed_time_spans_the_work_between_events) {
  co_mem mem = new_mem(t->backend, MIB);
  co_stream stream = new_stream(t->backend), other = new_stream(t->backend);
  double began = now(), seconds = -1, across_streams = -1;
  co_event start = new_event(stream);
  OK(co_event_synchronize(start));
  delay_stream(t, stream);
  OK(co_fill(mem, 0, MIB, "x", 1, stream));
  co_event end = new_event(stream);
  OK(co_event_elapsed(start, end, &seconds));
  CHECK(is_done(end));
  note("%g s by the events, %g s by the clock", seconds, now() - began);
  CHECK(seconds > 0 && seconds <= now() - began + 0.001);
  OK(co_event_elapsed(start, new_event(other), &across_streams));
  CHECK(across_streams >= seconds);
  OK(co_event_elapsed(end, end, &seconds));
  CHECK(seconds == 0);
}

TEST_PAIR(elapsed_time_needs_one_device) {
  double seconds = -7;
  co_event here = new_event(new_stream(t->backend)), there = new_event(new_stream(u->backend));
  bool same = t->device.id == u->device.id;
  FAILS(same ? CO_OK : CO_ERR_WRONG_BACKEND, co_event_elapsed(here, there, &seconds));
  CHECK_EQ(seconds != -7, same);
}

TEST(queueing_and_freeing_do_not_wait) {
  kernels k = new_kernels(t);
  co_mem a = new_mem_holding(t->backend, noise(SIZE, 1), SIZE),
         b = new_mem_holding(t->backend, noise(SIZE, 2), SIZE);
  co_mem pinned = new_placed(t, PINNED, noise(SIZE, 3), SIZE),
         adopted = new_placed(t, ADOPTED, noise(SIZE, 4), SIZE);
  co_stream stream = new_stream(t->backend), follower = new_stream(t->backend);
  /* Drivers may wait for the whole device when they first load a kernel or pin a page. */
  OK(LAUNCH(k.ramp, ITEMS(SIZE), stream, MEM(b, CO_DISCARD), VALUE(uint32_t, 0)));
  OK(co_sync_in_async(a, 0, "warm", 4, stream));
  OK(co_stream_synchronize(stream));

  stall *held = begin_stall(t, stream);
  OK(co_copy(a, 0, pinned, 0, SIZE, stream));
  OK(co_sync_in_async(a, 0, "head", 4, stream));
  OK(co_fill(a, 4, 4, "-", 1, stream));
  OK(LAUNCH(k.ramp, ITEMS(SIZE), stream, MEM(b, CO_DISCARD), VALUE(uint32_t, 0)));
  OK(co_copy(b, 0, a, 0, SIZE, follower));
  OK(co_copy(adopted, 0, b, 0, SIZE, follower));
  co_event last = new_event(follower);
  foreach (co_mem, mem, a, b, pinned) OK(co_free(mem));
  OK(co_kernel_free(k.ramp));
  OK(co_stream_free(stream));
  CHECK(!is_done(last));
  END_STALL(held);
  CHECK_MEM(adopted, 0, "head----", 8);
  CHECK_MEM(adopted, 8, noise(SIZE, 3) + 8, SIZE - 8);
}

TEST(independent_work_passes_a_stalled_stream) {
  co_mem shared = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  co_mem slow = new_mem_holding(t->backend, noise(SIZE, 2), SIZE),
         fast = new_mem_holding(t->backend, noise(SIZE, 3), SIZE);
  co_stream stalled = new_stream(t->backend), running = new_stream(t->backend);
  CHECK_MEM(shared, 0, noise(SIZE, 1), SIZE);
  stall *held = begin_stall(t, stalled);
  OK(co_copy(slow, 0, shared, 0, SIZE, stalled));
  OK(co_copy(fast, 0, shared, 0, SIZE, running));
  OK(co_stream_synchronize(running));
  CHECK_MEM(fast, 0, noise(SIZE, 1), SIZE);
  CHECK_MEM(shared, 0, noise(SIZE, 1), SIZE);
  OK(co_sync_in(fast, 0, noise(SIZE, 4), SIZE));
  END_STALL(held);
  CHECK_MEM(slow, 0, noise(SIZE, 1), SIZE);
}

TEST_ON(ON_NATIVE | ON_CUDA, disjoint_ranges_of_one_buffer_overlap_in_time) {
  co_mem mem = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  co_stream stalled = new_stream(t->backend), running = new_stream(t->backend);
  CHECK_MEM(mem, 0, noise(SIZE, 1), SIZE);
  stall *held = begin_stall(t, stalled);
  OK(co_fill(mem, 0, SIZE / 2, "s", 1, stalled));
  OK(co_fill(mem, SIZE / 2, SIZE / 2, "r", 1, running));
  CHECK_MEM_FILLED(mem, SIZE / 2, 'r', SIZE / 2);
  END_STALL(held);
  CHECK_MEM_FILLED(mem, 0, 's', SIZE / 2);
}

TEST_ON(ON_NATIVE | ON_CUDA, zeroing_does_not_tie_disjoint_ranges_together) {
  dirty_pool(t, SIZE, 0);
  co_mem mem = new_mem(t->backend, SIZE);
  co_stream stalled = new_stream(t->backend), running = new_stream(t->backend);
  stall *held = begin_stall(t, stalled);
  OK(co_fill(mem, 0, SIZE / 2, "s", 1, stalled));
  OK(co_fill(mem, SIZE / 2, SIZE / 4, "r", 1, running));
  OK(co_stream_synchronize(running));
  END_STALL(held);
  CHECK_MEM_FILLED(mem, 0, 's', SIZE / 2);
  CHECK_MEM_FILLED(mem, SIZE / 2, 'r', SIZE / 4);
  CHECK_MEM_FILLED(mem, SIZE / 4 * 3, 0, SIZE / 4);
}

TEST_ON(ON_NATIVE | ON_CUDA, freed_memory_in_use_holds_up_only_its_own_bytes) {
  co_mem temporary = new_mem_holding(t->backend, noise(256, 1), 256);
  co_stream stalled = new_stream(t->backend);
  CHECK_MEM(temporary, 0, noise(256, 1), 256);
  stall *held = begin_stall(t, stalled);
  OK(co_fill(temporary, 0, 256, "t", 1, stalled));
  OK(co_free(temporary));
  /* This one may get those bytes. */
  new_mem(t->backend, SIZE);
  co_mem fresh = new_mem_holding(t->backend, noise(256, 2), 256);
  CHECK_MEM(fresh, 0, noise(256, 2), 256);
  END_STALL(held);
}

static void count_call(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end;
  ++*(uint32_t *)args[0];
}

TEST_ON(ON_NATIVE, kernels_freed_behind_a_busy_stream_all_run) {
  uint32_t count = scaled(2000, 100);
  co_mem calls = new_mem(t->backend, sizeof count);
  co_stream stream = new_stream(t->backend);
  stall *held = begin_stall(t, stream);
  for (uint32_t i = 0; i < count; i++) {
    co_kernel kernel;
    OK(co_kernel_from_function(t->backend, count_call, &kernel));
    OK(LAUNCH(kernel, ITEMS(1), stream, MEM(calls, CO_READ_WRITE)));
    OK(co_kernel_free(kernel));
  }
  END_STALL(held);
  CHECK_MEM(calls, 0, &count, sizeof count);
}

TEST(waiting_for_earlier_work_skips_later_work_on_its_stream) {
  co_mem early = new_mem(t->backend, SIZE), copy = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  co_stream stalled = new_stream(t->backend), running = new_stream(t->backend);
  OK(co_fill(early, 0, SIZE, "e", 1, stalled));
  stall *held = begin_stall(t, stalled);
  OK(co_copy(copy, 0, early, 0, SIZE, running));
  OK(co_stream_synchronize(running));
  END_STALL(held);
  CHECK_MEM_FILLED(copy, 0, 'e', SIZE);
}

TEST(many_streams_pass_one_value_along) {
  co_mem mem = new_mem(t->backend, 256);
  OK(co_sync_in(mem, 0, "v", 1));
  for (size_t i = 0; i < scaled(200, 20); i++) {
    co_stream stream = new_stream(t->backend);
    OK(co_copy(mem, i + 1, mem, i, 1, stream));
    if (i % 4) OK(co_stream_free(stream));
  }
  CHECK_MEM_FILLED(mem, 0, 'v', scaled(200, 20) + 1);
}
