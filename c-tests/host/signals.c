/* Signal handlers that the program installs while a driver loads, makes a context or builds. */
#include "children.h"
#include "kernels.h"
#include "process.h"
#include "rude_driver.h"

#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>

static rude_driver *driver;

static void load_rude_driver(void (*during_call)(const char *name)) {
  driver = dlsym(dlopen("libOpenCL.so.1", RTLD_NOW), "rude_driver_controls");
  CHECK(driver);
  driver->during_call = during_call;
}

static void run_on_rude_driver(const char *child, const target *t, const char *variable) {
  const char *rest = getenv("LD_LIBRARY_PATH");
  const char *path =
      new_text("LD_LIBRARY_PATH=%s%s%s", built_file("rude_driver"), rest ? ":" : "", rest ? rest : "");
  run_silent_child(child, t, ENVIRONMENT(path, "POCL_KERNEL_CACHE=0", variable));
}

static void own_handler(int number) { _Exit(128 + number); }

static sighandler_t handler_of(int number) {
  struct sigaction found;
  CHECK_EQ(sigaction(number, NULL, &found), 0);
  return found.sa_handler;
}

/* Returns when the library has looked at every handler since the call. One look may have been under way. */
static void wait_for_a_look(void) {
  for (int look = 0; look < 2; look++) {
    driver->take_over(SIGVTALRM);
    while (handler_of(SIGVTALRM) != SIG_DFL) pause_for(0.001);
  }
}

static int interferences;

static void interfere(const char *call) {
  if (strcmp(call, getenv("CHOSEN_CALL")) != 0 || interferences++ > 0) return;
  signal(SIGTERM, own_handler);
  signal(SIGHUP, SIG_IGN);
  signal(SIGQUIT, SIG_DFL);
  driver->take_over(SIGUSR1);
  signal(SIGUSR1, own_handler);
  signal(SIGUSR2, own_handler);
  wait_for_a_look();
  driver->take_over(SIGUSR2);
  driver->take_over(SIGINT);
  driver->take_over(SIGALRM);
}

SCOPED_CHILD(change_handlers_during_a_call) {
  signal(SIGINT, own_handler);
  signal(SIGQUIT, own_handler);
  load_rude_driver(interfere);
  new_kernels(own_target(device));
  CHECK(interferences > 0);
  foreach (int, number, SIGTERM, SIGUSR1, SIGUSR2, SIGINT) {
    note("signal %d", number);
    CHECK(handler_of(number) == own_handler);
  }
  CHECK(handler_of(SIGHUP) == SIG_IGN);
  CHECK(handler_of(SIGQUIT) == SIG_DFL && handler_of(SIGALRM) == SIG_DFL);
}

TEST_ON(ON_OPENCL, programs_handlers_stay_and_the_drivers_go) {
  foreach (const char *, call, "clGetPlatformIDs", "clCreateContext", "clBuildProgram") {
    note("%s", call);
    run_on_rude_driver("change_handlers_during_a_call", t, new_text("CHOSEN_CALL=%s", call));
  }
}

enum { BUILDERS = 3 };
static pthread_barrier_t all_building;

static void meet_in_the_build(const char *call) {
  if (strcmp(call, "clBuildProgram") != 0) return;
  driver->take_over(SIGTERM);
  pthread_barrier_wait(&all_building);
}

static void build(__attribute__((unused)) size_t index, void *t) { new_kernels(t); }

SCOPED_CHILD(build_on_several_threads) {
  signal(SIGTERM, own_handler);
  pthread_barrier_init(&all_building, NULL, BUILDERS);
  load_rude_driver(meet_in_the_build);
  run_threads(BUILDERS, build, (void *)own_target(device));
  CHECK(handler_of(SIGTERM) == own_handler);
}

TEST_ON(ON_OPENCL, builds_run_side_by_side) {
  for (size_t i = 0; i < chosen_target_count(); i++)
    if (is_oclgrind(&chosen_targets()[i])) SKIP("beside Oclgrind, all calls take turns");
  run_on_rude_driver("build_on_several_threads", t, NULL);
}
