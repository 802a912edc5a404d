/* The program may reset its primary context, as cudaDeviceReset() does. Each test has its own process. */
#include "captures.h"
#include "children.h"
#include "kernels.h"
#include "scene.h"

#include <fake_cuda.h>

enum { SIZE = 4 * MIB, CONTEXT_IS_DESTROYED = 709 };

static int driver_device(const target *t) {
  int device;
  CHECK_EQ(CU(cuDeviceGet)(&device, t->info.ordinal), 0);
  return device;
}

static void reset(const target *t) { CHECK_EQ(CU(cuDevicePrimaryCtxReset_v2)(driver_device(t)), 0); }

SCOPED_CHILD(watch_a_reset) {
  target t = find_target(device);
  void *context = raw_context(&t), *again;
  unsigned long long old_id, new_id;
  int is_active;
  OK(co_backend_free(t.backend));
  CHECK_EQ(CU(cuCtxGetId)(context, &old_id), 0);
  reset(&t);
  CHECK_EQ(CU(cuDevicePrimaryCtxGetState)(driver_device(&t), &(unsigned){0}, &is_active), 0);
  CHECK(!is_active);
  CHECK_EQ(CU(cuCtxGetId)(context, &new_id), CONTEXT_IS_DESTROYED);
  CHECK_EQ(CU(cuDevicePrimaryCtxRetain)(&again, driver_device(&t)), 0);
  CHECK_EQ(CU(cuCtxGetId)(again, &new_id), 0);
  CHECK(again == context && new_id != old_id);
}

TEST_ON(ON_CUDA, reset_keeps_the_contexts_address_and_changes_its_id) {
  run_silent_child("watch_a_reset", t, NULL);
}

SCOPED_CHILD(reset_between_uses) {
  target t = find_target(device);
  OK(co_backend_free(t.backend));
  foreach (bool, program_restarts_it, false, true, false) {
    play_all(&t, NULL);
    reset(&t);
    if (program_restarts_it) CHECK_EQ(CU(cuDevicePrimaryCtxRetain)(&(void *){NULL}, driver_device(&t)), 0);
  }
  play_all(&t, NULL);
  /* The program's one, and the library's on this device and its neighbour. */
  if (fake_cuda_find()) CHECK_EQ(fake_cuda_find()->counts().primary_retains, 3);
}

TEST_ON(ON_CUDA, reset_after_the_last_free_lets_new_backends_work) {
  run_silent_child("reset_between_uses", t, NULL);
}

/* Until the scope ends, there are handles of every kind to a context that has been reset. */
static const target *leave_stale_handles(const char *device) {
  const target *t = own_target(device);
  co_stream stream = new_stream(t->backend);
  co_mem mem = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  OK(co_copy(new_mem_with(t->backend, SIZE, CO_MEM_PINNED), 0, mem, 0, SIZE, stream));
  OK(LAUNCH(new_kernels(t).axpy, ITEMS(SIZE), stream, TENSOR(new_tensor(SIZE), CO_READ_WRITE),
            MEM(mem, CO_READ), VALUE(uint32_t, 1)));
  co_event event = new_event(stream);
  raw_stream(stream);
  CUDA_OK(t, CU(cuCtxSynchronize)());
  reset(t);
  FAILS(CO_ERR_DEVICE, co_sync_out(mem, 0, new_bytes(SIZE, 0), SIZE));
  SAYS("reset");
  FAILS(CO_ERR_DEVICE, co_fill(mem, 0, SIZE, "x", 1, stream));
  FAILS(CO_ERR_DEVICE, co_event_elapsed(event, event, &(double){0}));
  return t;
}

SCOPED_CHILD(free_after_a_reset) { leave_stale_handles(device); }

TEST_ON(ON_CUDA, reset_fails_old_handles_but_not_their_frees) {
  run_silent_child("free_after_a_reset", t, NULL);
}

typedef struct successor {
  const char *device;
  co_backend backend;
  co_mem mem;
} successor;

static void start_beside_stale_handles(void *argument) {
  successor *self = argument;
  play_all(leave_stale_handles(self->device), NULL);
  self->backend = find_target(self->device).backend;
  OK(co_alloc(self->backend, SIZE, &self->mem));
  OK(co_sync_in(self->mem, 0, noise(SIZE, 2), SIZE));
}

/* A real driver gives the new objects the old ones' addresses. */
SCOPED_CHILD(outlive_stale_handles) {
  successor self = {.device = device};
  run_scoped(start_beside_stale_handles, &self);
  own_backend(self.backend);
  CHECK_MEM(own_mem(self.mem), 0, noise(SIZE, 2), SIZE);
}

TEST_ON(ON_CUDA, reset_lets_new_backends_work_beside_old_handles) {
  run_silent_child("outlive_stale_handles", t, NULL);
}

SCOPED_CHILD(carry_a_tensor_over_a_reset) {
  co_tensor tensor = new_tensor(SIZE);
  for (uint64_t seed = 1; seed <= 3; seed++) {
    target t = find_target(device);
    if (seed > 1) CHECK_TENSOR(tensor, t.backend, noise(SIZE, seed - 1));
    write_tensor(tensor, t.backend, noise(SIZE, seed));
    OK(co_tensor_evict(tensor, t.backend));
    OK(co_backend_synchronize(t.backend));
    OK(co_backend_free(t.backend));
    reset(&t);
  }
}

TEST_ON(ON_CUDA, reset_spares_an_evicted_tensor) { run_silent_child("carry_a_tensor_over_a_reset", t, NULL); }
