/* Requests that fit must succeed, and soon, whatever came before them and whatever other threads do. */
#include "pressure.h"

#include <fake_cuda.h>

static co_mem new_raw_block(const target *t, size_t size) {
  return new_mem_with(t->backend, size, CO_MEM_UNINITIALIZED);
}

TEST(small_block_in_a_full_pool_does_not_hold_a_large_buffer) {
  const target *small = limited(t, 128 * MIB);
  OK(co_free(new_raw_block(small, 126 * MIB)));
  co_mem first = new_raw_block(small, 60 * MIB);
  new_raw_block(small, 5 * MIB);
  OK(co_free(first));
  new_raw_block(small, 70 * MIB);
}

TEST(tiny_block_in_a_full_pool_does_not_hold_a_large_buffer) {
  const target *small = limited(t, 64 * MIB);
  OK(co_free(new_raw_block(small, 63 * MIB)));
  new_raw_block(small, 256);
  OK(co_backend_trim(small->backend));
  CHECK_LE(stats_of(small->backend).reserved_bytes, 4 * MIB);
}

typedef struct rivals {
  const target *t;
  stall *held;
  size_t size;
  bool trims;
} rivals;

static void need_the_freed_memory(size_t index, void *argument) {
  const rivals *self = argument;
  pause_for(0.1 * index);
  if (index == 2)
    end_stall(self->held);
  else if (index == 0 && self->trims)
    OK(co_backend_trim(self->t->backend));
  else
    new_raw_block(self->t, self->size);
}

static void compete_for_busy_buffers(const target *t, bool trims) {
  const target *small = limited(t, 64 * MIB);
  batch *blocks = new_batch(small, 0, 60 * MIB, 20 * MIB, 20 * MIB);
  teach_pool(blocks);
  allocate_batch(blocks);
  co_stream stream = new_stream(small->backend);
  rivals self = {small, begin_stall(small, stream), 30 * MIB, trims};
  for (size_t i = 0; i < blocks->count; i++) OK(co_fill(blocks->blocks[i], 0, KIB, "f", 1, stream));
  free_batch(blocks);
  run_threads(3, need_the_freed_memory, &self);
}

TEST(allocation_waits_for_buffers_that_a_trim_is_returning) { compete_for_busy_buffers(t, true); }
TEST(allocation_waits_for_buffers_that_another_is_returning) { compete_for_busy_buffers(t, false); }

TEST_ON(ON_CUDA, full_device_waits_for_a_buffer_that_another_thread_frees) {
  leave_only(t, 256 * MIB);
  teach_pool(new_batch(t, 0, 240 * MIB, 80 * MIB, 80 * MIB));
  rivals self = {t, begin_foreign_stall(t, new_foreign_stream(t)), 100 * MIB, false};
  run_threads(3, need_the_freed_memory, &self);
}

enum { THREADS = 4, LARGEST = MIB, TENSORS_EACH = 24 };

/* Each thread holds one loan or one block at a time, so three quarters of the pool can always be had. */
static void churn(size_t index, void *argument) {
  const target *small = argument;
  rng random = {options.seed + index};
  co_tensor tensors[TENSORS_EACH];
  size_t sizes[TENSORS_EACH];
  for (size_t i = 0; i < TENSORS_EACH; i++) {
    sizes[i] = 1 + random_below(&random, i % 2 ? LARGEST : LARGEST / 8);
    tensors[i] = new_tensor_holding(small->backend, noise(sizes[i], i), sizes[i]);
  }
  for (int step = 0; step < 3000; step++) {
    co_mem mem;
    if (random_below(&random, 4) == 0)
      OK(co_alloc_with(small->backend, 1 + random_below(&random, LARGEST), CO_MEM_UNINITIALIZED, &mem));
    else
      OK(co_tensor_acquire(tensors[random_below(&random, TENSORS_EACH)], small->backend, CO_READ_WRITE,
                           &mem));
    OK(co_free(mem));
  }
  for (size_t i = 0; i < TENSORS_EACH; i++) CHECK_TENSOR(tensors[i], small->backend, noise(sizes[i], i));
}

TEST(threads_that_evict_each_other_are_never_refused) {
  run_threads(THREADS, churn, limited(t, 4 * THREADS * LARGEST));
}

TEST_ON(ON_CUDA, full_device_of_freed_memory_serves_a_strided_copy_on_a_thread) {
  enum { SIZE = 16 * MIB };
  const target *host = new_host();
  co_mem src = new_mem_holding(host->backend, noise(SIZE, 1), SIZE), dst = new_mem(t->backend, SIZE);
  co_stream stream = new_stream(t->backend);
  co_region region = {.extent = {8, SIZE / 16, 1}, .dst_pitch = {16}, .src_pitch = {16}};
  CHECK_MEM_FILLED(dst, 0, 0, SIZE);
  leave_only(t, 256 * MIB);
  teach_pool(new_batch(t, 0, 224 * MIB, 16 * MIB, 16 * MIB));
  take_all_device_memory(t);
  OK(co_copy_strided(dst, src, &region, stream));
  OK(co_stream_synchronize(stream));
}

typedef struct events {
  const target *t;
  size_t count;
  void *all[256];
} events;

static void destroy_events(void *argument) {
  const events *self = argument;
  for (size_t i = 0; i < self->count; i++) CUDA_OK(self->t, CU(cuEventDestroy_v2)(self->all[i]));
}

/* Makes events until the full device refuses one. */
static void use_up_events(const target *t) {
  events *self = new_copy(&(events){.t = t}, sizeof *self);
  defer(destroy_events, self);
  enter_cuda(t);
  while (self->count < COUNT(self->all) && CU(cuEventCreate)(&self->all[self->count], 0) == 0) self->count++;
  CHECK_EQ(CU(cuCtxPopCurrent_v2)(&(void *){NULL}), 0);
}

TEST_ON(ON_CUDA, full_device_of_freed_memory_gives_a_tensor_to_the_host) {
  if (!fake_cuda_find()) SKIP("a real driver has events to spare");
  co_tensor tensor = new_tensor(16 * MIB);
  co_mem loan = new_loan(tensor, t->backend, CO_DISCARD);
  OK(co_fill(loan, 0, 16 * MIB, "f", 1, CO_BLOCKING));
  OK(co_free(loan));
  leave_only(t, 256 * MIB);
  teach_pool(new_batch(t, 0, 224 * MIB, 16 * MIB, 16 * MIB));
  take_all_device_memory(t);
  use_up_events(t);
  CHECK_MEM_FILLED(new_loan(tensor, new_host()->backend, CO_READ), 0, 'f', 16 * MIB);
}

TEST(hopeless_request_leaves_tensors_in_a_slab_of_plain_memory) {
  const target *small = limited(t, 64 * MIB);
  co_mem first = new_raw_block(small, KIB);
  new_raw_block(small, 62 * MIB);
  for (size_t i = 0; i < 16; i++) new_tensor_holding(small->backend, noise(64 * KIB, i), 64 * KIB);
  OK(co_free(first));
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(small->backend, 32 * MIB, &(co_mem){0}));
  CHECK_EQ(settled_stats(small).evicted_bytes, 0);
}
