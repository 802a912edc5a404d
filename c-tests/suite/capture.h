/* What the tests of CUDA graph capture share. */
#ifndef SUITE_CAPTURE_H
#define SUITE_CAPTURE_H
#include "graph.h"
#include "suite.h"

enum { SIZE = 16 * 1024, REPLAYS = 10 };

/* A backend for graphs, and a stream of the program's own that the library has borrowed. */
typedef struct recorder {
  const target *t;
  void *raw;
  co_stream stream;
  co_kernel axpy;
  co_tensor ones;
} recorder;

recorder new_recorder(const target *t, uint64_t memory_limit);
/* Adds one to each of the argument's first SIZE bytes, on the recorder's stream. */
void increment(const recorder *r, co_arg bytes);
graph *capture_increment(const recorder *r, co_arg bytes);
void replay_times(const graph *recorded, void *stream, size_t count);
/* A copy of SIZE bytes with `amount` added to each. */
uint8_t *plus(const uint8_t *bytes, uint8_t amount);
#endif
