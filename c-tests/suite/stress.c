/* Runs the stress in rounds, and checks the pools and the process between them. */
#include "stress.h"

#include <malloc.h>
#include <stdio.h>

static void free_shared_handles(void *argument) {
  stress *self = argument;
  for (size_t i = 0; i < SLOTS; i++) {
    OK(co_free(self->slots[i].buffer.mem));
    self->slots[i].buffer = (buffer){0};
  }
  for (size_t i = 0; i < self->device_count; i++)
    for (size_t j = 0; j < STREAMS; j++)
      OK(co_stream_free((co_stream){atomic_exchange(&self->devices[i].streams[j], 0)}));
}

static stress *new_stress(void) {
  stress *self = new_bytes(sizeof *self, 0);
  self->host = new_host()->backend;
  for (size_t i = 0; i < SLOTS; i++) pthread_mutex_init(&self->slots[i].lock, NULL);
  for (size_t i = 0; i < TENSORS; i++) {
    shared_tensor *each = &self->tensors[i];
    each->whole = new_tensor(THREADS * row_size());
    each->expected = new_bytes(THREADS * row_size(), 0);
    for (size_t row = 0; row < THREADS; row++)
      each->rows[row] = new_slice(each->whole, row * row_size(), (row + 1) * row_size());
  }
  defer(free_shared_handles, self);
  for (; self->device_count < chosen_target_count(); self->device_count++) {
    const target *chosen = &chosen_targets()[self->device_count];
    device *each = &self->devices[self->device_count];
    each->roomy = limited(chosen, 0);
    each->cramped = limited(chosen, cramped_limit());
    each->axpy = new_kernels(each->cramped).axpy;
    for (size_t j = 0; j < STREAMS; j++) {
      co_stream stream;
      OK(co_stream_new(each->roomy->backend, &stream));
      each->streams[j] = stream.id;
    }
  }
  return self;
}

typedef struct block {
  uintptr_t start, size;
} block;

/* An OpenCL buffer has no address, so its handle stands for it. */
static block block_of(const buffer *live) {
  void *raw;
  if (live->pinned)
    OK(co_mem_as_native(live->mem, CO_READ, &raw));
  else
    raw = raw_memory(live->device->roomy, live->mem, CO_READ, CO_BLOCKING);
  if (!live->pinned && live->device->roomy->info.framework == CO_OPENCL) return (block){(uintptr_t)raw, 1};
  CHECK_EQ((uintptr_t)raw % 256, 0);
  return (block){(uintptr_t)raw, live->size};
}

static void check_live_blocks_are_apart(const stress *self) {
  block blocks[SLOTS];
  size_t count = 0;
  for (size_t i = 0; i < SLOTS; i++) {
    if (!self->slots[i].buffer.mem.id) continue;
    block next = blocks[count++] = block_of(&self->slots[i].buffer);
    for (size_t j = 0; j + 1 < count; j++)
      CHECK(next.start + next.size <= blocks[j].start || blocks[j].start + blocks[j].size <= next.start);
  }
}

static void check_pools(const stress *self, const device *where) {
  size_t count = 0, bytes = 0, device_bytes = 0;
  for (size_t i = 0; i < SLOTS; i++) {
    const buffer *each = &self->slots[i].buffer;
    if (each->device != where) continue;
    count++;
    bytes += each->size;
    device_bytes += each->pinned ? 0 : each->size;
  }
  co_stats roomy = settled_stats(where->roomy), cramped = settled_stats(where->cramped);
  CHECK_EQ(roomy.live_count, count);
  CHECK_EQ(roomy.live_bytes, bytes);
  CHECK_LE(roomy.live_bytes, roomy.peak_live_bytes);
  CHECK_LE(device_bytes, roomy.reserved_bytes);
  CHECK_LE(cramped.live_bytes, cramped.reserved_bytes);
  CHECK_LE(cramped.reserved_bytes, cramped_limit());
}

static void check_every_byte(const stress *self) {
  for (size_t i = 0; i < SLOTS; i++) {
    const buffer *each = &self->slots[i].buffer;
    if (each->mem.id) CHECK_MEM(each->mem, 0, noise(each->size, each->seed), each->size);
  }
  for (size_t i = 0; i < TENSORS; i++)
    for (size_t row = 0; row < THREADS; row++)
      CHECK_TENSOR(self->tensors[i].rows[row], self->devices[0].cramped->backend,
                   self->tensors[i].expected + row * row_size());
}

static void run_round(void *argument) {
  stress *self = argument;
  run_threads(THREADS, run_stress_steps, self);
  note("the checks after round %zu", self->round++);
  for (size_t i = 0; i < self->device_count; i++) check_pools(self, &self->devices[i]);
  check_live_blocks_are_apart(self);
  check_every_byte(self);
}

typedef struct footprint {
  size_t resident, threads, descriptors;
} footprint;

static footprint trimmed_footprint(stress *self, const char *moment) {
  for (size_t i = 0; i < self->device_count; i++) {
    OK(co_backend_trim(self->devices[i].roomy->backend));
    OK(co_backend_trim(self->devices[i].cramped->backend));
  }
  OK(co_backend_trim(self->host));
  malloc_trim(0);
  footprint held = {resident_bytes(), thread_count(), descriptor_count()};
  printf("  %s: %zu steps, %zu met a freed handle; %zu MiB resident, %zu threads, %zu descriptors\n", moment,
         (size_t)self->steps, (size_t)self->lost_races, held.resident / MIB, held.threads, held.descriptors);
  return held;
}

/* Workers and staging rings start on first need, so each has a bounded allowance that time does not grow. */
static void check_flat(footprint warm, footprint last, size_t devices) {
  CHECK_LE(last.threads, warm.threads + THREADS);
  CHECK_LE(last.descriptors, warm.descriptors + 2 * devices);
  /* Sanitizers hold freed memory back on purpose. */
  if (!options.light) CHECK_LE(last.resident, warm.resident + 64 * MIB * (devices + 1));
}

static void check_everything_returns(stress *self) {
  free_shared_handles(self);
  for (size_t i = 0; i < TENSORS; i++) {
    OK(co_tensor_free(self->tensors[i].whole));
    for (size_t row = 0; row < THREADS; row++) OK(co_tensor_free(self->tensors[i].rows[row]));
  }
  for (size_t i = 0; i < self->device_count; i++)
    foreach (const target *, each, self->devices[i].roomy, self->devices[i].cramped) {
      CHECK_EQ(settled_stats(each).live_count, 0);
      OK(co_backend_trim(each->backend));
      CHECK_EQ(stats_of(each->backend).reserved_bytes, 0);
    }
}

static void run_rounds(stress *self, size_t at_least, double seconds) {
  double deadline = now() + seconds;
  for (size_t i = 0; i < at_least || now() < deadline; i++) run_scoped(run_round, self);
}

TEST_TOGETHER(sixteen_threads_share_every_handle) {
  stress *self = new_stress();
  run_rounds(self, 2, options.seconds / 4);
  footprint warm = trimmed_footprint(self, "warm");
  run_rounds(self, 4, options.seconds * 3 / 4);
  check_flat(warm, trimmed_footprint(self, "last"), self->device_count);
  check_everything_returns(self);
}
