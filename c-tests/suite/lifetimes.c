/* Handles may be freed in any order, by any thread, and may stand for nothing at all. */
#include "dlpack_abi.h"
#include "suite.h"

enum { SIZE = 4096, OBJECTS = 5, ORDERS = 120 };

typedef struct free_order {
  const target *t;
  size_t number;
  void *reader;
} free_order;

static void check_free_order(void *argument) {
  const free_order *order = argument;
  note("order %zu", order->number);
  const target *own = limited(order->t, 0);
  kernels k = new_kernels(own);
  co_kernel axpy = k.axpy;
  foreach (co_kernel, unused, k.ramp, k.number_items, k.mirror, k.store_values) OK(co_kernel_free(unused));
  co_mem buffer = new_mem_holding(own->backend, noise(SIZE, 1), SIZE);
  co_stream stream = new_stream(own->backend);
  co_tensor tensor = new_tensor(SIZE);
  DLManagedTensorVersioned *exported;
  OK(LAUNCH(axpy, ITEMS(SIZE), stream, TENSOR(tensor, CO_READ_WRITE), MEM(buffer, CO_READ),
            VALUE(uint32_t, 1)));
  OK(co_tensor_to_dlpack(tensor, own->backend, CO_READ, CO_BLOCKING, &exported));
  OK(co_tensor_free(tensor));
  OK(LAUNCH(axpy, ITEMS(SIZE), stream, MEM(buffer, CO_READ_WRITE), MEM(buffer, CO_READ), VALUE(uint32_t, 1)));

  size_t remaining[OBJECTS] = {0, 1, 2, 3, 4};
  for (size_t left = OBJECTS, digits = order->number; left > 0; digits /= left--) {
    size_t next = remaining[digits % left];
    remaining[digits % left] = remaining[left - 1];
    if (next == 0) OK(co_backend_free(own->backend));
    if (next == 1) OK(co_free(buffer));
    if (next == 2) OK(co_stream_free(stream));
    if (next == 3) OK(co_kernel_free(axpy));
    if (next != 4) continue;
    const DLTensor *view = &exported->dl_tensor;
    uint8_t *seen = order->reader ? new_bytes(SIZE, 0) : view->data;
    if (order->reader) foreign_read(order->t, order->reader, view->data, view->byte_offset, seen, SIZE);
    CHECK_BYTES(seen, noise(SIZE, 1), SIZE);
    exported->deleter(exported);
  }
}

TEST(handles_may_be_freed_in_every_order) {
  void *reader = t->info.framework == CO_NATIVE ? NULL : new_foreign_stream(t);
  /* Each order builds a program, which takes OpenCL long. So it takes a sample of them. */
  size_t stride = scaled(t->info.framework == CO_OPENCL ? 7 : 1, 13);
  for (size_t number = 0; number < ORDERS; number += stride)
    run_scoped(check_free_order, &(free_order){t, number, reader});
}

TEST(objects_work_after_their_backend_is_freed) {
  const target *own = limited(t, 0);
  co_kernel ramp = new_kernels(own).ramp;
  co_mem mem = new_mem(own->backend, SIZE), refused;
  co_stream stream = new_stream(own->backend);
  OK(co_backend_free(own->backend));
  FAILS(CO_ERR_STALE_HANDLE, co_alloc(own->backend, 1, &refused));
  OK(LAUNCH(ramp, ITEMS(SIZE), stream, MEM(mem, CO_DISCARD), VALUE(uint32_t, 9)));
  OK(co_event_synchronize(new_event(stream)));
  uint8_t *expected = new_bytes(SIZE, 0);
  apply_ramp(expected, 9, SIZE);
  CHECK_MEM(mem, 0, expected, SIZE);
}

typedef struct relay {
  const target *devices[2];
  size_t step;
  co_mem mem[2];
  co_stream stream[2];
  co_event event[2];
} relay;

/* Even steps work on one device and odd steps on the other. */
static void make_one_call(size_t index, void *argument) {
  (void)index;
  relay *r = argument;
  size_t side = r->step % 2;
  co_backend backend = r->devices[side]->backend;
  switch (r->step / 2) {
  case 0:
    OK(co_alloc(backend, 2 * SIZE, &r->mem[side]));
    break;
  case 1:
    OK(co_stream_new(backend, &r->stream[side]));
    break;
  case 2:
    OK(co_sync_in_async(r->mem[side], 0, noise(SIZE, side), SIZE, r->stream[side]));
    break;
  case 3:
    OK(co_copy(r->mem[side], SIZE, r->mem[!side], 0, SIZE, r->stream[side]));
    break;
  case 4:
    OK(co_event_record(r->stream[side], &r->event[side]));
    break;
  case 5:
    OK(co_stream_free(r->stream[side]));
    break;
  case 6:
    OK(co_event_synchronize(r->event[side]));
    break;
  case 7:
    CHECK_MEM(r->mem[side], SIZE, noise(SIZE, !side), SIZE);
    break;
  case 8:
    OK(co_event_free(r->event[side]));
    break;
  case 9:
    OK(co_free(r->mem[side]));
    break;
  case 10:
    OK(co_backend_trim(backend));
    break;
  default:
    CHECK_EQ(stats_of(backend).reserved_bytes, 0);
  }
}

TEST_PAIR(each_call_may_come_from_a_new_thread) {
  for (relay r = {.devices = {t, u}}; r.step < 24; r.step++) run_threads(1, make_one_call, &r);
}

static void copy_or_free(size_t index, void *argument) {
  co_mem mem = *(co_mem *)argument;
  size_t size = scaled(MIB, SIZE);
  uint8_t *seen = new_bytes(size, 0);
  co_status status = index % 2 ? co_free(mem) : co_sync_out(mem, 0, seen, size);
  if (status != CO_OK) FAILS(CO_ERR_STALE_HANDLE, status);
  if (index % 2 == 0 && status == CO_OK) CHECK_BYTES(seen, noise(size, 1), size);
  if (index % 2 == 0 && status != CO_OK) CHECK_FILLED(seen, 0, size);
}

TEST(free_racing_with_a_copy_gives_a_whole_copy_or_none) {
  size_t size = scaled(MIB, SIZE);
  for (size_t round = 0; round < scaled(40, 5); round++) {
    co_mem mem = new_mem_holding(t->backend, noise(size, 1), size);
    run_threads(4, copy_or_free, &mem);
    CHECK_EQ(settled_stats(t).live_count, 0);
  }
}

typedef struct report_race {
  const target *t;
  atomic_bool is_over;
} report_race;

static void end_race(void *race) { ((report_race *)race)->is_over = true; }

static void report_or_give_up_memory(size_t index, void *argument) {
  report_race *race = argument;
  defer(end_race, race);
  size_t length;
  while (index == 1 && !race->is_over) OK(co_backend_report(race->t->backend, NULL, 0, &length));
  atomic_int *releases = new_counter();
  co_raw raw = {CO_NATIVE, 0, new_bytes(64, 0), 64, count_release, releases, {0}}, returned;
  for (size_t round = 1; round <= scaled(100 * 1000, 200) && !race->is_over; round++) {
    co_mem mem;
    OK(co_mem_from_raw(race->t->backend, &raw, CO_BLOCKING, &mem));
    OK(round % 2 ? co_free(mem) : co_mem_into_raw(mem, &returned));
    if (round % 2 == 0) returned.release(returned.owner);
    CHECK_EQ(*releases, round);
  }
}

TEST_ONCE(report_on_another_thread_keeps_no_memory_alive) {
  run_threads(2, report_or_give_up_memory, &(report_race){.t = t});
}

TEST(size_zero_succeeds_everywhere) {
  co_stream stream = new_stream(t->backend);
  co_mem full = new_mem_holding(t->backend, "data", 4),
         loan = new_loan(new_tensor(0), t->backend, CO_READ_WRITE);
  foreach (co_mem, mem, new_mem(t->backend, 0), new_mem_with(t->backend, 0, CO_MEM_PINNED),
           new_view(full, 4, 0), new_adopted(t->backend, NULL, 0, 0), loan, full) {
    OK(co_sync_in(mem, 0, NULL, 0));
    OK(co_sync_out(mem, 0, NULL, 0));
    OK(co_sync_in_async(mem, 0, NULL, 0, stream));
    OK(co_sync_in_batch(&(co_segment){.mem = mem}, 1));
    OK(co_sync_out_batch(&(co_segment){.mem = mem}, 1));
    foreach (co_region, region, {.extent = {0}}, {.extent = {0, 2, 2}}, {.extent = {2, 0, 2}},
             {.extent = {2, 2, 0}}) {
      OK(co_sync_in_strided(mem, NULL, &region));
      OK(co_sync_out_strided(mem, NULL, &region));
      OK(co_copy_strided(mem, full, &region, stream));
    }
    OK(co_sync_in_file(mem, 0, new_temp_file().fd, 0, 0));
    OK(co_sync_out_file(mem, 0, new_temp_file().fd, 0, 0));
    OK(co_copy(mem, 0, full, 4, 0, stream));
    OK(co_copy(full, 4, mem, 0, 0, CO_BLOCKING));
    OK(co_fill(mem, 0, 0, "abc", 3, stream));
    OK(co_fill(mem, 0, 0, NULL, 0, stream));
  }
  OK(co_sync_in_batch(NULL, 0));
  OK(co_sync_out_batch(NULL, 0));
  CHECK_MEM(full, 0, "data", 4);
}

TEST(empty_objects_succeed_everywhere) {
  co_mem empty = new_mem(t->backend, 0), full = new_mem_holding(t->backend, "data", 4);
  co_tensor nothing = new_slice(new_tensor(8), 8, 8);
  foreach (co_mem, mem, empty, new_view(full, 1, 0)) CHECK(!raw_memory(t, mem, CO_READ, CO_BLOCKING));
  OK(co_tensor_prefetch(nothing, t->backend));
  OK(co_tensor_evict(nothing, t->backend));
  kernels k = new_kernels(t);
  OK(LAUNCH(k.axpy, ITEMS(0), CO_BLOCKING, MEM(empty, CO_READ_WRITE), TENSOR(nothing, CO_READ),
            VALUE(uint32_t, 1)));
  OK(LAUNCH(k.ramp, ITEMS(0, 4, 4), new_stream(t->backend), MEM(full, CO_READ_WRITE), VALUE(uint32_t, 1)));
  CHECK_MEM(full, 0, "data", 4);
  co_raw raw;
  OK(co_mem_into_raw(empty, &raw));
  CHECK(!raw.data && raw.size == 0);
  OK(co_mem_from_raw(t->backend, &raw, CO_BLOCKING, &empty));
  OK(co_free(empty));
}
