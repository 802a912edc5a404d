/* Sharing memory and streams with a program that calls the driver itself. */
#include "suite.h"

enum { SIZE = 32 * 1024 };

static co_mem adopt(const target *t, co_raw raw, co_stream stream) {
  co_mem mem;
  OK(co_mem_from_raw(t->backend, &raw, stream, &mem));
  return own_mem(mem);
}

TEST(raw_access_needs_the_right_framework) {
  co_mem mem = new_mem(t->backend, SIZE);
  co_framework own = t->info.framework;
  void *raw;
  FAILS(own == CO_NATIVE ? CO_OK : CO_ERR_WRONG_BACKEND, co_mem_as_native(mem, CO_READ, &raw));
  FAILS(own == CO_CUDA ? CO_OK : CO_ERR_WRONG_BACKEND, co_mem_as_cuda(mem, CO_READ, CO_BLOCKING, &raw));
  FAILS(own == CO_OPENCL ? CO_OK : CO_ERR_WRONG_BACKEND, co_mem_as_opencl(mem, CO_READ, CO_BLOCKING, &raw));
  FAILS(own == CO_NATIVE ? CO_ERR_UNSUPPORTED : CO_OK, co_stream_as_raw(new_stream(t->backend), &raw));
  FAILS(own == CO_NATIVE ? CO_ERR_UNSUPPORTED : CO_OK, co_backend_as_raw(t->backend, &raw));
  if (own == CO_OPENCL)
    FAILS(CO_ERR_UNSUPPORTED,
          co_mem_as_opencl(new_mem_with(t->backend, SIZE, CO_MEM_PINNED), CO_READ, CO_BLOCKING, &raw));
}

TEST_ON(ON_DRIVERS, raw_memory_reads_as_zeros_and_views_start_at_their_offset) {
  uint8_t *seen = new_bytes(SIZE, 1);
  dirty_pool(t, SIZE, 0);
  co_mem mem = new_mem(t->backend, SIZE);
  co_stream stream = new_stream(t->backend);
  foreign_read(t, raw_stream(stream), raw_memory(t, mem, CO_READ_WRITE, stream), 0, seen, SIZE);
  CHECK_FILLED(seen, 0, SIZE);
  OK(co_sync_in(mem, 0, noise(SIZE, 1), SIZE));
  co_mem inner = new_view(new_view(mem, 4096, 16384), 4096, 100);
  foreign_read(t, raw_stream(stream), raw_memory(t, inner, CO_READ, stream), 0, seen, 100);
  CHECK_BYTES(seen, noise(SIZE, 1) + 8192, 100);
  void *raw;
  if (t->info.framework == CO_OPENCL)
    FAILS(CO_ERR_UNSUPPORTED, co_mem_as_opencl(new_view(mem, 1, 100), CO_READ, stream, &raw));
}

TEST_ON(ON_DRIVERS, callers_work_precedes_later_calls_each_time) {
  co_mem mem = new_mem(t->backend, SIZE), copy = new_mem(t->backend, SIZE);
  co_stream stream = new_stream(t->backend), other = new_stream(t->backend);
  void *raw = raw_memory(t, mem, CO_READ_WRITE, stream), *queue = raw_stream(stream);
  for (uint8_t round = 1; round <= 3; round++) {
    delay_stream(t, stream);
    foreign_queue_fill(t, queue, raw, round, SIZE);
    CHECK_MEM_FILLED(mem, 0, round, SIZE);
  }
  delay_stream(t, stream);
  foreign_queue_fill(t, queue, raw, 9, SIZE);
  OK(co_stream_free(stream));
  OK(co_copy(copy, 0, mem, 0, SIZE, other));
  CHECK_MEM_FILLED(copy, 0, 9, SIZE);
}

TEST_ON(ON_DRIVERS, callers_work_precedes_reuse_of_freed_memory) {
  co_mem mem = new_mem_with(t->backend, SIZE, CO_MEM_UNINITIALIZED);
  co_stream stream = new_delayed_stream(t);
  foreign_queue_fill(t, raw_stream(stream), raw_memory(t, mem, CO_DISCARD, stream), 9, SIZE);
  OK(co_free(mem));
  co_mem next = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  OK(co_stream_synchronize(stream));
  CHECK_MEM(next, 0, noise(SIZE, 1), SIZE);
}

TEST_ON(ON_CUDA, legacy_stream_is_ordered_with_blocking_access) {
  co_mem mem = new_mem(t->backend, SIZE);
  foreach (uintptr_t, legacy, 0, 1) {
    co_stream stream = adopt_stream(t, (void *)legacy);
    void *address = raw_memory(t, mem, CO_READ_WRITE, CO_BLOCKING);
    delay_stream(t, stream);
    foreign_queue_fill(t, NULL, address, 5 + legacy, SIZE);
    CHECK_MEM_FILLED(mem, 0, 5 + legacy, SIZE);
    OK(co_fill(mem, 0, SIZE, "l", 1, stream));
    CHECK_MEM_FILLED(mem, 0, 'l', SIZE);
  }
}

static void check_raw_use_is_open(const target *t, co_mem mem, void *raw, co_stream stream) {
  delay_stream(t, stream);
  foreign_queue_fill(t, raw_stream(stream), raw, 7, SIZE);
  CHECK_MEM_FILLED(mem, 0, 7, SIZE);
}

TEST_ON(ON_DRIVERS, background_copy_on_the_same_stream_keeps_raw_use_open) {
  co_mem mem = new_mem(t->backend, 256 * KIB), host = new_mem(new_host()->backend, 256 * KIB);
  co_stream stream = new_stream(t->backend);
  void *raw = raw_memory(t, mem, CO_READ_WRITE, stream);
  OK(co_copy(host, 0, mem, 0, 256 * KIB, stream));
  check_raw_use_is_open(t, mem, raw, stream);
}

TEST_ON(ON_DRIVERS, second_handle_for_a_stream_keeps_raw_use_open) {
  co_mem mem = new_mem(t->backend, SIZE);
  co_stream stream = new_stream(t->backend), twin = adopt_stream(t, raw_stream(stream));
  void *raw = raw_memory(t, mem, CO_READ_WRITE, stream);
  OK(co_fill(mem, 0, SIZE, "l", 1, twin));
  check_raw_use_is_open(t, mem, raw, stream);
}

TEST_ON(ON_CUDA, work_on_the_legacy_stream_keeps_blocking_raw_use_open) {
  foreach (uintptr_t, legacy, 0, 1) {
    co_mem mem = new_mem(t->backend, SIZE);
    /* With a second stream, the library fences each operation at once. */
    new_stream(t->backend);
    co_stream stream = adopt_stream(t, (void *)legacy);
    void *raw = raw_memory(t, mem, CO_READ_WRITE, CO_BLOCKING);
    OK(co_fill(mem, 0, SIZE, "l", 1, stream));
    check_raw_use_is_open(t, mem, raw, stream);
  }
}

TEST_ON(ON_DRIVERS, handles_for_a_busy_stream_may_come_and_go) {
  co_mem mem = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  co_stream stream = new_delayed_stream(t);
  for (uint8_t round = 1; round <= 100; round++) {
    co_stream passing = adopt_stream(t, raw_stream(stream));
    OK(co_fill(mem, 0, SIZE, &round, 1, passing));
    OK(co_stream_free(passing));
  }
  CHECK_MEM_FILLED(mem, 0, 100, SIZE);
}

TEST_ON(ON_DRIVERS, adopted_stream_runs_library_work_and_stays_the_callers) {
  void *queue = new_foreign_stream(t);
  co_stream stream = adopt_stream(t, queue);
  CHECK(raw_stream(stream) == queue);
  co_mem mem = new_mem(t->backend, SIZE), host = new_placed(t, ADOPTED, noise(SIZE, 1), SIZE);
  void *raw = raw_memory(t, mem, CO_READ_WRITE, stream);
  uint8_t *seen = new_bytes(SIZE, 0);
  delay_stream(t, stream);
  OK(co_copy(mem, 0, host, 0, SIZE, stream));
  foreign_read(t, queue, raw, 0, seen, SIZE);
  CHECK_BYTES(seen, noise(SIZE, 1), SIZE);
  OK(co_fill(mem, 0, SIZE, "s", 1, stream));
  OK(co_stream_free(stream));
  foreign_read(t, queue, raw, 0, seen, SIZE);
  CHECK_FILLED(seen, 's', SIZE);
}

TEST_ON(ON_CUDA, per_thread_stream_is_refused) {
  enum { CU_STREAM_PER_THREAD = 2 };
  co_stream stream;
  FAILS(CO_ERR_UNSUPPORTED, co_stream_from_raw(t->backend, (void *)CU_STREAM_PER_THREAD, &stream));
}

TEST_ON(ON_OPENCL, out_of_order_queue_is_refused) {
  cl_command_queue queue =
      CL(clCreateCommandQueue)(raw_context(t), t->info.raw, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE, NULL);
  if (!queue) SKIP("the device has no out-of-order queues");
  co_stream stream;
  co_status status = co_stream_from_raw(t->backend, queue, &stream);
  CL(clReleaseCommandQueue)(queue);
  FAILS(CO_ERR_UNSUPPORTED, status);
  SAYS("order");
}

TEST_ON(ON_DRIVERS, adopted_device_memory_is_released_once_after_its_last_use) {
  atomic_int *releases = new_counter();
  void *queue = new_foreign_stream(t), *buffer = new_foreign_buffer(t, SIZE);
  co_stream stream = adopt_stream(t, queue);
  delay_stream(t, stream);
  foreign_queue_fill(t, queue, buffer, 'c', SIZE);
  co_mem mem = adopt(t, (co_raw){t->info.framework, 0, buffer, SIZE, count_release, releases, {0}}, stream);
  CHECK_MEM_FILLED(mem, 0, 'c', SIZE);
  CHECK(raw_memory(t, mem, CO_READ, stream) == buffer);
  co_mem view = new_view(mem, 0, SIZE);
  OK(co_free(mem));
  OK(co_fill(view, 0, SIZE, "l", 1, new_delayed_stream(t)));
  CHECK_EQ(*releases, 0);
  OK(co_free(view));
  CHECK_EQ(*releases, 1);
  uint8_t *seen = new_bytes(SIZE, 0);
  foreign_read(t, queue, buffer, 0, seen, SIZE);
  CHECK_FILLED(seen, 'l', SIZE);
}

TEST(freeing_adopted_host_memory_waits_for_its_work) {
  atomic_int *releases = new_counter();
  uint8_t *bytes = (uint8_t *)new_bytes(SIZE + 1, 0) + 1;
  co_mem mem = adopt(t, (co_raw){CO_NATIVE, 0, bytes, SIZE, count_release, releases, {0}}, CO_BLOCKING);
  co_mem source = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  OK(co_copy(mem, 0, source, 0, SIZE, new_delayed_stream(t)));
  OK(co_free(mem));
  CHECK_EQ(*releases, 1);
  CHECK_BYTES(bytes, noise(SIZE, 1), SIZE);
}

TEST(refused_adoption_releases_nothing) {
  atomic_int *releases = new_counter();
  const co_raw good = {CO_NATIVE, 0, new_bytes(SIZE, 0), SIZE, count_release, releases, {0}};
  co_raw bad[] = {good, good, good, good, good};
  bad[0].data = NULL;
  bad[1].framework = 77;
  bad[2].flags = 0x8000;
  bad[3].reserved[1] = 1;
  bad[4].size = SIZE_MAX;
  co_mem mem = {7};
  for (size_t i = 0; i < COUNT(bad); i++) {
    note("case %zu", i);
    co_status status = bad[i].size == SIZE ? CO_ERR_INVALID_ARGUMENT : CO_ERR_OUT_OF_RANGE;
    FAILS(status, co_mem_from_raw(t->backend, &bad[i], CO_BLOCKING, &mem));
  }
  co_raw other_framework = good;
  other_framework.framework = t->info.framework == CO_CUDA ? CO_OPENCL : CO_CUDA;
  FAILS(CO_ERR_WRONG_BACKEND, co_mem_from_raw(t->backend, &other_framework, CO_BLOCKING, &mem));
  CHECK(mem.id == 7 && *releases == 0);
}

TEST(memory_leaves_the_registry_and_comes_back) {
  foreach (uint32_t, flags, 0, CO_MEM_PINNED) {
    const target *origin = limited(t, 0);
    co_mem mem = new_mem_with(origin->backend, SIZE, flags);
    OK(co_fill(mem, 0, SIZE / 2, "r", 1, new_delayed_stream(origin)));
    co_raw raw;
    OK(co_mem_into_raw(mem, &raw));
    FAILS(CO_ERR_STALE_HANDLE, co_free(mem));
    CHECK(raw.size == SIZE && raw.release && raw.framework == (flags ? CO_NATIVE : t->info.framework));
    uint8_t *seen = raw.framework == CO_NATIVE ? raw.data : new_bytes(SIZE, 1);
    if (raw.framework != CO_NATIVE) foreign_read(t, new_foreign_stream(t), raw.data, 0, seen, SIZE);
    CHECK_FILLED(seen, 'r', SIZE / 2);
    CHECK_FILLED(seen + SIZE / 2, 0, SIZE / 2);
    dirty_pool(origin, SIZE, flags);
    OK(co_backend_trim(origin->backend));
    co_mem back = adopt(t, raw, CO_BLOCKING);
    CHECK_MEM_FILLED(back, 0, 'r', SIZE / 2);
    OK(co_free(back));
    CHECK_EQ(settled_stats(origin).live_count, 0);
  }
}

TEST(shared_memory_cannot_leave_the_registry) {
  co_mem mem = new_mem(t->backend, SIZE), view = new_view(mem, 0, 16);
  co_raw raw = {.size = 7};
  foreach (co_mem, busy, mem, view, new_loan(new_tensor(SIZE), t->backend, CO_READ_WRITE))
    FAILS(CO_ERR_BUSY, co_mem_into_raw(busy, &raw));
  CHECK_EQ(raw.size, 7);
  OK(co_free(view));
  OK(co_mem_into_raw(mem, &raw));
  raw.release(raw.owner);
}
