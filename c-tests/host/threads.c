/* Calls from a thread that has been cancelled, or that has the smallest stack. */
#include "children.h"
#include "kernels.h"

#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { KERNEL_ITEMS = 4096 };

/* It is set up outside the thread, so that only the library's calls can reach a cancellation point. */
typedef struct tour {
  const char *device;
  int file;
  size_t size;
  const uint8_t *sent, *other;
  bool is_cancelled, has_passed;
} tour;

static void nap(const size_t *begin, const size_t *end, void *const *args) {
  (void)begin, (void)end, (void)args;
  nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
}

static void launch_kernels(const target *t, co_stream stream) {
  co_mem mem = new_mem(t->backend, KERNEL_ITEMS);
  uint8_t *expected = new_bytes(KERNEL_ITEMS, 0);
  apply_ramp(expected, 5, KERNEL_ITEMS);
  OK(LAUNCH(new_kernels(t).ramp, ITEMS(KERNEL_ITEMS), stream, MEM(mem, CO_DISCARD), VALUE(uint32_t, 5)));
  CHECK_MEM(mem, 0, expected, KERNEL_ITEMS);
  if (t->info.framework != CO_NATIVE) return;
  co_kernel napping;
  OK(co_kernel_from_function(t->backend, nap, &napping));
  OK(co_launch(own_kernel(napping), ITEMS(4), NULL, 0, stream));
}

/* As own_target, whose lists would fill the smallest stack by themselves. */
static const target *start_target(const char *name) {
  target *t = new_bytes(sizeof *t, 0);
  co_device *devices = new_bytes(MAX_TARGETS * sizeof *devices, 0);
  size_t letters = strcspn(name, "0123456789"), index = atoi(name + letters), count = 0;
  foreach (co_framework, framework, CO_NATIVE, CO_OPENCL, CO_CUDA)
    if (strncmp(name, framework_name(framework), letters) == 0)
      OK(co_devices(framework, devices, MAX_TARGETS, &count));
  CHECK(index < count);
  t->device = devices[index];
  OK(co_device_get_info(t->device, &t->info));
  t->backend = new_backend((co_backend_config){.devices = &t->device, .device_count = 1});
  return t;
}

/* These are the process's first calls, so they also load the driver and start its compiler. */
static void make_every_kind_of_call(void *argument) {
  const tour *plan = argument;
  const target *t = start_target(plan->device);
  co_mem mem = new_mem_holding(t->backend, plan->sent, plan->size);
  co_mem pinned = new_mem_with(t->backend, plan->size, CO_MEM_PINNED);
  OK(co_sync_out_file(mem, 0, plan->file, 3, plan->size));
  OK(co_sync_in_file(pinned, 0, plan->file, 3, plan->size));
  co_stream stream = new_stream(t->backend);
  OK(co_sync_in_async(mem, 0, plan->other, plan->size, stream));
  launch_kernels(t, CO_BLOCKING);
  launch_kernels(t, stream);
  OK(co_stream_synchronize(stream));
  CHECK_MEM(pinned, 0, plan->sent, plan->size);
  CHECK_MEM(mem, 0, plan->other, plan->size);
  co_tensor tensor = new_tensor(plan->size);
  write_tensor(tensor, t->backend, plan->sent);
  OK(co_tensor_evict(tensor, t->backend));
  CHECK_TENSOR(tensor, t->backend, plan->sent);
  OK(co_backend_trim(t->backend));
  FAILS(CO_ERR_IO, co_sync_in_file(mem, 0, -1, 0, 1));
}

static void *take_tour(void *argument) {
  tour *plan = argument;
  if (plan->is_cancelled) pthread_cancel(pthread_self());
  plan->has_passed = run_guarded(make_every_kind_of_call, plan) == PASSED;
  pthread_testcancel();
  return NULL;
}

static void tour_on_a_thread(const char *device, const pthread_attr_t *attributes, bool is_cancelled) {
  temp_file file = new_temp_file();
  int direct = open(file.path, O_RDWR | O_DIRECT | O_CLOEXEC);
  size_t size = scaled(9 * MIB, 100 * KIB) + 1;
  tour plan = {.device = device,
               .file = direct < 0 ? file.fd : own_fd(direct),
               .size = size,
               .sent = noise(size, 1),
               .other = noise(size, 2),
               .is_cancelled = is_cancelled};
  pthread_t thread;
  void *result;
  CHECK_EQ(pthread_create(&thread, attributes, take_tour, &plan), 0);
  CHECK_EQ(pthread_join(thread, &result), 0);
  CHECK(plan.has_passed);
  CHECK(result == (is_cancelled ? PTHREAD_CANCELED : NULL));
}

SCOPED_CHILD(tour_while_cancelled) { tour_on_a_thread(device, NULL, true); }

SCOPED_CHILD(tour_on_a_small_stack) {
  pthread_attr_t attributes;
  pthread_attr_init(&attributes);
  CHECK_EQ(pthread_attr_setstacksize(&attributes, MAX(16 * KIB, (size_t)sysconf(_SC_THREAD_STACK_MIN))), 0);
  tour_on_a_thread(device, &attributes, false);
  pthread_attr_destroy(&attributes);
}

static void run_with_and_without_a_trace(const char *child, const target *t) {
  foreach (const char *, trace, "COASTER_TRACE", new_text("COASTER_TRACE=%s", new_temp_file().path)) {
    note("%s", trace);
    run_silent_child(child, t, ENVIRONMENT("POCL_KERNEL_CACHE=0", trace));
  }
}

TEST(cancellation_waits_until_the_call_is_over) { run_with_and_without_a_trace("tour_while_cancelled", t); }

TEST(smallest_stack_is_enough) { run_with_and_without_a_trace("tour_on_a_small_stack", t); }
