/* Fails the Nth driver call of each scene, for every N, once and for good. */
#include "children.h"
#include "scene.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct trial {
  const scene *chosen;
  const target *t;
  const fake_faults *faults;
  uint64_t nth;
  bool for_good;
  size_t reported; /* trials so far in which a call failed */
} trial;

static void describe(const trial *self, const char *latest_call) {
  const char *failed = self->faults->failed_call();
  note("%s, driver call %zu (%s) fails %s; after %s", self->chosen->name, (size_t)self->nth,
       failed ? failed : "not reached", self->for_good ? "for good" : "once", latest_call);
}

static void arm(stage *on) {
  const trial *self = on->hook_data;
  self->faults->fail("", self->nth, self->for_good);
}

static void check_status_is_honest(stage *on) {
  const trial *self = on->hook_data;
  co_status status = on->latest_status;
  describe(self, on->latest_call);
  if (status == CO_OK) return;
  CHECK(self->faults->failed_call() && "the call failed although the driver did not");
  CHECK(status == CO_ERR_DEVICE || status == CO_ERR_OUT_OF_MEMORY || status == CO_ERR_BUILD);
  CHECK(co_last_error()[0]);
}

/* The scope's end frees every handle, which must succeed while the driver still fails. */
static void play_and_free(void *argument) {
  trial *self = argument;
  stage on = {.before_first_call = arm, .after_each_call = check_status_is_honest, .hook_data = self};
  self->reported += play(self->chosen, self->t, &on) != CO_OK;
  bool fault_is_over = self->faults->failed_call() && !self->for_good;
  size_t unreadable = check_witnesses(&on);
  bool only_copies_at_stake = self->chosen->memory_limit != 0;
  if (fault_is_over && only_copies_at_stake) CHECK_EQ(unreadable, 0);
}

static void run_trial(void *argument) {
  trial *self = argument;
  uint64_t live = self->faults->live_objects(), violations = self->faults->violations();
  run_scoped(play_and_free, self);
  describe(self, "freeing everything");
  if (self->faults->live_objects() > live) self->faults->print_live_objects();
  CHECK_LE(self->faults->live_objects(), live);
  CHECK_EQ(self->faults->violations(), violations);
}

/* Ends with the first N that the scene never reaches, so it also shows that the library has recovered. */
static bool sweep(trial self) {
  size_t failures = 0;
  for (bool reached = true; reached; self.faults->clear()) {
    self.nth++;
    failures += run_guarded(run_trial, &self) != PASSED;
    reached = self.faults->failed_call() != NULL;
  }
  CHECK(self.reported > 0);
  printf("  %s: %zu driver calls failed %s, and %zu of those stopped the scene\n", self.chosen->name,
         (size_t)self.nth - 1, self.for_good ? "for good" : "once", self.reported);
  return failures == 0;
}

/* In a child, no other handle keeps the driver's objects alive. */
SCOPED_CHILD(sweep_one_scene) {
  target t = find_target(device);
  OK(co_backend_free(t.backend));
  trial first = {.chosen = &scenes[atoi(getenv("SCENE"))], .t = &t, .faults = faults_of(&t)};
  bool passed = sweep(first);
  first.for_good = true;
  CHECK(sweep(first) && passed);
}

static void sweep_in_child(const target *t, const char *name) {
  faults_of(t);
  size_t index = 0;
  while (strcmp(scenes[index].name, name) != 0) CHECK(++index < scene_count);
  fputs(run_silent_child("sweep_one_scene", t, ENVIRONMENT(new_text("SCENE=%zu", index))), stdout);
}

#define SWEEP(name)                                                                                          \
  TEST_ON(ON_DRIVERS, sweep_##name) { sweep_in_child(t, #name); }
SWEEP(allocation)
SWEEP(uploads)
SWEEP(streams)
SWEEP(pieces)
SWEEP(routes)
SWEEP(launches)
SWEEP(eviction)
SWEEP(making_room)
SWEEP(raw_objects)
SWEEP(dlpack)
