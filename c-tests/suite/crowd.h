/* Tensors that fill a device, each with its only copy there, after use in random order. */
#ifndef SUITE_CROWD_H
#define SUITE_CROWD_H
#include "pressure.h"

typedef struct crowd {
  const target *t;
  size_t count, size;
  co_tensor *tensors;
} crowd;

/* Adds tensors of `size` bytes until one is evicted, which must happen within `room` bytes. Unless
 * `plain_every` is 0, plain memory of the same size is allocated after every so many. */
const crowd *new_crowd(const target *t, size_t room, size_t size, size_t plain_every);
/* Reads each tensor on the host. */
void check_crowd(const crowd *self);

/* The allocation must succeed, and evict at most twice its size plus one tensor. */
void check_modest_eviction(const crowd *self, size_t request);
/* An allocation and a loan of that size must both be refused, and evict nothing. */
void check_hopeless_request(const crowd *self, size_t request);
#endif
