/* Graph capture through the driver's own calls, for tests that examine the driver's answers. */
#ifndef ROBUSTNESS_CAPTURES_H
#define ROBUSTNESS_CAPTURES_H
#include "foreign.h"

enum { GLOBAL_MODE, THREAD_LOCAL_MODE, RELAXED_MODE };
enum { NOT_CAPTURING, CAPTURE_ACTIVE, CAPTURE_INVALID };
enum { BLOCKING_STREAM, NON_BLOCKING_STREAM };

typedef int cuCtxGetId_fn(void *context, unsigned long long *id);
typedef int cuCtxSynchronize_fn(void);
typedef int cuDevicePrimaryCtxGetState_fn(int device, unsigned *flags, int *active);
typedef int cuDevicePrimaryCtxReset_v2_fn(int device);
typedef int cuEventCreate_fn(void **event, unsigned flags);
typedef int cuEventDestroy_v2_fn(void *event);
typedef int cuEventQuery_fn(void *event);
typedef int cuEventRecord_fn(void *event, void *stream);
typedef int cuEventSynchronize_fn(void *event);
typedef int cuGraphExecDestroy_fn(void *executable);
typedef int cuGraphGetNodes_fn(void *graph, void **nodes, size_t *count);
typedef int cuGraphInstantiateWithFlags_fn(void **executable, void *graph, unsigned long long flags);
typedef int cuGraphLaunch_fn(void *executable, void *stream);
typedef int cuGraphRetainUserObject_fn(void *graph, void *object, unsigned count, unsigned flags);
typedef int cuInit_fn(unsigned flags);
typedef int cuMemcpyDtoDAsync_v2_fn(void *dst, void *src, size_t size, void *stream);
typedef int cuMemGetInfo_v2_fn(size_t *free, size_t *total);
typedef int cuStreamGetCaptureInfo_v2_fn(void *stream, int *status, uint64_t *id, void **graph, void *nodes,
                                         size_t *count);
typedef int cuStreamIsCapturing_fn(void *stream, int *status);
typedef int cuStreamQuery_fn(void *stream);
typedef int cuStreamWaitEvent_fn(void *stream, void *event, unsigned flags);
typedef int cuThreadExchangeStreamCaptureMode_fn(int *mode);
typedef int cuUserObjectCreate_fn(void **object, void *data, void (*destroy)(void *), unsigned count,
                                  unsigned flags);

/* These two last until the guarded scope ends. Everything below needs a current context. */
void make_current(void *context);
void *new_driver_stream(unsigned flags);

void open_capture(void *stream, int mode);
/* Returns what cuStreamEndCapture does, and destroys the graph. */
int close_capture(void *stream);
/* The capture must be valid, and have recorded nothing. */
void close_empty_capture(void *stream);
int capture_status(void *stream);
/* Returns the thread's earlier mode. */
int set_capture_mode(int mode);
#endif
