#include "captures.h"

#include "check.h"

static void pop_context(void *context) { CHECK_EQ(CU(cuCtxPopCurrent_v2)(&context), 0); }

void make_current(void *context) {
  CHECK_EQ(CU(cuCtxPushCurrent_v2)(context), 0);
  defer(pop_context, context);
}

static void destroy_stream(void *stream) {
  if (capture_status(stream) != NOT_CAPTURING) close_capture(stream);
  CHECK_EQ(CU(cuStreamDestroy_v2)(stream), 0);
}

void *new_driver_stream(unsigned flags) {
  void *stream;
  CHECK_EQ(CU(cuStreamCreate)(&stream, flags), 0);
  defer(destroy_stream, stream);
  return stream;
}

void open_capture(void *stream, int mode) { CHECK_EQ(CU(cuStreamBeginCapture_v2)(stream, mode), 0); }

int close_capture(void *stream) {
  void *graph;
  int result = CU(cuStreamEndCapture)(stream, &graph);
  if (result == 0) CHECK_EQ(CU(cuGraphDestroy)(graph), 0);
  return result;
}

void close_empty_capture(void *stream) {
  void *graph;
  size_t nodes;
  CHECK_EQ(CU(cuStreamEndCapture)(stream, &graph), 0);
  CHECK_EQ(CU(cuGraphGetNodes)(graph, NULL, &nodes), 0);
  CHECK_EQ(CU(cuGraphDestroy)(graph), 0);
  CHECK_EQ(nodes, 0);
}

int capture_status(void *stream) {
  int status;
  CHECK_EQ(CU(cuStreamIsCapturing)(stream, &status), 0);
  return status;
}

int set_capture_mode(int mode) {
  CHECK_EQ(CU(cuThreadExchangeStreamCaptureMode)(&mode), 0);
  return mode;
}
