#include "graph.h"

#include "check.h"
#include "data.h"
#include "foreign.h"
#include "owned.h"
#include "process.h"

enum { CU_STREAM_CAPTURE_MODE_GLOBAL = 0, RELEASE_POLLS = 4000 };

struct graph {
  const target *t;
  void *capturing_stream, *executable;
};

void await_no_allocation(const target *t) {
  /* The driver keeps a graph until its replays are over, which the fake one runs only when waited for. */
  CUDA_OK(t, CU(cuCtxSynchronize)());
  OK(co_backend_trim(t->backend));
  for (int poll = 0; poll < RELEASE_POLLS && stats_of(t->backend).live_count > 0; poll++) {
    pause_for(0.001);
    OK(co_backend_trim(t->backend));
  }
  CHECK_EQ(stats_of(t->backend).live_count, 0);
}

static void await_at_end(void *t) { await_no_allocation(t); }

const target *graph_target(const target *t, uint64_t memory_limit) {
  target *own = limited(t, memory_limit);
  defer(await_at_end, own);
  return own;
}

static void clean_up(void *argument) {
  graph *self = argument;
  destroy_graph(self);
  if (self->capturing_stream) {
    end_capture(self);
    destroy_graph(self);
  }
}

graph *begin_capture(const target *t, void *stream) {
  graph *self = new_copy(&(graph){t, stream, NULL}, sizeof *self);
  CUDA_OK(t, CU(cuStreamBeginCapture_v2)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  defer(clean_up, self);
  return self;
}

void end_capture(graph *self) {
  void *stream = self->capturing_stream, *captured;
  self->capturing_stream = NULL;
  CUDA_OK(self->t, CU(cuStreamEndCapture)(stream, &captured));
  CUDA_OK(self->t, CU(cuGraphInstantiateWithFlags)(&self->executable, captured, 0));
  CUDA_OK(self->t, CU(cuGraphDestroy)(captured));
}

void replay(const graph *self, void *stream) {
  CUDA_OK(self->t, CU(cuGraphLaunch)(self->executable, stream));
}

void destroy_graph(graph *self) {
  void *executable = self->executable;
  self->executable = NULL;
  if (executable) CUDA_OK(self->t, CU(cuGraphExecDestroy)(executable));
}
