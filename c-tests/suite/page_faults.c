/* A thread that is stuck in a page fault on the caller's memory holds up no other thread. */
#include "dlpack_abi.h"
#include "stuck.h"

/* The call must succeed while the page is still missing. */
#define PASSES(page, ...) (note("%s", #__VA_ARGS__), OK(__VA_ARGS__), CHECK(!is_released(page)))

#define LARGE (scaled(8 * MIB, MIB))
enum { SEGMENTS = 16, SPARE = 256 };

typedef enum copy_form { PLAIN, BATCH, STRIDED, ON_STREAM } copy_form;

/* A copy between `host` and the first `size` bytes of `mem`, which has SPARE more. */
typedef struct host_copy {
  copy_form form;
  bool inward;
  co_mem mem;
  co_stream stream;
  uint8_t *host;
  size_t size;
} host_copy;

static void run_host_copy(void *argument) {
  const host_copy *copy = argument;
  size_t piece = copy->size / SEGMENTS;
  co_segment segments[SEGMENTS];
  for (size_t i = 0; i < SEGMENTS; i++)
    segments[i] = (co_segment){copy->mem, i * piece, copy->host + i * piece, piece};
  co_region region = {.extent = {piece, SEGMENTS, 1}};
  switch (copy->form) {
  case PLAIN:
    OK(copy->inward ? co_sync_in(copy->mem, 0, copy->host, copy->size)
                    : co_sync_out(copy->mem, 0, copy->host, copy->size));
    break;
  case BATCH:
    OK(copy->inward ? co_sync_in_batch(segments, SEGMENTS) : co_sync_out_batch(segments, SEGMENTS));
    break;
  case STRIDED:
    OK(copy->inward ? co_sync_in_strided(copy->mem, copy->host, &region)
                    : co_sync_out_strided(copy->mem, copy->host, &region));
    break;
  case ON_STREAM:
    OK(co_sync_in_async(copy->mem, 0, copy->host, copy->size, copy->stream));
  }
}

static void copy_both_ways(slow_page *page, co_backend backend, copy_form form, size_t size) {
  co_mem mem;
  PASSES(page, co_alloc(backend, size, &mem));
  host_copy copy = {form, true, own_mem(mem), CO_BLOCKING, new_copy(noise(size, 3), size), size};
  note("copies of %zu bytes in form %d", size, form);
  run_host_copy(&copy);
  copy.inward = false;
  copy.host = new_bytes(size, 0);
  run_host_copy(&copy);
  CHECK(!is_released(page));
  CHECK_BYTES(copy.host, noise(size, 3), size);
  PASSES(page, co_free(mem));
}

static void use_backend(slow_page *page, co_backend backend) {
  foreach (copy_form, form, PLAIN, BATCH, STRIDED)
    foreach (size_t, size, 4 * KIB, LARGE) copy_both_ways(page, backend, form, size);
  co_mem loan = new_loan(new_tensor(LARGE), backend, CO_DISCARD);
  co_stream stream = new_stream(backend);
  PASSES(page, co_fill(loan, 0, LARGE, "f", 1, stream));
  PASSES(page, co_stream_synchronize(stream));
  CHECK_MEM_FILLED(loan, 0, 'f', LARGE);
  PASSES(page, co_free(loan));
}

/* A driver may hold a lock of its own while it copies, so only native memory is used meanwhile. */
static void use_neighbours(slow_page *page, const target *t, const host_copy *stuck) {
  co_mem spare;
  PASSES(page, co_mem_get_info(stuck->mem, &(co_mem_info){0}));
  PASSES(page, co_mem_view(stuck->mem, stuck->size, SPARE, &spare));
  own_mem(spare);
  PASSES(page, co_mem_set_label(stuck->mem, "stuck"));
  PASSES(page, co_backend_get_stats(t->backend, &(co_stats){0}));
  PASSES(page, co_backend_report(t->backend, NULL, 0, &(size_t){0}));
  use_backend(page, new_host()->backend);
  if (t->info.framework != CO_NATIVE) return;
  PASSES(page, co_sync_in(spare, 0, noise(SPARE, 4), SPARE));
  CHECK_MEM(stuck->mem, stuck->size, noise(SPARE, 4), SPARE);
  use_backend(page, t->backend);
}

static void check_fault_stalls_nobody(const target *t, copy_form form, bool inward, size_t size) {
  slow_page *page = new_slow_page(noise(size, 1), size);
  host_copy *stuck = new_bytes(sizeof *stuck, 0);
  *stuck = (host_copy){form,
                       inward,
                       new_mem_holding(t->backend, noise(size + SPARE, 2), size + SPARE),
                       new_stream(t->backend),
                       memory_around(page),
                       size};
  side_call *call = start_side_call(run_host_copy, stuck);
  await_fault(page);
  use_neighbours(page, t, stuck);
  CHECK(!is_released(page));
  release_page(page);
  finish_side_call(call);
  if (inward)
    CHECK_MEM(stuck->mem, 0, noise(size, 1), size);
  else
    CHECK_BYTES(stuck->host, noise(size + SPARE, 2), size);
}

#define TEST_FAULT_IN(call, form, inward)                                                                    \
  TEST(page_fault_in_a_small_##call##_stalls_nobody) {                                                       \
    foreach (size_t, size, SEGMENTS, 4 * KIB, 64 * KIB) check_fault_stalls_nobody(t, form, inward, size);    \
  }                                                                                                          \
  TEST_ON(ON_NATIVE, page_fault_in_a_large_##call##_stalls_nobody) {                                         \
    check_fault_stalls_nobody(t, form, inward, LARGE);                                                       \
  }

TEST_FAULT_IN(sync_in, PLAIN, true)
TEST_FAULT_IN(sync_out, PLAIN, false)
TEST_FAULT_IN(batch_in, BATCH, true)
TEST_FAULT_IN(batch_out, BATCH, false)
TEST_FAULT_IN(strided_in, STRIDED, true)
TEST_FAULT_IN(strided_out, STRIDED, false)
TEST_FAULT_IN(queued_sync_in, ON_STREAM, true)

static void free_copied_memory(void *argument) { OK(co_free(((host_copy *)argument)->mem)); }

/* The free may wait for the copy, and the block must not be reused under it. */
TEST_ON(ON_NATIVE, memory_freed_during_a_page_fault_is_not_reused) {
  foreach (size_t, size, 4 * KIB, LARGE) {
    slow_page *page = new_slow_page(noise(size, 1), size);
    host_copy *stuck = new_bytes(sizeof *stuck, 0);
    *stuck = (host_copy){PLAIN, true, new_mem(t->backend, size), CO_BLOCKING, memory_around(page), size};
    side_call *call = start_side_call(run_host_copy, stuck);
    await_fault(page);
    side_call *freeing = start_side_call(free_copied_memory, stuck);
    co_mem next = new_mem_holding(t->backend, noise(size, 2), size);
    CHECK(!is_released(page));
    release_page(page);
    finish_side_call(call);
    finish_side_call(freeing);
    CHECK_MEM(next, 0, noise(size, 2), size);
  }
}

/* The fill's pattern is the caller's memory too. */
static void fill_from_host(void *argument) {
  const host_copy *fill = argument;
  OK(co_fill(fill->mem, 0, fill->size, fill->host, 4, CO_BLOCKING));
}

TEST(page_fault_on_a_fill_pattern_stalls_nobody) {
  enum { SIZE = 1024 };
  slow_page *page = new_slow_page("pppp", 4);
  host_copy *stuck = new_bytes(sizeof *stuck, 0);
  *stuck = (host_copy){.mem = new_mem_holding(t->backend, noise(SIZE + SPARE, 2), SIZE + SPARE),
                       .host = memory_around(page),
                       .size = SIZE};
  side_call *call = start_side_call(fill_from_host, stuck);
  await_fault(page);
  use_neighbours(page, t, stuck);
  CHECK(!is_released(page));
  release_page(page);
  finish_side_call(call);
  CHECK_MEM_FILLED(stuck->mem, 0, 'p', SIZE);
}

typedef struct slice_read {
  co_tensor slice;
  co_backend backend;
  const uint8_t *expected;
} slice_read;

static void read_slice(void *argument) {
  const slice_read *read = argument;
  CHECK_TENSOR(read->slice, read->backend, read->expected);
}

/* The slow page starts the second half of an import, which another backend fetches. */
TEST_ON(ON_NATIVE, page_fault_in_a_tensors_move_stalls_no_other_part) {
  foreach (size_t, half, 64 * KIB, LARGE) {
    const uint8_t *bytes = noise(2 * half, 1);
    slow_page *page = new_slow_page(bytes, 2 * half);
    int64_t *shape = new_copy(&(int64_t){2 * half}, sizeof *shape);
    DLManagedTensorVersioned managed = {
        .version = {1, 0},
        .dl_tensor = {memory_around(page), {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, shape, NULL, 0}};
    co_tensor whole;
    OK(co_tensor_from_dlpack(new_copy(&managed, sizeof managed), t->backend, CO_BLOCKING, &whole));
    co_tensor first = new_slice(own_tensor(whole), 0, half);
    co_backend other = new_host()->backend;
    slice_read read = {new_slice(whole, half, 2 * half), other, bytes + half};
    side_call *call = start_side_call(read_slice, new_copy(&read, sizeof read));
    await_fault(page);
    foreach (co_backend, backend, other, t->backend) {
      CHECK_TENSOR(first, backend, bytes);
      PASSES(page, co_backend_report(backend, NULL, 0, &(size_t){0}));
    }
    release_page(page);
    finish_side_call(call);
  }
}
