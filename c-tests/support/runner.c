#include "runner.h"

#include "harness.h"
#include "process.h"

#include <fake_cuda.h>
#include <fake_opencl.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

static test *first_test, **last_test = &first_test;

void register_test(test *entry) {
  *last_test = entry;
  last_test = &entry->next;
}

void list_tests(void) {
  for (const test *each = first_test; each; each = each->next) puts(each->name);
}

static bool is_chosen(const plan *chosen, const test *candidate) {
  if (chosen->routes_only && candidate->kind != EACH_PAIR && candidate->kind != ALL_TOGETHER) return false;
  bool any_included = false, included = false;
  for (size_t i = 0; i < chosen->pattern_count; i++) {
    bool excludes = chosen->patterns[i][0] == '^';
    bool matches = fnmatch(chosen->patterns[i] + excludes, candidate->name, 0) == 0;
    if (excludes && matches) return false;
    any_included |= !excludes;
    included |= matches;
  }
  return included || !any_included;
}

typedef struct test_case {
  const test *test;
  const target *first, *second;
} test_case;

static void check_no_allocation_left(void *argument) {
  const target *used = argument;
  OK(co_backend_synchronize(used->backend));
  CHECK_EQ(stats_of(used->backend).live_count, 0);
  CHECK_EQ(stats_of(used->backend).live_bytes, 0);
}

static const target *with_new_backend(const target *original) {
  if (!original) return NULL;
  target *copy = limited(original, 0);
  defer(check_no_allocation_left, copy);
  return copy;
}

/* Loads no driver that the chosen devices have not. */
static const fake_faults *fake_under(co_framework framework) {
  for (size_t i = 0; i < chosen_target_count(); i++) {
    if (chosen_targets()[i].info.framework != framework) continue;
    if (framework == CO_CUDA) return fake_cuda_find() ? &fake_cuda_find()->faults : NULL;
    return fake_opencl_find() ? &fake_opencl_find()->faults : NULL;
  }
  return NULL;
}

static uintptr_t driver_misuses(void) {
  uintptr_t total = 0;
  foreach (const fake_faults *, fake, fake_under(CO_CUDA), fake_under(CO_OPENCL))
    total += fake ? fake->violations() : 0;
  return total;
}

static void check_no_new_misuse(void *before) { CHECK_EQ(driver_misuses(), (uintptr_t)before); }

static void release_everything(void *unused) {
  (void)unused;
  const fake_faults *fakes[] = {fake_under(CO_CUDA), fake_under(CO_OPENCL)};
  release_targets();
  for (size_t i = 0; i < COUNT(fakes); i++) {
    if (!fakes[i] || fakes[i]->live_objects() == 0) continue;
    fakes[i]->print_live_objects();
    FAIL("the driver's objects outlive the last handle");
  }
}

static void run_body(void *argument) {
  const test_case *self = argument;
  defer(check_no_new_misuse, (void *)driver_misuses());
  /* What an earlier case has left must not be freed beside a stalled stream, since a driver then holds up
   * this thread's launches. */
  for (size_t i = 0; i < chosen_target_count(); i++)
    if (chosen_targets()[i].info.framework == CO_CUDA) OK(co_backend_trim(chosen_targets()[i].backend));
  const target *first = with_new_backend(self->first);
  self->test->body(first, with_new_backend(self->second));
}

/* A fault on a GPU lasts for the life of the process, and would fail every later case. */
static void check_devices_work(void *unused) {
  (void)unused;
  for (size_t i = 0; i < chosen_target_count(); i++)
    CHECK_MEM_FILLED(new_mem(chosen_targets()[i].backend, 4), 0, 0, 4);
}

/* Returns false if this process can run no more cases. */
static bool run_case(test_case self, size_t *position, progress *shared) {
  if ((*position)++ < shared->cases_started) return true;
  snprintf(shared->running, sizeof shared->running, "%s [%s%s%s]", self.test->name,
           self.test->kind == ALL_TOGETHER ? "all" : self.first->name, self.second ? " " : "",
           self.second ? self.second->name : "");
  shared->cases_started++;
  double start = now();
  outcome result = run_guarded(run_body, &self);
  if (result == SKIPPED)
    printf("skip %s: %s\n", shared->running, skip_reason());
  else
    printf("%s %s %.0f ms\n", result == PASSED ? "ok  " : "FAIL", shared->running, (now() - start) * 1e3);
  shared->totals[result]++;
  shared->running[0] = '\0';
  return result != FAILED || run_guarded(check_devices_work, NULL) == PASSED;
}

static bool run_test(const test *each, const target *native, size_t *position, progress *shared) {
  if (each->kind == ONCE || each->kind == ALL_TOGETHER)
    return run_case((test_case){each, native, NULL}, position, shared);
  const target *all = chosen_targets();
  size_t count = chosen_target_count(), partners = each->kind == EACH_PAIR ? count : 1;
  for (size_t i = 0; i < count; i++)
    for (size_t j = 0; j < partners && (each->frameworks >> all[i].info.framework & 1); j++) {
      test_case next = {each, &all[i], each->kind == EACH_PAIR ? &all[j] : NULL};
      if (!run_case(next, position, shared)) return false;
    }
  return true;
}

static void choose_devices(void *list) { choose_targets(list); }

int run_cases(const plan *chosen, progress *shared) {
  if (run_guarded(choose_devices, (void *)chosen->devices) != PASSED) return WORKER_FAILED;
  for (size_t i = 0; i < chosen_target_count() && shared->cases_started == 0; i++) {
    const target *each = &chosen_targets()[i];
    printf("%s: %s (%s)\n", each->name, each->info.name, each->info.platform_name);
  }
  target native = find_target("native");
  size_t position = 0;
  for (const test *each = first_test; each; each = each->next)
    if (is_chosen(chosen, each) && !run_test(each, &native, &position, shared)) return WORKER_WANTS_RESTART;
  OK(co_backend_free(native.backend));
  return run_guarded(release_everything, NULL) == PASSED ? WORKER_DONE : WORKER_FAILED;
}
