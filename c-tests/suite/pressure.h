/* What the tests of pools and eviction share: many blocks at once, a large device, and a nearly full one. */
#ifndef SUITE_PRESSURE_H
#define SUITE_PRESSURE_H
#include "suite.h"

/* A TEST_ON that needs the memory of a real GPU. The fake driver gets it in a child process. */
#define TEST_LARGE(frameworks, name)                                                                         \
  static void name##_body(const target *t);                                                                  \
  CHILD(name##_child) { return run_as_test(name##_body, device); }                                           \
  TEST_ON(frameworks, name) { run_on_large_device(name##_body, #name "_child", t); }                         \
  static void name##_body(const target *t)
void run_on_large_device(void (*body)(const target *), const char *child, const target *t);
/* For a CHILD: runs `body` in a guarded scope on a new backend, and returns an exit status. */
int run_as_test(void (*body)(const target *), const char *device);
/* Runs a CHILD with one variable set as "NAME=value". The child must exit with 0. */
void require_child(const char *name, const target *t, const char *variable);

/* As run_scoped, with a new backend on the same device. */
void run_on_new_backend(void (*body)(const target *, const void *), const target *t, const void *argument);

/* Blocks that are allocated together and freed together. They last at most until the scope ends. */
typedef struct batch {
  const target *t;
  uint32_t flags;
  size_t count, bytes;
  size_t *sizes;
  co_mem *blocks;
} batch;
/* As many blocks as fit `total` bytes, of `smallest` to `largest` bytes each. None is allocated yet. */
batch *new_batch(const target *t, uint32_t flags, size_t total, size_t smallest, size_t largest);
void allocate_batch(batch *self);
void free_batch(batch *self);
/* Allocates and frees the batch often enough for a pool to learn that it should keep the memory. */
void teach_pool(batch *self);

/* Takes a loan and ends it. */
void use_tensor(co_tensor tensor, const target *t, co_access access);

/* CUDA only. The memory that these take from the driver goes back when the scope ends. */
size_t free_device_bytes(const target *t);
void leave_only(const target *t, size_t room);
void take_all_device_memory(const target *t);
#endif
