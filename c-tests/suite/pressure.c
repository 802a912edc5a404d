#include "pressure.h"

#include <fake_cuda.h>

typedef struct device_test {
  void (*body)(const target *);
  const char *device;
} device_test;

static void run_device_test(void *argument) {
  const device_test *self = argument;
  target found = find_target(self->device);
  own_backend(found.backend);
  self->body(new_copy(&found, sizeof found));
}

int run_as_test(void (*body)(const target *), const char *device) {
  if (run_guarded(run_device_test, &(device_test){body, device}) != PASSED) return 1;
  const fake_cuda *fake = fake_cuda_find();
  return fake && fake->faults.violations() > 0;
}

void require_child(const char *name, const target *t, const char *variable) {
  child_result child = run_child(name, t, (const char *[]){variable, NULL});
  if (child.status != 0) FAIL("with \"%s\", status %d:\n%s%s", variable, child.status, child.out, child.err);
}

void run_on_large_device(void (*body)(const target *), const char *child, const target *t) {
  if (options.light) SKIP("light mode");
  if (t->info.framework == CO_CUDA && fake_cuda_find())
    require_child(child, t, "FAKE_CUDA_GIB=80");
  else
    body(t);
}

typedef struct backend_test {
  void (*body)(const target *, const void *);
  const target *t;
  const void *argument;
} backend_test;

static void run_backend_test(void *argument) {
  const backend_test *self = argument;
  self->body(limited(self->t, 0), self->argument);
}

void run_on_new_backend(void (*body)(const target *, const void *), const target *t, const void *argument) {
  run_scoped(run_backend_test, &(backend_test){body, t, argument});
}

static void free_deferred_batch(void *self) { free_batch(self); }

batch *new_batch(const target *t, uint32_t flags, size_t total, size_t smallest, size_t largest) {
  size_t most = total / smallest;
  batch *self = new_copy(&(batch){.t = t, .flags = flags}, sizeof *self);
  self->sizes = new_bytes(most * sizeof *self->sizes, 0);
  self->blocks = new_bytes(most * sizeof *self->blocks, 0);
  rng random = {options.seed};
  while (total - self->bytes >= smallest) {
    size_t size = smallest - 1 + random_size(&random, largest - smallest + 1);
    self->sizes[self->count] = MIN(size, total - self->bytes);
    self->bytes += self->sizes[self->count++];
  }
  defer(free_deferred_batch, self);
  return self;
}

void allocate_batch(batch *self) {
  for (size_t i = 0; i < self->count; i++)
    OK(co_alloc_with(self->t->backend, self->sizes[i], self->flags | CO_MEM_UNINITIALIZED, &self->blocks[i]));
}

void free_batch(batch *self) {
  for (size_t i = 0; i < self->count; i++) {
    OK(co_free(self->blocks[i]));
    self->blocks[i].id = 0;
  }
}

void teach_pool(batch *self) {
  for (int round = 0; round < 3; round++) {
    allocate_batch(self);
    free_batch(self);
  }
}

void use_tensor(co_tensor tensor, const target *t, co_access access) {
  co_mem loan;
  OK(co_tensor_acquire(tensor, t->backend, access, &loan));
  OK(co_free(loan));
}

size_t free_device_bytes(const target *t) {
  size_t available, total;
  CUDA_OK(t, CU(cuMemGetInfo_v2)(&available, &total));
  return available;
}

void leave_only(const target *t, size_t room) {
  OK(co_backend_trim(t->backend)); /* earlier tests may have left memory on its way to the driver */
  size_t available = free_device_bytes(t);
  if (available <= room) SKIP("the device has too little free memory");
  new_foreign_buffer(t, available - room);
}

typedef struct ballast {
  const target *t;
  size_t count;
  void *buffers[256];
} ballast;

static void free_ballast(void *argument) {
  const ballast *self = argument;
  for (size_t i = 0; i < self->count; i++) CUDA_OK(self->t, CU(cuMemFree_v2)(self->buffers[i]));
}

static bool grow_ballast(ballast *self, size_t size) {
  enter_cuda(self->t);
  bool granted = CU(cuMemAlloc_v2)(&self->buffers[self->count], size) == 0;
  CHECK_EQ(CU(cuCtxPopCurrent_v2)(&(void *){NULL}), 0);
  self->count += granted;
  return granted;
}

/* A real driver grants somewhat less than it calls free. */
void take_all_device_memory(const target *t) {
  ballast *self = new_copy(&(ballast){.t = t}, sizeof *self);
  defer(free_ballast, self);
  for (size_t size = free_device_bytes(t); size >= 64 * KIB;) {
    CHECK(self->count < COUNT(self->buffers));
    if (!grow_ballast(self, size)) size /= 2;
  }
}
