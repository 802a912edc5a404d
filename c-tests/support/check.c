#include "check.h"

#include <inttypes.h>
#include <pthread.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct deferred {
  void (*cleanup)(void *);
  void *argument;
  struct deferred *older;
} deferred;

typedef struct scope {
  jmp_buf exit;
  deferred *volatile newest;
  volatile outcome result;
  struct scope *outer;
} scope;

static _Thread_local scope *current;
static _Thread_local char current_note[256];
static _Thread_local const char *latest_skip_reason;

__attribute__((noreturn)) static void leave_scope(outcome result) {
  fflush(stdout);
  if (!current) _exit(1);
  if (current->result != FAILED) current->result = result;
  longjmp(current->exit, 1);
}

outcome run_guarded(void (*body)(void *), void *argument) {
  scope here = {.result = PASSED, .outer = current};
  if (!current) current_note[0] = '\0';
  current = &here;
  /* A cleanup that fails comes back here too, and the rest still run. */
  if (setjmp(here.exit) == 0) body(argument);
  while (here.newest) {
    deferred next = *here.newest;
    free(here.newest);
    here.newest = next.older;
    next.cleanup(next.argument);
  }
  current = here.outer;
  return here.result;
}

void defer(void (*cleanup)(void *), void *argument) {
  deferred *entry = current ? malloc(sizeof *entry) : NULL;
  if (!entry) FAIL("cannot defer a cleanup here");
  *entry = (deferred){cleanup, argument, current->newest};
  current->newest = entry;
}

void run_scoped(void (*body)(void *), void *argument) {
  outcome result = run_guarded(body, argument);
  if (result != PASSED) leave_scope(result);
}

typedef struct member {
  pthread_t thread;
  pthread_barrier_t *start;
  void (*body)(size_t, void *);
  void *argument;
  size_t index;
  outcome result;
} member;

static void run_member_body(void *argument) {
  member *self = argument;
  self->body(self->index, self->argument);
}

static void *run_member(void *argument) {
  member *self = argument;
  pthread_barrier_wait(self->start);
  self->result = run_guarded(run_member_body, self);
  return NULL;
}

void run_threads(size_t count, void (*body)(size_t, void *), void *argument) {
  member members[count];
  pthread_barrier_t start;
  pthread_barrier_init(&start, NULL, count);
  for (size_t i = 0; i < count; i++) {
    members[i] = (member){.start = &start, .body = body, .argument = argument, .index = i};
    CHECK_EQ(pthread_create(&members[i].thread, NULL, run_member, &members[i]), 0);
  }
  bool all_passed = true;
  for (size_t i = 0; i < count; i++) {
    pthread_join(members[i].thread, NULL);
    all_passed &= members[i].result == PASSED;
  }
  pthread_barrier_destroy(&start);
  if (!all_passed) leave_scope(FAILED);
}

void note(const char *format, ...) {
  va_list values;
  va_start(values, format);
  vsnprintf(current_note, sizeof current_note, format, values);
  va_end(values);
}

void fail_at(const char *file, int line, const char *format, ...) {
  const char *folder_end = strrchr(file, '/');
  va_list values;
  va_start(values, format);
  flockfile(stdout);
  printf("  %s:%d: ", folder_end ? folder_end + 1 : file, line);
  vprintf(format, values);
  printf("\n");
  if (current_note[0]) printf("    at: %s\n", current_note);
  if (co_last_error()[0]) printf("    co_last_error: %s\n", co_last_error());
  funlockfile(stdout);
  va_end(values);
  leave_scope(FAILED);
}

void skip_test(const char *reason) {
  latest_skip_reason = reason;
  leave_scope(SKIPPED);
}

const char *skip_reason(void) { return latest_skip_reason; }

void check_status(const char *file, int line, const char *call, co_status actual, co_status expected) {
  if (actual != expected)
    fail_at(file, line, "%s gave %s, not %s", call, co_status_name(actual), co_status_name(expected));
  if (expected != CO_OK && !co_last_error()[0]) fail_at(file, line, "%s left no message", call);
}

void check_equal(const char *file, int line, const char *claim, uint64_t a, uint64_t b) {
  if (a != b) fail_at(file, line, "%s is false: %" PRIu64 " != %" PRIu64, claim, a, b);
}

void check_at_most(const char *file, int line, const char *claim, uint64_t a, uint64_t b) {
  if (a > b) fail_at(file, line, "%s is false: %" PRIu64 " > %" PRIu64, claim, a, b);
}

void check_bytes(const char *file, int line, const char *what, const void *actual, const void *expected,
                 size_t size) {
  if (size == 0 || memcmp(actual, expected, size) == 0) return;
  const uint8_t *got = actual, *wanted = expected;
  size_t first = 0, last = size - 1;
  while (first < last && got[first] == wanted[first]) first++;
  while (last > first && got[last] == wanted[last]) last--;
  fail_at(file, line, "%s: of %zu bytes, those from %zu (0x%02x, not 0x%02x) to %zu differ", what, size,
          first, got[first], wanted[first], last);
}

void check_filled(const char *file, int line, const char *what, const void *actual, uint8_t byte,
                  size_t size) {
  const uint8_t *got = actual;
  if (size == 0 || (got[0] == byte && memcmp(got, got + 1, size - 1) == 0)) return;
  size_t first = 0;
  while (first < size - 1 && got[first] == byte) first++;
  fail_at(file, line, "%s: byte %zu of %zu is 0x%02x, not 0x%02x", what, first, size, got[first], byte);
}

void check_contains(const char *file, int line, const char *text, const char *part) {
  if (!strstr(text, part)) fail_at(file, line, "\"%s\" is not in \"%.2000s\"", part, text);
}
