/* What the library records on a capturing stream replays rightly, and the rest is refused. */
#include "capture.h"

#include "partner.h"

recorder new_recorder(const target *t, uint64_t memory_limit) {
  recorder r = {.t = graph_target(t, memory_limit)};
  r.raw = new_foreign_stream(r.t);
  r.stream = adopt_stream(r.t, r.raw);
  r.axpy = new_kernels(r.t).axpy;
  r.ones = new_tensor_holding(r.t->backend, new_bytes(SIZE, 1), SIZE);
  return r;
}

void increment(const recorder *r, co_arg bytes) {
  OK(LAUNCH(r->axpy, ITEMS(SIZE), r->stream, bytes, TENSOR(r->ones, CO_READ), VALUE(uint32_t, 1)));
}

graph *capture_increment(const recorder *r, co_arg bytes) {
  graph *recorded = begin_capture(r->t, r->raw);
  increment(r, bytes);
  end_capture(recorded);
  return recorded;
}

void replay_times(const graph *recorded, void *stream, size_t count) {
  for (size_t i = 0; i < count; i++) replay(recorded, stream);
}

uint8_t *plus(const uint8_t *bytes, uint8_t amount) {
  uint8_t *sum = new_copy(bytes, SIZE);
  for (size_t i = 0; i < SIZE; i++) sum[i] += amount;
  return sum;
}

TEST_ON(ON_CUDA, capture_of_raw_use_leaves_the_zeroing_out) {
  recorder r = new_recorder(t, 0);
  foreach (uint32_t, flags, 0, CO_MEM_PINNED) {
    dirty_pool(r.t, SIZE, flags);
    co_mem mem = new_mem_with(r.t->backend, SIZE, flags);
    graph *recorded = begin_capture(r.t, r.raw);
    foreign_queue_fill(r.t, r.raw, raw_memory(r.t, mem, CO_READ_WRITE, r.stream), 'g', SIZE / 2);
    end_capture(recorded);
    CHECK_MEM_FILLED(mem, 0, 0, SIZE);
    OK(co_sync_in(mem, 0, noise(SIZE, 1), SIZE));
    replay(recorded, r.raw);
    CHECK_MEM(mem, 0, memset(new_copy(noise(SIZE, 1), SIZE), 'g', SIZE / 2), SIZE);
  }
}

typedef enum history {
  FRESH,
  FRESH_OVER_PENDING_WORK,
  PENDING_ON_THE_SAME_STREAM,
  PENDING_ON_ANOTHER_STREAM,
  PENDING_UPLOAD,
  PENDING_RAW_USE,
  HISTORIES
} history;

static co_mem new_mem_after(const recorder *r, history past, uint32_t flags) {
  co_backend backend = r->t->backend;
  dirty_pool(r->t, SIZE, flags);
  co_mem mem = new_mem_with(backend, SIZE, flags);
  if (past == FRESH) return mem;
  co_stream stream = past == PENDING_ON_THE_SAME_STREAM ? r->stream : new_stream(backend);
  co_mem upload = new_placed(r->t, ADOPTED, new_bytes(SIZE, 'h'), SIZE);
  delay_stream(r->t, stream);
  if (past == PENDING_UPLOAD)
    OK(co_copy(mem, 0, upload, 0, SIZE, stream));
  else if (past == PENDING_RAW_USE)
    foreign_queue_fill(r->t, raw_stream(stream), raw_memory(r->t, mem, CO_READ_WRITE, stream), 'h', SIZE);
  else
    OK(co_fill(mem, 0, SIZE, "h", 1, stream));
  if (past != FRESH_OVER_PENDING_WORK) return mem;
  OK(co_free(mem));
  return new_mem_with(backend, SIZE, flags);
}

TEST_ON(ON_CUDA, captured_launch_follows_the_memorys_past_without_repeating_it) {
  recorder r = new_recorder(t, 0);
  void *elsewhere = new_foreign_stream(t);
  foreach (uint32_t, flags, 0, CO_MEM_PINNED)
    for (history past = 0; past < HISTORIES; past++) {
      note("history %d, flags %u", past, flags);
      co_mem mem = new_mem_after(&r, past, flags);
      replay_times(capture_increment(&r, MEM(mem, CO_READ_WRITE)), past % 2 ? elsewhere : r.raw, REPLAYS);
      CHECK_MEM_FILLED(mem, 0, (past <= FRESH_OVER_PENDING_WORK ? 0 : 'h') + REPLAYS, SIZE);
    }
}

TEST_ON(ON_CUDA, capture_may_begin_before_its_stream_and_memory_are_known) {
  recorder r = new_recorder(t, 0);
  dirty_pool(r.t, SIZE, 0);
  r.raw = new_foreign_stream(t);
  graph *recorded = begin_capture(r.t, r.raw);
  r.stream = adopt_stream(r.t, r.raw);
  r.axpy = new_kernels(r.t).axpy;
  co_mem mem = new_mem(r.t->backend, SIZE);
  increment(&r, MEM(mem, CO_READ_WRITE));
  increment(&r, MEM(mem, CO_READ_WRITE));
  end_capture(recorded);
  CHECK_MEM_FILLED(mem, 0, 0, SIZE);
  replay_times(recorded, r.raw, REPLAYS);
  CHECK_MEM_FILLED(mem, 0, 2 * REPLAYS, SIZE);
}

TEST_ON(ON_CUDA, librarys_own_stream_captures_and_then_works_as_before) {
  recorder r = new_recorder(t, 0);
  r.stream = new_stream(r.t->backend);
  r.raw = raw_stream(r.stream);
  co_mem mem = new_mem(r.t->backend, SIZE), plain = new_mem(r.t->backend, SIZE);
  for (int round = 1; round <= 2; round++) {
    replay(capture_increment(&r, MEM(mem, CO_READ_WRITE)), r.raw);
    increment(&r, MEM(mem, CO_READ_WRITE));
    increment(&r, MEM(plain, CO_READ_WRITE));
    OK(co_event_synchronize(new_event(r.stream)));
    OK(co_stream_synchronize(r.stream));
    CHECK_MEM_FILLED(mem, 0, 2 * round, SIZE);
    CHECK_MEM_FILLED(plain, 0, round, SIZE);
  }
}

/* Work that takes scratch and staging, which a graph's own must not share. */
static void use_scratch(const recorder *r) {
  co_mem mem = new_mem_holding(r->t->backend, noise(SIZE, 9), SIZE);
  OK(co_copy(mem, 1, mem, 0, SIZE - 1, r->stream));
  OK(co_fill(mem, 0, 7000, noise(1000, 9), 1000, r->stream));
  OK(co_sync_in_async(mem, 0, noise(SIZE, 8), SIZE, r->stream));
  OK(co_free(mem));
  OK(co_backend_trim(r->t->backend));
}

/* A region with one row stands for co_copy. */
static void check_captured_copy(const recorder *r, co_mem dst, co_mem src, const co_region *region) {
  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  OK(co_sync_in(dst, 0, expected, SIZE));
  graph *recorded = begin_capture(r->t, r->raw);
  if (region->extent[1] == 1)
    OK(co_copy(dst, region->dst_offset, src, region->src_offset, region->extent[0], r->stream));
  else
    OK(co_copy_strided(dst, src, region, r->stream));
  end_capture(recorded);
  CHECK_MEM(dst, 0, expected, SIZE);
  for (size_t round = 2; round < 4; round++) {
    if (src.id != dst.id) OK(co_sync_in(src, 0, noise(SIZE, round), SIZE));
    replay(recorded, r->raw);
    apply_region(expected, src.id == dst.id ? expected : noise(SIZE, round), region);
    CHECK_MEM(dst, 0, expected, SIZE);
    use_scratch(r);
  }
  destroy_graph(recorded);
}

TEST_ON(ON_CUDA, captured_copies_replay_with_the_bytes_of_the_moment) {
  static const co_region regions[] = {
      {{5, 1, 1}, 3, {0}, 1, {0}},
      {{SIZE - 7, 1, 1}, 7, {0}, 0, {0}},
      {{SIZE - 256, 1, 1}, 0, {0}, 256, {0}},
      {{3, 200, 1}, 1, {7}, 2, {11}},
      {{2048, 4, 1}, 512, {3072}, 0, {4096}},
      {{16, 8, 5}, 16, {32, 512}, 0, {48, 1024}},
  };
  recorder r = new_recorder(t, 0);
  for (size_t i = 0; i < COUNT(regions); i++)
    foreach (place, to, ON_DEVICE, PINNED) {
      co_mem dst = new_placed(r.t, to, noise(SIZE, 0), SIZE);
      note("region %zu, within %s memory", i, place_name(to));
      check_captured_copy(&r, dst, dst, &regions[i]);
      foreach (place, from, ON_DEVICE, PINNED) {
        note("region %zu, %s to %s", i, place_name(from), place_name(to));
        check_captured_copy(&r, dst, new_placed(r.t, from, noise(SIZE, 0), SIZE), &regions[i]);
      }
    }
}

TEST_ON(ON_CUDA, captured_fills_keep_their_own_copy_of_the_pattern) {
  recorder r = new_recorder(t, 0);
  foreach (place, where, ON_DEVICE, PINNED)
    foreach (size_t, pattern_size, 1, 2, 3, 4, 7, 8, 16, 24, 1000, 5001)
      foreach (size_t, offset, 0, 5) {
        note("%s memory, a pattern of %zu bytes at %zu", place_name(where), pattern_size, offset);
        size_t size = (SIZE - offset) / pattern_size * pattern_size;
        uint8_t *pattern = new_copy(noise(pattern_size, 2), pattern_size);
        uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
        co_mem mem = new_placed(r.t, where, expected, SIZE);
        graph *recorded = begin_capture(r.t, r.raw);
        OK(co_fill(mem, offset, size, pattern, pattern_size, r.stream));
        end_capture(recorded);
        CHECK_MEM(mem, 0, expected, SIZE);
        apply_fill(expected + offset, size, pattern, pattern_size);
        memset(pattern, 0, pattern_size);
        use_scratch(&r);
        for (int round = 0; round < 2; round++) {
          OK(co_sync_in(mem, 0, noise(SIZE, 1), SIZE));
          replay(recorded, r.raw);
          CHECK_MEM(mem, 0, expected, SIZE);
        }
        destroy_graph(recorded);
      }
}

TEST_ON(ON_CUDA, replays_on_any_stream_are_ordered_with_library_calls) {
  recorder r = new_recorder(t, 0);
  foreach (place, where, ON_DEVICE, PINNED) {
    co_mem mem = new_placed(r.t, where, noise(SIZE, 1), SIZE), copy = new_mem(r.t->backend, SIZE);
    graph *recorded = capture_increment(&r, MEM(mem, CO_READ_WRITE));
    foreach (void *, stream, r.raw, new_foreign_stream(t), NULL) {
      OK(co_fill(mem, 0, SIZE, "a", 1, new_delayed_stream(r.t)));
      replay(recorded, stream);
      CHECK_MEM_FILLED(mem, 0, 'b', SIZE);
      delay_foreign_stream(t, stream);
      replay(recorded, stream);
      OK(co_copy(copy, 0, mem, 0, SIZE, new_stream(r.t->backend)));
      CHECK_MEM_FILLED(copy, 0, 'c', SIZE);
      delay_foreign_stream(t, stream);
      replay(recorded, stream);
      if (where == PINNED) CHECK_FILLED(raw_memory(new_host(), mem, CO_READ, CO_BLOCKING), 'd', SIZE);
      OK(co_sync_in(mem, 0, noise(SIZE, 2), SIZE));
      foreign_finish(t, stream);
      CHECK_MEM(mem, 0, noise(SIZE, 2), SIZE);
    }
  }
}

/* The call comes between two recorded ones, and the graph must hold exactly those. */
#define CHECK_REFUSED(r, ...)                                                                                \
  do {                                                                                                       \
    note("%s", #__VA_ARGS__);                                                                                \
    co_mem counter = new_mem((r).t->backend, SIZE);                                                          \
    graph *recorded = begin_capture((r).t, (r).raw);                                                         \
    increment(&(r), MEM(counter, CO_READ_WRITE));                                                            \
    FAILS(CO_ERR_UNSUPPORTED, __VA_ARGS__);                                                                  \
    CHECK(strstr(co_last_error(), "captur") || strstr(co_last_error(), "graph"));                            \
    increment(&(r), MEM(counter, CO_READ_WRITE));                                                            \
    end_capture(recorded);                                                                                   \
    replay(recorded, (r).raw);                                                                               \
    CHECK_MEM_FILLED(counter, 0, 2, SIZE);                                                                   \
  } while (0)

static void check_copies_are_refused(recorder r, co_mem far, size_t size) {
  const co_region rows = {.extent = {16, 4, 1}, .src_pitch = {64}};
  foreach (place, where, ON_DEVICE, PINNED) {
    co_mem near = new_placed(r.t, where, noise(size, 1), size);
    OK(co_sync_in(far, 0, noise(size, 2), size));
    CHECK_REFUSED(r, co_copy(near, 0, far, 0, size, r.stream));
    CHECK_REFUSED(r, co_copy(far, 0, near, 0, size, r.stream));
    CHECK_REFUSED(r, co_copy_strided(near, far, &rows, r.stream));
    CHECK_REFUSED(r, co_copy_strided(far, near, &rows, r.stream));
    CHECK_MEM(near, 0, noise(size, 1), size);
    CHECK_MEM(far, 0, noise(size, 2), size);
  }
}

TEST_ON(ON_CUDA, capture_refuses_ordinary_host_memory) {
  recorder r = new_recorder(t, 0);
  foreach (size_t, size, 256, scaled(MIB, SIZE)) {
    co_mem adopted = new_placed(r.t, ADOPTED, noise(size, 2), size), device = new_mem(r.t->backend, size);
    check_copies_are_refused(r, adopted, size);
    check_copies_are_refused(r, new_mem(new_host()->backend, size), size);
    CHECK_REFUSED(r, co_fill(adopted, 0, size, "f", 1, r.stream));
    CHECK_REFUSED(r, co_sync_in_async(device, 0, noise(size, 1), size, r.stream));
    CHECK_MEM(adopted, 0, noise(size, 2), size);
    CHECK_MEM_FILLED(device, 0, 0, size);
  }
}

TEST_TOGETHER(capture_refuses_memory_of_another_framework) {
  const target *first_of[CO_CUDA + 1] = {0};
  for (size_t i = chosen_target_count(); i-- > 0;)
    first_of[chosen_targets()[i].info.framework] = &chosen_targets()[i];
  if (!first_of[CO_CUDA] || !first_of[CO_OPENCL]) SKIP("it needs a CUDA device and an OpenCL device");
  recorder r = new_recorder(first_of[CO_CUDA], 0);
  check_copies_are_refused(r, new_mem(first_of[CO_OPENCL]->backend, SIZE), SIZE);
}

TEST_ON(ON_CUDA, capture_refuses_waits_and_handovers) {
  recorder r = new_recorder(t, 0);
  co_backend backend = r.t->backend;
  atomic_int *releases = new_counter();
  co_raw raw = {CO_CUDA, 0, new_foreign_buffer(t, SIZE), SIZE, count_release, releases, {0}};
  producer *source = new_producer(raw.data, SIZE);
  source->managed.dl_tensor.device.device_type = kDLCUDA;
  source->managed.dl_tensor.device.device_id = t->info.ordinal;
  co_tensor tensor = new_tensor_holding(backend, noise(SIZE, 1), SIZE), imported = {0};
  DLManagedTensorVersioned *exported = NULL;
  co_event event = {0};
  co_mem adopted = {0};
  CHECK_REFUSED(r, co_event_record(r.stream, &event));
  CHECK_REFUSED(r, co_stream_synchronize(r.stream));
  CHECK_REFUSED(r, co_tensor_to_dlpack(tensor, backend, CO_DISCARD, r.stream, &exported));
  CHECK_REFUSED(r, co_tensor_from_dlpack(&source->managed, backend, r.stream, &imported));
  CHECK_REFUSED(r, co_mem_from_raw(backend, &raw, r.stream, &adopted));
  CHECK(!event.id && !exported && !imported.id && !adopted.id && *releases == 0 && source->deletions == 0);
  CHECK_TENSOR(tensor, new_host()->backend, noise(SIZE, 1));
}

TEST_ON(ON_CUDA, capture_refuses_a_launch_on_a_live_import_from_elsewhere) {
  recorder r = new_recorder(t, 0);
  foreach (co_access, access, CO_READ_WRITE, CO_DISCARD) {
    partner *other = new_partner((sharing){r.t, IMPORTED_HOST, NO_STREAM}, noise(SIZE, 1), SIZE);
    co_arg factor = VALUE(uint32_t, 1), plain = MEM(new_mem(r.t->backend, SIZE), CO_READ_WRITE);
    CHECK_REFUSED(r, LAUNCH(r.axpy, ITEMS(SIZE), r.stream, TENSOR(other->tensor, access), plain, factor));
    CHECK_REFUSED(r, LAUNCH(r.axpy, ITEMS(SIZE), r.stream, plain, TENSOR(other->tensor, CO_READ), factor));
    end_sharing(other);
    CHECK_EQ(other->source->deletions, 1);
    CHECK_BYTES(seen_by(other), noise(SIZE, 1), SIZE);
  }
}
