/* Sixteen threads allocate, free, copy, launch, evict, import and export over shared handles, on every chosen
 * device at once. */
#ifndef SUITE_STRESS_H
#define SUITE_STRESS_H
#include "suite.h"

#include <pthread.h>

enum { THREADS = 16, SLOTS = 64, TENSORS = 6, STREAMS = 3 };

typedef struct device {
  const target *roomy;   /* holds the slots' buffers */
  const target *cramped; /* holds far less than all the tensors */
  co_kernel axpy;        /* of the cramped backend */
  _Atomic uint64_t streams[STREAMS];
} device;

/* Memory that holds noise(size, seed) from when it is published until some thread frees it. */
typedef struct buffer {
  co_mem mem;
  size_t size;
  uint64_t seed;
  device *device;
  bool pinned;
} buffer;

typedef struct slot {
  pthread_mutex_t lock; /* guards the description, and is never held across a call */
  buffer buffer;
} slot;

/* Each thread owns one row, so it knows what that row must hold. */
typedef struct shared_tensor {
  co_tensor whole, rows[THREADS];
  uint8_t *expected;
} shared_tensor;

typedef struct stress {
  device devices[MAX_TARGETS];
  size_t device_count, round;
  co_backend host; /* where rows are exported */
  slot slots[SLOTS];
  shared_tensor tensors[TENSORS];
  atomic_size_t steps, lost_races;
} stress;

static inline size_t row_size(void) { return scaled(128 * KIB, 2 * KIB); }
/* Room for twice what all threads can have on loan at once. */
static inline size_t cramped_limit(void) { return 4 * THREADS * row_size(); }

/* One thread's share of a round. */
void run_stress_steps(size_t thread, void *shared);
#endif
