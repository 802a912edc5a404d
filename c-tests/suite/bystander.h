/* A second thread that allocates, evicts and reports while a test runs. It checks its own bytes. */
#ifndef SUITE_BYSTANDER_H
#define SUITE_BYSTANDER_H
#include "suite.h"

enum { WATCHED_TENSORS = 8 };

typedef struct bystander {
  const target *targets[MAX_TARGETS];
  size_t target_count;
  size_t block_size;                         /* it has at most two such blocks that cannot be evicted */
  _Atomic uint64_t watched[WATCHED_TENSORS]; /* handles that it evicts; the test may free them at any time */
} bystander;

/* Runs the body, and the bystander for as long. */
void run_beside(bystander *self, void (*body)(void *), void *argument);
#endif
