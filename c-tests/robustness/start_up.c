/* Finding drivers: at once from many threads, and when they are absent, broken or rude. */
#include "children.h"
#include "scene.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

enum { THREADS = 16 };

typedef struct listing {
  co_device devices[MAX_TARGETS];
  size_t count;
} listing;

static void list_devices(size_t index, void *listings) {
  listing *own = (listing *)listings + index;
  OK(co_devices(CO_AUTO, own->devices, MAX_TARGETS, &own->count));
}

SCOPED_CHILD(list_from_many_threads) {
  listing listings[THREADS + 1] = {0};
  run_threads(THREADS, list_devices, listings);
  list_devices(THREADS, listings);
  CHECK(listings[THREADS].count > 0);
  for (size_t i = 0; i < THREADS; i++) CHECK_BYTES(&listings[i], &listings[THREADS], sizeof(listing));
}

TEST_ONCE(start_up_gives_every_thread_one_list) {
  for (int round = 0; round < 5; round++) run_silent_child("list_from_many_threads", NULL, NULL);
}

static const int handled_signals[] = {SIGHUP,  SIGINT,  SIGQUIT, SIGILL,  SIGTRAP, SIGABRT, SIGBUS,  SIGFPE,
                                      SIGUSR1, SIGSEGV, SIGUSR2, SIGPIPE, SIGTERM, SIGXCPU, SIGXFSZ, SIGSYS};

static void own_handler(int number) { _Exit(128 + number); }

static void check_handlers(stage *on) {
  for (size_t i = 0; i < COUNT(handled_signals); i++) {
    struct sigaction found;
    sigset_t blocked;
    CHECK_EQ(sigaction(handled_signals[i], NULL, &found), 0);
    CHECK_EQ(pthread_sigmask(SIG_BLOCK, NULL, &blocked), 0);
    if (found.sa_handler != own_handler || sigismember(&blocked, handled_signals[i]))
      FAIL("signal %d is taken over after %s", handled_signals[i], on->latest_call);
  }
}

SCOPED_CHILD(start_with_own_handlers) {
  for (size_t i = 0; i < COUNT(handled_signals); i++) signal(handled_signals[i], own_handler);
  const target *t = own_target(device);
  check_handlers(&(stage){.latest_call = "listing the devices"});
  play_all(t, &(stage){.after_each_call = check_handlers});
}

TEST(signal_handlers_stay_installed) {
  run_silent_child("start_with_own_handlers", t, ENVIRONMENT("POCL_KERNEL_CACHE=0"));
}

static void check_unavailable(co_framework framework, const char *reason) {
  co_backend backend = {0};
  FAILS(CO_ERR_UNAVAILABLE, co_backend_new(&(co_backend_config){.framework = framework}, &backend));
  SAYS(reason);
  CHECK_EQ(backend.id, 0);
  listing all = {0};
  list_devices(0, &all);
  for (size_t i = 0; i < MIN(all.count, MAX_TARGETS); i++) {
    co_device_info info;
    OK(co_device_get_info(all.devices[i], &info));
    CHECK(info.framework != framework);
  }
  co_mem mem = new_mem_holding(new_backend((co_backend_config){0}), "bytes", 5);
  CHECK(info_of(mem).framework != framework);
  CHECK_MEM(mem, 0, "bytes", 5);
}

SCOPED_CHILD(start_without_libraries) {
  check_unavailable(CO_CUDA, "libcuda.so.1");
  check_unavailable(CO_OPENCL, "libOpenCL.so.1");
  play_all(own_target("native"), NULL);
}
SCOPED_CHILD(start_without_a_symbol) { check_unavailable(CO_CUDA, "cuMemAlloc_v2"); }
SCOPED_CHILD(start_without_platforms) { check_unavailable(CO_OPENCL, "platform"); }

TEST_ONCE(no_driver_library) {
  const char *hidden = new_text("LD_AUDIT=%s", built_file("libhide_drivers.so"));
  run_silent_child("start_without_libraries", NULL, ENVIRONMENT(hidden, "COASTER_FRAMEWORK"));
}

TEST_ONCE(no_driver_symbol) {
  run_silent_child("start_without_a_symbol", NULL,
                   ENVIRONMENT(with_fake_driver("fake_cuda_incomplete"), "COASTER_FRAMEWORK"));
}

TEST_ONCE(no_driver_platform) {
  run_silent_child(
      "start_without_platforms", NULL,
      ENVIRONMENT(with_fake_driver("fake_opencl"), "FAKE_OPENCL=no-platforms", "COASTER_FRAMEWORK"));
}

SCOPED_CHILD(start_with_a_versioned_name) { CHECK_CONTAINS(own_target("cuda")->info.name, "Fake"); }

TEST_ONCE(driver_with_only_its_versioned_name) {
  run_silent_child("start_with_a_versioned_name", NULL, ENVIRONMENT(with_fake_driver("fake_cuda")));
}

SCOPED_CHILD(start_with_an_empty_platform) {
  CHECK_EQ(own_target("opencl")->info.platform, 1);
  co_backend_config config = {.framework = CO_OPENCL};
  CHECK_MEM(new_mem_holding(new_backend(config), "bytes", 5), 0, "bytes", 5);
  config.platforms = &(uint32_t){0};
  config.platform_count = 1;
  FAILS(CO_ERR_UNAVAILABLE, co_backend_new(&config, &(co_backend){0}));
}

TEST_ONCE(empty_platform_is_passed_over) {
  run_silent_child("start_with_an_empty_platform", NULL,
                   ENVIRONMENT(with_fake_driver("fake_opencl"), "FAKE_OPENCL=empty-platform"));
}
