/* A graph keeps its memory, tensors and kernels, and stays ordered with the library while it lives. */
#include "capture.h"
#include "partner.h"

typedef enum tensor_start { NEVER_WRITTEN, ON_THE_DEVICE, ON_THE_HOST, SPLIT, TENSOR_STARTS } tensor_start;

TEST_ON(ON_CUDA, captured_tensor_may_be_read_and_written_on_the_host_between_replays) {
  recorder r = new_recorder(t, 0);
  co_backend host = new_host()->backend;
  void *elsewhere = new_foreign_stream(t);
  for (tensor_start start = 0; start < TENSOR_STARTS; start++) {
    note("start %d", start);
    dirty_pool(r.t, SIZE, 0);
    co_tensor tensor = new_tensor(SIZE), head = new_slice(tensor, 0, 100);
    const uint8_t *first = start == NEVER_WRITTEN ? new_bytes(SIZE, 0) : noise(SIZE, 1);
    if (start != NEVER_WRITTEN) write_tensor(tensor, start == ON_THE_HOST ? host : r.t->backend, first);
    if (start == SPLIT) write_tensor(head, host, first);
    graph *recorded = capture_increment(&r, TENSOR(tensor, CO_READ_WRITE));
    for (uint8_t round = 0; round < 3; round++) {
      CHECK_TENSOR(tensor, host, plus(first, round));
      delay_foreign_stream(t, elsewhere);
      replay(recorded, elsewhere);
    }
    write_tensor(head, host, noise(100, 2));
    replay(recorded, r.raw);
    const uint8_t *expected = plus(memcpy(plus(first, 3), noise(100, 2), 100), 1);
    CHECK_TENSOR(tensor, host, expected);
    replay(recorded, r.raw);
    destroy_graph(recorded);
    CHECK_TENSOR(tensor, host, plus(expected, 1));
  }
}

TEST_ON(ON_CUDA, captured_input_tensor_gives_each_replay_its_latest_bytes) {
  recorder r = new_recorder(t, 0);
  co_backend host = new_host()->backend;
  co_mem total = new_mem(r.t->backend, SIZE);
  graph *recorded = capture_increment(&r, MEM(total, CO_READ_WRITE));
  for (uint8_t amount = 1; amount <= 4; amount++) {
    write_tensor(r.ones, amount % 2 ? host : r.t->backend, new_bytes(SIZE, amount));
    delay_foreign_stream(t, r.raw);
    replay(recorded, r.raw);
  }
  CHECK_MEM_FILLED(total, 0, 1 + 2 + 3 + 4, SIZE);
}

TEST_ON(ON_CUDA, captured_loan_keeps_its_tensor_on_the_device) {
  recorder r = new_recorder(t, 0);
  co_backend host = new_host()->backend;
  co_tensor tensor = new_tensor_holding(host, noise(SIZE, 1), SIZE);
  co_mem copy = new_mem(r.t->backend, SIZE);
  graph *recorded = begin_capture(r.t, r.raw);
  co_mem loan = new_loan(tensor, r.t->backend, CO_READ_WRITE);
  OK(co_copy(copy, 0, loan, 0, SIZE, r.stream));
  increment(&r, MEM(loan, CO_READ_WRITE));
  OK(co_fill(loan, 0, 64, "f", 1, r.stream));
  foreign_queue_fill(r.t, r.raw, raw_memory(r.t, loan, CO_READ_WRITE, r.stream), 'r', 32);
  end_capture(recorded);
  OK(co_free(loan));
  for (size_t round = 2; round < 4; round++) {
    write_tensor(new_slice(tensor, 64, SIZE), host, noise(SIZE, round) + 64);
    replay(recorded, r.raw);
    CHECK_TENSOR(new_slice(tensor, 64, SIZE), host, plus(noise(SIZE, round), 1) + 64);
    CHECK_MEM(copy, 64, noise(SIZE, round) + 64, SIZE - 64);
    CHECK_TENSOR(new_slice(tensor, 0, 64), r.t->backend, memset(new_bytes(64, 'f'), 'r', 32));
  }
}

TEST_ON(ON_CUDA, captured_slice_stays_in_place_when_the_whole_tensor_is_used) {
  recorder r = new_recorder(t, 0);
  co_backend host = new_host()->backend;
  uint8_t *expected = new_copy(noise(3 * SIZE, 1), 3 * SIZE);
  co_tensor tensor = new_tensor_holding(host, expected, 3 * SIZE);
  graph *recorded = capture_increment(&r, TENSOR(new_slice(tensor, SIZE, 2 * SIZE), CO_READ_WRITE));
  for (int round = 0; round < 2; round++) {
    replay(recorded, r.raw);
    memcpy(expected + SIZE, plus(expected + SIZE, 1), SIZE);
    CHECK_TENSOR(tensor, host, expected);
    /* As beside a raw pointer, the library may refuse to make more room around the slice. */
    co_mem whole;
    co_status status = co_tensor_acquire(tensor, r.t->backend, CO_READ_WRITE, &whole);
    if (status == CO_ERR_BUSY) continue;
    OK(status);
    CHECK_MEM(own_mem(whole), 0, expected, 3 * SIZE);
    OK(co_sync_in(whole, 0, memcpy(expected, noise(3 * SIZE, 2), 3 * SIZE), 3 * SIZE));
    OK(co_free(whole));
  }
}

TEST_ON(ON_CUDA, captured_tensor_is_never_evicted) {
  recorder r = new_recorder(t, 6 * SIZE);
  co_backend host = new_host()->backend;
  co_tensor tensor = new_tensor_holding(host, noise(SIZE, 1), SIZE), others[12];
  graph *recorded = capture_increment(&r, TENSOR(tensor, CO_READ_WRITE));
  for (size_t i = 0; i < COUNT(others); i++) {
    others[i] = new_tensor_holding(r.t->backend, noise(SIZE, 2 + i), SIZE);
    replay(recorded, r.raw);
  }
  CHECK(settled_stats(r.t).evicted_bytes > 0);
  CHECK(co_tensor_evict(tensor, r.t->backend) != CO_OK);
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(r.t->backend, 5 * SIZE, &(co_mem){0}));
  replay(recorded, r.raw);
  CHECK_TENSOR(tensor, host, plus(noise(SIZE, 1), COUNT(others) + 1));
  for (size_t i = 0; i < COUNT(others); i++) CHECK_TENSOR(others[i], host, noise(SIZE, 2 + i));
}

TEST_ON(ON_CUDA, tensor_may_leave_the_device_once_its_graph_is_gone) {
  recorder r = new_recorder(t, 0);
  co_tensor tensor = new_tensor_holding(r.t->backend, noise(SIZE, 1), SIZE);
  graph *recorded = capture_increment(&r, TENSOR(tensor, CO_READ_WRITE));
  OK(co_tensor_free(r.ones));
  replay(recorded, r.raw);
  destroy_graph(recorded);
  foreign_finish(t, r.raw);
  for (; co_tensor_evict(tensor, r.t->backend) != CO_OK; pause_for(0.001)) OK(co_backend_trim(r.t->backend));
  await_no_allocation(r.t);
  CHECK_TENSOR(tensor, new_host()->backend, plus(noise(SIZE, 1), 1));
}

/* The graph holds the last reference to `ones`, whose release therefore shows that the graph has gone. */
static void destroy_and_await_release(const recorder *r, graph *recorded) {
  co_backend backend = r->t->backend;
  uint64_t held = stats_of(backend).live_count;
  OK(co_tensor_free(r->ones));
  destroy_graph(recorded);
  for (; stats_of(backend).live_count == held; pause_for(0.001)) OK(co_backend_trim(backend));
  OK(co_backend_trim(backend));
}

static void replay_after_a_copy(const target *t, bool is_on_loan, bool destroys_graph) {
  recorder r = new_recorder(t, 0);
  co_backend device = r.t->backend, host = new_host()->backend;
  co_tensor tensor = new_tensor_holding(device, noise(SIZE, 1), SIZE);
  graph *recorded = capture_increment(&r, TENSOR(tensor, CO_READ_WRITE));
  co_mem loan = is_on_loan ? new_loan(tensor, host, CO_READ) : (co_mem){0};
  if (!is_on_loan) OK(co_tensor_prefetch(tensor, host));
  OK(co_backend_synchronize(host));
  replay(recorded, r.raw);
  foreign_finish(t, r.raw);
  if (destroys_graph) destroy_and_await_release(&r, recorded);
  OK(co_free(loan));

  const uint8_t *expected = plus(noise(SIZE, 1), 1);
  CHECK_TENSOR(tensor, host, expected);
  CHECK_TENSOR(tensor, device, expected);
  if (!destroys_graph) return;
  while (co_tensor_evict(tensor, device) != CO_OK) pause_for(0.001);
  CHECK_TENSOR(tensor, device, expected);
}

TEST_ON(ON_CUDA, replay_outdates_a_prefetched_copy) { replay_after_a_copy(t, false, false); }
TEST_ON(ON_CUDA, replay_outdates_a_copy_on_loan) { replay_after_a_copy(t, true, false); }
TEST_ON(ON_CUDA, replay_of_a_destroyed_graph_outdates_a_prefetched_copy) {
  replay_after_a_copy(t, false, true);
}
TEST_ON(ON_CUDA, replay_of_a_destroyed_graph_outdates_a_copy_on_loan) { replay_after_a_copy(t, true, true); }

TEST_ON(ON_CUDA, captured_import_or_export_is_the_owners_own_memory) {
  recorder r = new_recorder(t, 0);
  foreach (origin, from, EXPORTED, IMPORTED, IMPORTED_PINNED) {
    sharing how = {r.t, from, LIBRARY_STREAM};
    note("%s", sharing_name(how));
    partner *other = new_partner(how, noise(SIZE, 1), SIZE);
    delay_partner(other);
    partner_fill(other, 0, 'a', SIZE);
    graph *recorded = capture_increment(&r, TENSOR(other->tensor, CO_READ_WRITE));
    replay(recorded, r.raw);
    foreign_finish(t, r.raw);
    CHECK_FILLED(seen_by(other), 'b', SIZE);
    OK(co_tensor_free(other->tensor));
    if (!other->source) continue;
    CHECK_EQ(other->source->deletions, 0);
    destroy_graph(recorded);
    for (; other->source->deletions == 0; pause_for(0.001)) OK(co_backend_trim(r.t->backend));
  }
}

TEST_ON(ON_CUDA, graph_keeps_what_it_needs_after_the_handles_are_freed) {
  foreach (bool, frees_during_the_capture, false, true) {
    recorder r = new_recorder(t, 0);
    const target *other = graph_target(t, 0);
    co_program program = new_program(r.t, CO_CUDA_BINARY, ptx_source, strlen(ptx_source), NULL);
    co_kernel axpy = new_kernel(program, "axpy");
    co_mem sum = new_mem(r.t->backend, SIZE), result = new_mem(other->backend, SIZE);
    co_mem pinned = new_mem_with(r.t->backend, SIZE, CO_MEM_PINNED);
    graph *recorded = begin_capture(r.t, r.raw);
    increment(&r, MEM(sum, CO_READ_WRITE));
    OK(LAUNCH(axpy, ITEMS(SIZE), r.stream, MEM(sum, CO_READ_WRITE), TENSOR(r.ones, CO_READ),
              VALUE(uint32_t, 1)));
    OK(co_copy(pinned, 0, sum, 0, SIZE, r.stream));
    OK(co_copy(result, 0, pinned, 0, SIZE, r.stream));
    if (!frees_during_the_capture) end_capture(recorded);
    OK(co_free(sum));
    OK(co_free(pinned));
    OK(co_tensor_free(r.ones));
    OK(co_kernel_free(axpy));
    OK(co_program_free(program));
    OK(co_stream_free(r.stream));
    OK(co_backend_trim(r.t->backend));
    co_mem later[] = {new_placed(r.t, ON_DEVICE, noise(SIZE, 1), SIZE),
                      new_placed(r.t, PINNED, noise(SIZE, 1), SIZE),
                      new_placed(r.t, ON_DEVICE, noise(SIZE, 1), SIZE)};
    if (frees_during_the_capture) end_capture(recorded);
    replay_times(recorded, r.raw, REPLAYS);
    CHECK_MEM_FILLED(result, 0, 2 * REPLAYS, SIZE);
    for (size_t i = 0; i < COUNT(later); i++) CHECK_MEM(later[i], 0, noise(SIZE, 1), SIZE);
  }
}

TEST_ON(ON_CUDA, memory_returns_to_the_pool_after_its_last_graph) {
  recorder r = new_recorder(t, 0);
  co_mem mem = new_mem(r.t->backend, SIZE), result = new_mem(graph_target(t, 0)->backend, SIZE);
  graph *first = capture_increment(&r, MEM(mem, CO_READ_WRITE)), *second = begin_capture(r.t, r.raw);
  OK(co_copy(result, 0, mem, 0, SIZE, r.stream));
  end_capture(second);
  OK(co_free(mem));
  OK(co_tensor_free(r.ones));
  delay_foreign_stream(t, r.raw);
  replay(first, r.raw);
  destroy_graph(first);
  foreign_finish(t, r.raw);
  for (; stats_of(r.t->backend).live_count > 1; pause_for(0.001)) OK(co_backend_trim(r.t->backend));
  dirty_pool(r.t, SIZE, 0);
  delay_foreign_stream(t, r.raw);
  replay(second, r.raw);
  destroy_graph(second);
  dirty_pool(r.t, SIZE, 0);
  CHECK_MEM_FILLED(result, 0, 1, SIZE);
  await_no_allocation(r.t);
  OK(co_backend_trim(r.t->backend));
  CHECK_EQ(stats_of(r.t->backend).reserved_bytes, 0);
}
