/* After a fork the child is refused the parent's handles and drivers, and everything else works. */
#include "children.h"
#include "kernels.h"
#include "process.h"
#include "scene.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

enum { SIZE = 4 * MIB, BUSY_THREADS = 3 };

static void in_forked_child(void (*body)(void *), const void *argument, void (*leave)(int)) {
  pid_t child = fork();
  CHECK(child >= 0);
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    leave(run_guarded(body, (void *)argument) != PASSED);
  }
  int status;
  CHECK_EQ(waitpid(child, &status, 0), child);
  CHECK_EQ(exit_status(status), 0);
}

/* Avoids noise(), whose lock a thread of the parent may have held. */
static void use_native(void *unused) {
  (void)unused;
  co_backend host = own_target("native")->backend;
  co_mem loan = new_loan(new_tensor(SIZE), host, CO_DISCARD);
  OK(co_sync_in_async(loan, 0, new_bytes(SIZE, 7), SIZE, new_stream(host)));
  CHECK_MEM_FILLED(loan, 0, 7, SIZE);
}

typedef struct inheritance {
  const target *t;
  co_mem mem;
  co_stream stream;
  co_event event;
  co_tensor tensor;
  co_kernel kernel;
} inheritance;

static void use_inherited_handles(void *argument) {
  const inheritance *old = argument;
  co_mem mem = {0};
  /* New objects first, so that a reused slot would show. */
  play_all(own_target("native"), NULL);
  FAILS(CO_ERR_FORKED, co_alloc(old->t->backend, 1, &mem));
  FAILS(CO_ERR_FORKED, co_backend_synchronize(old->t->backend));
  FAILS(CO_ERR_FORKED, co_sync_in(old->mem, 0, "x", 1));
  FAILS(CO_ERR_FORKED, co_stream_synchronize(old->stream));
  FAILS(CO_ERR_FORKED, co_event_synchronize(old->event));
  FAILS(CO_ERR_FORKED, co_tensor_acquire(old->tensor, own_target("native")->backend, CO_READ, &mem));
  FAILS(CO_ERR_FORKED, co_launch(old->kernel, ITEMS(1), NULL, 0, CO_BLOCKING));
  OK(co_free(old->mem));
  OK(co_stream_free(old->stream));
  OK(co_event_free(old->event));
  OK(co_tensor_free(old->tensor));
  OK(co_kernel_free(old->kernel));
  OK(co_backend_free(old->t->backend));
  FAILS(CO_ERR_FORKED, co_sync_in(old->mem, 0, "x", 1));
  co_backend_config driver = {.framework = old->t->info.framework};
  if (driver.framework != CO_NATIVE) FAILS(CO_ERR_FORKED, co_backend_new(&driver, &(co_backend){0}));
  in_forked_child(use_native, NULL, _exit);
}

TEST(fork_refuses_inherited_handles) {
  inheritance old = {t, new_mem(t->backend, SIZE), new_stream(t->backend), .tensor = new_tensor(SIZE),
                     .kernel = new_kernels(t).ramp};
  OK(co_sync_in_async(old.mem, 0, noise(SIZE, 1), SIZE, old.stream));
  old.event = new_event(old.stream);
  in_forked_child(use_inherited_handles, &old, _exit);
  CHECK_MEM(old.mem, 0, noise(SIZE, 1), SIZE);
}

static void use_device(void *device) { play_all(own_target(device), NULL); }

/* The child leaves through exit(), whose handlers must not wait for the parent's threads. */
SCOPED_CHILD(fork_before_the_driver_starts) {
  co_backend host = own_target("native")->backend;
  OK(co_fill(new_mem(host, SIZE), 0, SIZE, "x", 1, new_stream(host)));
  in_forked_child(use_device, device, exit);
  use_device(device);
}

TEST(fork_leaves_unstarted_drivers_usable) { run_silent_child("fork_before_the_driver_starts", t, NULL); }

typedef struct crowd {
  const target *t;
  atomic_bool dismissed;
} crowd;

static void churn(void *argument) {
  co_backend backend = ((const target *)argument)->backend;
  for (size_t size = 1; size < 64 * KIB; size += size / 8 + 1) OK(co_free(new_mem(backend, size)));
  co_mem loan = new_loan(new_tensor(SIZE), backend, CO_DISCARD);
  OK(co_sync_in_async(loan, 0, noise(SIZE, 1), SIZE, new_stream(backend)));
  CHECK_MEM(loan, 0, noise(SIZE, 1), SIZE);
}

static void dismiss(void *argument) { ((crowd *)argument)->dismissed = true; }

static void fork_or_churn(size_t index, void *argument) {
  crowd *shared = argument;
  defer(dismiss, shared);
  if (index < BUSY_THREADS)
    while (!shared->dismissed) run_scoped(churn, (void *)shared->t);
  else
    for (size_t i = 0; i < scaled(60, 10); i++) in_forked_child(use_native, NULL, _exit);
}

TEST(fork_while_other_threads_are_busy) { run_threads(BUSY_THREADS + 1, fork_or_churn, &(crowd){t, false}); }
