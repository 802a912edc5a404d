/* The library leaves the thread's CUDA context alone, and survives the loss of its own. */
#include "children.h"
#include "foreign.h"
#include "kernels.h"
#include "scene.h"

#include <fake_cuda.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void check_context(stage *on) {
  void *current;
  CHECK_EQ(CU(cuCtxGetCurrent)(&current), 0);
  if (current != on->hook_data) FAIL("the current context has changed after %s", on->latest_call);
}

static void play_in_context(const target *t, void *context) {
  stage hooks = {.after_each_call = check_context, .hook_data = context, .latest_call = "the frees"};
  if (context) CHECK_EQ(CU(cuCtxPushCurrent_v2)(context), 0);
  play_all(t, &hooks);
  check_context(&hooks);
  /* An extra push of the same context would only show below it. */
  if (context) CHECK_EQ(CU(cuCtxPopCurrent_v2)(&context), 0);
  hooks.hook_data = NULL;
  check_context(&hooks);
}

TEST_ON(ON_CUDA, context_stays_absent) { play_in_context(t, NULL); }
TEST_ON(ON_CUDA, context_stays_the_callers_own) { play_in_context(t, new_foreign_context(t)); }
TEST_ON(ON_CUDA, context_stays_the_primary_one) { play_in_context(t, raw_context(t)); }

static void fault_the_device(void *device) {
  enum { SIZE = 4 * MIB };
  const target *t = own_target(device), *host = own_target("native");
  co_stream faulty = new_stream(t->backend), waiting = new_stream(t->backend);
  co_mem mem = new_mem(t->backend, SIZE), pinned = new_mem_with(t->backend, SIZE, CO_MEM_PINNED);
  co_tensor lost = new_tensor(SIZE), safe = new_tensor(SIZE);
  write_tensor(safe, host->backend, noise(SIZE, 1));
  CHECK_TENSOR(safe, t->backend, noise(SIZE, 1));
  co_kernel axpy = new_kernels(t).axpy;
  OK(co_sync_in(mem, 0, noise(SIZE, 2), SIZE));

  fake_cuda_find()->fault_next_launch();
  OK(LAUNCH(axpy, ITEMS(SIZE), faulty, TENSOR(lost, CO_READ_WRITE), MEM(mem, CO_READ), VALUE(uint32_t, 1)));
  OK(co_fill(mem, 0, SIZE, "x", 1, waiting));
  OK(co_copy(pinned, 0, mem, 0, SIZE, waiting));
  co_event event = new_event(waiting);

  FAILS(CO_ERR_DEVICE, co_event_synchronize(event));
  SAYS("ILLEGAL_ADDRESS");
  FAILS(CO_ERR_DEVICE, co_event_is_done(event, &(bool){false}));
  FAILS(CO_ERR_DEVICE, co_stream_synchronize(faulty));
  FAILS(CO_ERR_DEVICE, co_stream_synchronize(waiting));
  FAILS(CO_ERR_DEVICE, co_backend_synchronize(t->backend));
  FAILS(CO_ERR_DEVICE, co_sync_out(mem, 0, new_bytes(SIZE, 0), SIZE));
  FAILS(CO_ERR_DEVICE, co_sync_in(mem, 0, noise(SIZE, 3), SIZE));
  FAILS(CO_ERR_DEVICE, co_mem_as_native(pinned, CO_READ, &(void *){NULL}));

  co_mem loan = {0};
  co_status status = co_tensor_acquire(lost, host->backend, CO_READ, &loan);
  FAILS(CO_ERR_DEVICE, status == CO_OK ? co_sync_out(own_mem(loan), 0, &(char){0}, 1) : status);
  CHECK_TENSOR(safe, host->backend, noise(SIZE, 1));
  play_all(host, NULL);
}

SCOPED_CHILD(suffer_a_device_fault) {
  run_scoped(fault_the_device, device);
  CHECK_EQ(fake_cuda_find()->faults.live_objects(), 0);
}

TEST_ON(ON_CUDA, device_fault_fails_waits_but_not_frees) {
  faults_of(t);
  run_silent_child("suffer_a_device_fault", t, NULL);
}

/* Private pages would be copy-on-write, and the device might keep the ones that the parent gives up. */
TEST_ON(ON_CUDA, pinned_memory_is_shared_with_a_forked_child) {
  co_mem pinned = new_mem_with(t->backend, MIB, CO_MEM_PINNED), mem = new_mem(t->backend, MIB);
  void *bytes;
  int status;
  OK(co_mem_as_native(pinned, CO_READ_WRITE, &bytes));
  pid_t child = fork();
  if (child == 0) {
    memset(bytes, 7, MIB);
    _exit(0);
  }
  CHECK_EQ(waitpid(child, &status, 0), child);
  CHECK_EQ(status, 0);
  OK(co_copy(mem, 0, pinned, 0, MIB, CO_BLOCKING));
  CHECK_MEM_FILLED(mem, 0, 7, MIB);
}
