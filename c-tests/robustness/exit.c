/* Exiting with work in flight gives status 0, silence and no hang. */
#include "children.h"
#include "kernels.h"

#include <pthread.h>
#include <stdlib.h>

enum { SIZE = 8 * MIB };

static struct {
  co_backend backend, host;
  co_stream stream;
  co_event event;
  co_mem mem, pinned, on_host;
  co_tensor tensor;
  co_kernel kernel;
} held;

static void queue_work(const char *device) {
  const target *t = own_target(device);
  held.backend = t->backend;
  held.host = own_target("native")->backend;
  held.stream = new_stream(held.backend);
  held.mem = new_mem(held.backend, SIZE);
  held.pinned = new_mem_with(held.backend, SIZE, CO_MEM_PINNED);
  held.on_host = new_mem(held.host, SIZE);
  held.tensor = new_tensor(SIZE);
  held.kernel = new_kernels(t).ramp;
  write_tensor(held.tensor, held.host, noise(SIZE, 1));
  OK(co_sync_in_async(held.mem, 0, noise(SIZE, 2), SIZE, held.stream));
  OK(co_tensor_prefetch(held.tensor, held.backend));
  OK(LAUNCH(held.kernel, ITEMS(SIZE), held.stream, MEM(held.mem, CO_READ_WRITE), VALUE(uint32_t, 1)));
  for (int round = 0; round < 4; round++) {
    OK(co_copy(held.pinned, 0, held.mem, 0, SIZE, held.stream));
    OK(co_copy(held.on_host, 0, held.mem, 0, SIZE, held.stream));
  }
  held.event = new_event(held.stream);
}

/* exit() is what a return from main does, and here it also skips the scope's frees. */
SCOPED_CHILD(exit_without_freeing) {
  queue_work(device);
  exit(0);
}

static void free_everything(void) {
  OK(co_backend_free(held.backend));
  OK(co_backend_free(held.host));
  OK(co_stream_free(held.stream));
  OK(co_kernel_free(held.kernel));
  OK(co_tensor_free(held.tensor));
  foreach (co_mem, mem, held.mem, held.pinned, held.on_host) OK(co_free(mem));
  OK(co_event_free(held.event));
  FAILS(CO_ERR_STALE_HANDLE, co_free(held.mem));
}

/* Registered first, the handler runs last: after the drivers' own, and after thread-locals have gone. */
SCOPED_CHILD(exit_and_free_in_handler) {
  atexit(free_everything);
  queue_work(device);
  exit(0);
}

SCOPED_CHILD(exit_and_free_in_late_handler) {
  queue_work(device);
  atexit(free_everything);
  exit(0);
}

static void *exit_process(void *unused) {
  (void)unused;
  exit(0);
}

SCOPED_CHILD(exit_from_another_thread) {
  queue_work(device);
  pthread_t thread;
  CHECK_EQ(pthread_create(&thread, NULL, exit_process, NULL), 0);
  pthread_join(thread, NULL);
}

static void exit_in_every_way(const target *t, const char *const *environment) {
  foreach (const char *, child, "exit_without_freeing", "exit_and_free_in_handler",
           "exit_and_free_in_late_handler", "exit_from_another_thread")
    run_silent_child(child, t, environment);
}

TEST(exit_with_work_in_flight) { exit_in_every_way(t, NULL); }

/* PoCL then compiles the kernel on its own thread, while exit destroys the compiler. */
TEST_ON(ON_OPENCL, exit_with_a_cold_kernel_cache) {
  exit_in_every_way(t, ENVIRONMENT("POCL_KERNEL_CACHE=0"));
}
