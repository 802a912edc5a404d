/* How many threads the library runs, on which CPUs and at which priority. */
#include "children.h"
#include "process.h"

#include <dlfcn.h>
#include <glob.h>
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { ITEMS_PER_LAUNCH = 64, PATIENCE_SECONDS = 20, NOBODY = 65534 };

static cpu_set_t cpus_of(pid_t thread) {
  cpu_set_t cpus;
  CHECK_EQ(sched_getaffinity(thread, sizeof cpus, &cpus), 0);
  return cpus;
}

static cpu_set_t only(uint32_t cpu) {
  cpu_set_t cpus;
  CPU_ZERO(&cpus);
  CPU_SET(cpu, &cpus);
  return cpus;
}

static uint32_t last_of(cpu_set_t cpus) {
  uint32_t cpu = CPU_SETSIZE - 1;
  while (!CPU_ISSET(cpu, &cpus)) cpu--;
  return cpu;
}

static void pin_this_thread(cpu_set_t cpus) { CHECK_EQ(sched_setaffinity(0, sizeof cpus, &cpus), 0); }

static void need_two_cores(const target *native) {
  if (native->info.compute_units < 2) SKIP("it needs two cores");
}

/* The ids of the library's threads of this name, and then 0. */
static const pid_t *threads_named(const char *name) {
  glob_t paths;
  CHECK_EQ(glob("/proc/self/task/*", 0, NULL, &paths), 0);
  pid_t *ids = new_bytes((paths.gl_pathc + 1) * sizeof *ids, 0), *next = ids;
  for (size_t i = 0; i < paths.gl_pathc; i++) {
    char own_name[32] = "";
    FILE *file = fopen(new_text("%s/comm", paths.gl_pathv[i]), "re");
    if (!file) continue; /* it has ended */
    if (fscanf(file, "%31s", own_name) == 1 && strcmp(own_name, name) == 0)
      *next++ = atoi(strrchr(paths.gl_pathv[i], '/') + 1);
    fclose(file);
  }
  globfree(&paths);
  return ids;
}

#define EVENTUALLY(...)                                                                                      \
  for (double end = now() + PATIENCE_SECONDS; !(__VA_ARGS__); pause_for(0.01))                               \
    if (now() > end) FAIL("%s stays false", #__VA_ARGS__)

static bool all_run_on(const char *name, cpu_set_t expected) {
  const pid_t *ids = threads_named(name);
  for (const pid_t *id = ids; *id; id++) {
    cpu_set_t cpus;
    if (sched_getaffinity(*id, sizeof cpus, &cpus) != 0 || !CPU_EQUAL(&cpus, &expected)) return false;
  }
  return ids[0] != 0;
}

/* What the helpers of a launch saw of themselves. */
typedef struct witness {
  pid_t caller;
  double seconds_per_item;
  atomic_int helped_items, niceness, policy;
  atomic_size_t first_call_items;
} witness;

static void observe(const size_t *begin, const size_t *end, void *const *args) {
  witness *seen = *(witness **)args[0];
  if (begin[0] == 0) seen->first_call_items = end[0];
  if (gettid() != seen->caller) {
    seen->helped_items += end[0] - begin[0];
    seen->niceness = MAX(seen->niceness, getpriority(PRIO_PROCESS, 0));
    seen->policy |= sched_getscheduler(0);
  }
  if (seen->seconds_per_item > 0) pause_for(seen->seconds_per_item * (end[0] - begin[0]));
}

static co_kernel new_observer(void) {
  co_kernel kernel;
  OK(co_kernel_from_function(own_target("native")->backend, observe, &kernel));
  return own_kernel(kernel);
}

static const witness *launch(co_kernel observer, double seconds_per_item) {
  witness *seen = new_copy(&(witness){gettid(), seconds_per_item, .niceness = -20}, sizeof *seen);
  co_arg argument = {.value = &seen, .size = sizeof seen};
  OK(co_launch(observer, &(co_grid){.global = {ITEMS_PER_LAUNCH}}, &argument, 1, CO_BLOCKING));
  return seen;
}

static const witness *launch_with_helpers(void) {
  co_kernel observer = new_observer();
  const witness *seen;
  EVENTUALLY((seen = launch(observer, 0.001))->helped_items > 0);
  return seen;
}

SCOPED_CHILD(work_alone) {
  CHECK_EQ(launch(new_observer(), 0.001)->helped_items, 0);
  const target *t = own_target(device);
  CHECK_MEM(new_mem_holding(t->backend, noise(4 * MIB, 1), 4 * MIB), 0, noise(4 * MIB, 1), 4 * MIB);
  CHECK_EQ(threads_named("coaster-worker")[0], 0);
}

TEST(one_thread_means_no_workers) { run_silent_child("work_alone", t, ENVIRONMENT("COASTER_THREADS= 1 ")); }

SCOPED_CHILD(change_the_threads) {
  cpu_set_t given = cpus_of(0);
  uint32_t cpu = last_of(given);
  OK(co_set_threads(2, NULL, 0));
  launch_with_helpers();
  CHECK_EQ(threads_named("coaster-worker")[1], 0);
  co_stream stream = new_stream(own_target("native")->backend);
  OK(co_fill(new_mem(own_target("native")->backend, MIB), 0, MIB, "x", 1, stream));
  OK(co_stream_synchronize(stream));

  OK(co_set_threads(2, &cpu, 1));
  foreach (const char *, name, "coaster-worker", "coaster-stream") EVENTUALLY(all_run_on(name, only(cpu)));
  cpu_set_t own = cpus_of(0);
  CHECK(CPU_EQUAL(&own, &given));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_set_threads(1, (uint32_t[]){cpu, 1023}, 2));
  launch_with_helpers();

  OK(co_set_threads(0, NULL, 0));
  EVENTUALLY(threads_named("coaster-worker")[0] == 0);
  CHECK_EQ(launch(new_observer(), 0.001)->helped_items, 0);
  OK(co_set_threads(SIZE_MAX, NULL, 0));
  launch_with_helpers();
  EVENTUALLY(all_run_on("coaster-worker", given));
}

TEST_ONCE(set_threads_outranks_the_variables_and_moves_running_threads) {
  need_two_cores(t);
  run_silent_child("change_the_threads", t, ENVIRONMENT("COASTER_THREADS=1"));
}

SCOPED_CHILD(run_on_the_last_cpu) {
  launch_with_helpers();
  EVENTUALLY(all_run_on("coaster-worker", only(last_of(cpus_of(0)))));
}

TEST_ONCE(cpus_variable_places_the_workers) {
  need_two_cores(t);
  uint32_t cpu = last_of(cpus_of(0));
  run_silent_child("run_on_the_last_cpu", t, ENVIRONMENT(new_text("COASTER_CPUS= %u, %u-%u", cpu, cpu, cpu)));
}

static void check_refused(const char *variable, const char *value) {
  co_backend backend;
  note("%s=%s", variable, value);
  setenv(variable, value, true);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_backend_new(&(co_backend_config){.framework = CO_NATIVE}, &backend));
  SAYS(variable);
  SAYS(value);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_set_threads(0, NULL, 0));
  SAYS(variable);
  unsetenv(variable);
}

SCOPED_CHILD(give_bad_settings) {
  foreach (const char *, value, "many", "-1", "2.5", "4 8", "99999999999999999999999")
    check_refused("COASTER_THREADS", value);
  foreach (const char *, value, "all", "-1", "3-1", "0,,1", "0-", "1023", "0-4000000000")
    check_refused("COASTER_CPUS", value);
  foreach (uint32_t, cpu, 1023, UINT32_MAX) {
    FAILS(CO_ERR_INVALID_ARGUMENT, co_set_threads(0, &cpu, 1));
    SAYS("cpus");
    SAYS(new_text("CPU %u", cpu));
  }
  FAILS(CO_ERR_INVALID_ARGUMENT, co_set_threads(0, NULL, 1));
  SAYS("cpus is null");
  own_target("native");
}

TEST_ONCE(bad_thread_settings_are_named) { run_silent_child("give_bad_settings", t, NULL); }

/* The parent has the CPUs that this process was given. */
static void check_workers_have_the_given_cpus(void) {
  cpu_set_t given = cpus_of(getppid()), bound = cpus_of(0);
  CHECK_EQ(CPU_COUNT(&bound), 1);
  launch_with_helpers();
  EVENTUALLY(all_run_on("coaster-worker", given));
  cpu_set_t own = cpus_of(0);
  CHECK(CPU_EQUAL(&own, &bound));
}

SCOPED_CHILD(start_bound) { check_workers_have_the_given_cpus(); }

/* As the runtimes of LLVM and Intel do. */
SCOPED_CHILD(bind_after_loading) {
  pin_this_thread(only(last_of(cpus_of(0))));
  check_workers_have_the_given_cpus();
}

/* A preloaded runtime binds the main thread before the library's constructor runs only if it comes later. */
static const char *preloading_libgomp(void) {
  if (!dlopen("libgomp.so.1", RTLD_LAZY)) SKIP("it needs libgomp");
  return "LD_PRELOAD=libcoaster.so.0 libgomp.so.1";
}

TEST_ONCE(openmp_binding_does_not_confine_the_workers) {
  need_two_cores(t);
  const char *one_place = new_text("OMP_PLACES={%u}", last_of(cpus_of(0)));
  foreach (const char *, variable, "OMP_PROC_BIND= True", "OMP_PLACES=threads", one_place) {
    note("%s", variable);
    run_silent_child("bind_after_loading", t, ENVIRONMENT(variable));
    run_silent_child("start_bound", t, ENVIRONMENT(variable, preloading_libgomp()));
  }
}

SCOPED_CHILD(start_a_confined_child) {
  pin_this_thread(only(last_of(cpus_of(0))));
  foreach (const char *, variable, "OMP_PROC_BIND", "OMP_PROC_BIND=spread", "OMP_PLACES=cores")
    run_silent_child("work_alone", NULL, ENVIRONMENT(variable, preloading_libgomp()));
}

TEST_ONCE(affinity_that_the_process_was_given_is_respected) {
  preloading_libgomp();
  run_silent_child("start_a_confined_child", t, NULL);
}

static void launch_at_low_priority(size_t index, void *policy) {
  (void)index;
  CHECK_EQ(setpriority(PRIO_PROCESS, 0, 19), 0);
  CHECK_EQ(sched_setscheduler(0, *(int *)policy, &(struct sched_param){0}), 0);
  launch_with_helpers();
}

static bool no_worker_is_nicer_than(int niceness) {
  for (const pid_t *id = threads_named("coaster-worker"); *id; id++)
    if (getpriority(PRIO_PROCESS, *id) > niceness || sched_getscheduler(*id) != SCHED_OTHER) return false;
  return true;
}

SCOPED_CHILD(come_first_at_low_priority) {
  int usual = getpriority(PRIO_PROCESS, 0), policy = atoi(getenv("POLICY"));
  if (getenv("UNPRIVILEGED")) {
    CHECK_EQ(setrlimit(RLIMIT_NICE, &(struct rlimit){0, 0}), 0);
    if (geteuid() == 0) CHECK_EQ(setuid(NOBODY), 0);
  }
  run_threads(1, launch_at_low_priority, &policy);
  const witness *seen = launch_with_helpers();
  CHECK(seen->niceness == usual);
  CHECK_EQ(seen->policy, SCHED_OTHER);
  EVENTUALLY(no_worker_is_nicer_than(usual));
}

TEST_ONCE(workers_do_not_keep_a_low_priority) {
  need_two_cores(t);
  foreach (int, policy, SCHED_OTHER, SCHED_BATCH, SCHED_IDLE)
    foreach (const char *, privileges, "UNPRIVILEGED", "UNPRIVILEGED=1") {
      note("policy %d, %s", policy, privileges);
      run_silent_child("come_first_at_low_priority", t,
                       ENVIRONMENT(privileges, new_text("POLICY=%d", policy)));
    }
}

TEST_ONCE(long_launch_after_short_ones_is_shared_after_a_small_part) {
  need_two_cores(t);
  co_kernel observer = new_observer();
  for (int i = 0; i < 100; i++) launch(observer, 0);
  const witness *seen = launch(observer, 0.005);
  CHECK_LE(seen->first_call_items, ITEMS_PER_LAUNCH / 32);
  CHECK(seen->helped_items > 0);
}
