/* What the parts of test_main share. A supervisor forks a worker that runs the cases, and replaces it when
 * it crashes or hangs, so one bad case never hides the rest. */
#ifndef TEST_RUNNER_H
#define TEST_RUNNER_H
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

typedef struct plan {
  const char *devices;
  char **patterns;
  size_t pattern_count;
  bool routes_only;
} plan;

/* In memory that the supervisor shares with its workers. */
typedef struct progress {
  atomic_size_t cases_started;
  size_t totals[3]; /* by outcome */
  char running[256];
} progress;

enum { WORKER_DONE = 0, WORKER_FAILED = 70, WORKER_WANTS_RESTART = 75 };

/* Runs the cases that no earlier worker has started. */
int run_cases(const plan *chosen, progress *shared);
void list_tests(void);
int run_child_program(const char *name, const char *device);
#endif
