/* Plays an existing CUDA or OpenCL program: calls the driver directly, through dlopen. */
#ifndef TEST_FOREIGN_H
#define TEST_FOREIGN_H
#include "targets.h"

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

/* Looks a function up in the framework's driver, and fails the test if it is not there. */
void *driver_function(co_framework framework, const char *name);
#define CL(name) ((__typeof__(&name))driver_function(CO_OPENCL, #name))
#define CU(name) ((name##_fn *)driver_function(CO_CUDA, #name))

/* From cuda.h, with every handle and device address as a pointer. */
typedef int cuCtxCreate_v2_fn(void **context, unsigned flags, int device);
typedef int cuCtxDestroy_v2_fn(void *context);
typedef int cuCtxGetCurrent_fn(void **context);
typedef int cuCtxPopCurrent_v2_fn(void **context);
typedef int cuCtxPushCurrent_v2_fn(void *context);
typedef int cuCtxSynchronize_fn(void);
typedef int cuDeviceGet_fn(int *device, int ordinal);
typedef int cuDeviceGetAttribute_fn(int *value, int attribute, int device);
typedef int cuDevicePrimaryCtxRelease_v2_fn(int device);
typedef int cuDevicePrimaryCtxRetain_fn(void **context, int device);
typedef int cuEventCreate_fn(void **event, unsigned flags);
typedef int cuEventDestroy_v2_fn(void *event);
typedef int cuEventRecord_fn(void *event, void *stream);
typedef int cuEventSynchronize_fn(void *event);
typedef int cuGraphDestroy_fn(void *graph);
typedef int cuGraphExecDestroy_fn(void *executable);
typedef int cuGraphInstantiateWithFlags_fn(void **executable, void *graph, unsigned long long flags);
typedef int cuGraphLaunch_fn(void *executable, void *stream);
typedef struct ipc_handle {
  unsigned char bytes[64];
} ipc_handle;
typedef int cuIpcCloseMemHandle_fn(void *address);
typedef int cuIpcGetMemHandle_fn(ipc_handle *handle, void *address);
typedef int cuIpcOpenMemHandle_v2_fn(void **address, ipc_handle handle, unsigned flags);
typedef int cuLaunchHostFunc_fn(void *stream, void (*function)(void *), void *argument);
typedef int cuMemAlloc_v2_fn(void **address, size_t size);
typedef int cuMemFree_v2_fn(void *address);
typedef int cuMemFreeHost_fn(void *address);
typedef int cuMemGetAddressRange_v2_fn(void **base, size_t *size, void *address);
typedef int cuMemGetInfo_v2_fn(size_t *free, size_t *total);
typedef int cuMemHostAlloc_fn(void **address, size_t size, unsigned flags);
typedef int cuMemcpyDtoDAsync_v2_fn(void *dst, void *src, size_t size, void *stream);
typedef int cuMemcpyDtoHAsync_v2_fn(void *dst, void *src, size_t size, void *stream);
typedef int cuMemcpyHtoDAsync_v2_fn(void *dst, const void *src, size_t size, void *stream);
typedef int cuMemsetD8Async_fn(void *dst, unsigned char byte, size_t size, void *stream);
typedef int cuPointerGetAttribute_fn(void *value, int attribute, void *address);
typedef int cuStreamBeginCapture_v2_fn(void *stream, int mode);
typedef int cuStreamCreate_fn(void **stream, unsigned flags);
typedef int cuStreamDestroy_v2_fn(void *stream);
typedef int cuStreamEndCapture_fn(void *stream, void **graph);
typedef int cuStreamSynchronize_fn(void *stream);
typedef int cuStreamWaitEvent_fn(void *stream, void *event, unsigned flags);

/* Runs a driver call, with the target's context current, and requires success. */
#define CUDA_OK(t, call) (enter_cuda(t), leave_cuda(__FILE__, __LINE__, #call, call))
void enter_cuda(const target *t);
void leave_cuda(const char *file, int line, const char *call, int result);

void *raw_context(const target *t);
void *raw_stream(co_stream stream);
/* co_mem_as_native, _as_cuda or _as_opencl, whichever suits the target. */
void *raw_memory(const target *t, co_mem mem, co_access access, co_stream stream);

/* These last until the test ends. CUDA's stream does not synchronize with the legacy one. */
void *new_foreign_context(const target *t);
void *new_foreign_stream(const target *t);
void *new_foreign_buffer(const target *t, size_t size);
/* CUDA only: a stream that does synchronize with the legacy one, and the driver's own pinned memory. */
void *new_foreign_blocking_stream(const target *t);
void *new_foreign_pinned(const target *t, size_t size);
/* The library's handles for the caller's objects, until the test ends. */
co_stream adopt_stream(const target *t, void *raw);
const target *adopt_context(const target *t, void *context);

void foreign_queue_fill(const target *t, void *stream, void *buffer, uint8_t byte, size_t size);
void foreign_queue_fill_at(const target *t, void *stream, void *buffer, size_t offset, uint8_t byte,
                           size_t size);
void foreign_queue_read(const target *t, void *stream, void *buffer, size_t offset, void *dst, size_t size);
/* Copies to the start of `dst`. */
void foreign_queue_copy(const target *t, void *stream, void *dst, void *src, size_t src_offset, size_t size);
/* Later work on `waiting` follows what is queued on `awaited` now. */
void foreign_join(const target *t, void *waiting, void *awaited);
void foreign_finish(const target *t, void *stream);
/* Reads on that stream and waits. */
void foreign_read(const target *t, void *stream, void *buffer, size_t offset, void *dst, size_t size);
/* Writes on that stream and waits. */
void foreign_write(const target *t, void *stream, void *buffer, size_t offset, const void *src, size_t size);
#endif
