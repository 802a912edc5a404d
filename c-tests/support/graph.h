/* Captures and replays CUDA graphs, as the program around the library would. */
#ifndef TEST_GRAPH_H
#define TEST_GRAPH_H
#include "targets.h"

typedef struct graph graph;

/* A new backend on the target's device. When the test ends, it must get back all that graphs held. */
const target *graph_target(const target *t, uint64_t memory_limit);
/* The driver releases a graph some time after it is destroyed. Fails if memory is still live long after. */
void await_no_allocation(const target *t);

/* In the global mode, which is PyTorch's and the strictest. The graph is destroyed when the test ends. */
graph *begin_capture(const target *t, void *stream);
/* Fails if anything has harmed the capture. Only an executable is kept, as in PyTorch. */
void end_capture(graph *self);
/* Queues one run, and does not wait. */
void replay(const graph *self, void *stream);
void destroy_graph(graph *self);
#endif
