#include "foreign.h"

#include "check.h"
#include "owned.h"

#include <dlfcn.h>

enum { CU_STREAM_NON_BLOCKING = 1, CU_EVENT_DISABLE_TIMING = 2 };

void *driver_function(co_framework framework, const char *name) {
  void *driver = dlopen(framework == CO_CUDA ? "libcuda.so.1" : "libOpenCL.so.1", RTLD_NOW);
  void *function = driver ? dlsym(driver, name) : NULL;
  if (!function) FAIL("cannot find %s: %s", name, dlerror());
  return function;
}

static bool is_cuda(const target *t) { return t->info.framework == CO_CUDA; }

void enter_cuda(const target *t) { CHECK_EQ(CU(cuCtxPushCurrent_v2)(raw_context(t)), 0); }

void leave_cuda(const char *file, int line, const char *call, int result) {
  void *context;
  CU(cuCtxPopCurrent_v2)(&context);
  if (result != 0) fail_at(file, line, "%s gave CUDA error %d", call, result);
}

void *raw_context(const target *t) {
  void *context;
  OK(co_backend_as_raw(t->backend, &context));
  return context;
}

void *raw_stream(co_stream stream) {
  void *raw;
  OK(co_stream_as_raw(stream, &raw));
  return raw;
}

void *raw_memory(const target *t, co_mem mem, co_access access, co_stream stream) {
  void *raw;
  if (t->info.framework == CO_NATIVE)
    OK(co_mem_as_native(mem, access, &raw));
  else if (is_cuda(t))
    OK(co_mem_as_cuda(mem, access, stream, &raw));
  else
    OK(co_mem_as_opencl(mem, access, stream, &raw));
  return raw;
}

typedef struct foreign_object {
  const target *t;
  void *raw;
} foreign_object;

static void *own(const target *t, void *raw, void (*destroy)(void *)) {
  CHECK(raw);
  defer(destroy, new_copy(&(foreign_object){t, raw}, sizeof(foreign_object)));
  return raw;
}

static void destroy_context(void *argument) {
  const foreign_object *self = argument;
  CHECK_EQ(is_cuda(self->t) ? CU(cuCtxDestroy_v2)(self->raw) : CL(clReleaseContext)(self->raw), 0);
}

static void destroy_stream(void *argument) {
  const foreign_object *self = argument;
  if (is_cuda(self->t))
    CUDA_OK(self->t, CU(cuStreamDestroy_v2)(self->raw));
  else
    CHECK_EQ(CL(clReleaseCommandQueue)(self->raw), CL_SUCCESS);
}

static void destroy_buffer(void *argument) {
  const foreign_object *self = argument;
  if (is_cuda(self->t))
    CUDA_OK(self->t, CU(cuMemFree_v2)(self->raw));
  else
    CHECK_EQ(CL(clReleaseMemObject)(self->raw), CL_SUCCESS);
}

void *new_foreign_context(const target *t) {
  void *context;
  if (is_cuda(t)) {
    int device;
    CHECK_EQ(CU(cuDeviceGet)(&device, t->info.ordinal), 0);
    CHECK_EQ(CU(cuCtxCreate_v2)(&context, 0, device), 0);
    CHECK_EQ(CU(cuCtxPopCurrent_v2)(&context), 0);
  } else {
    cl_device_id device = t->info.raw;
    context = CL(clCreateContext)(NULL, 1, &device, NULL, NULL, NULL);
  }
  return own(t, context, destroy_context);
}

void *new_foreign_stream(const target *t) {
  void *stream;
  if (is_cuda(t))
    CUDA_OK(t, CU(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING));
  else
    stream = CL(clCreateCommandQueue)(raw_context(t), t->info.raw, 0, NULL);
  return own(t, stream, destroy_stream);
}

void *new_foreign_buffer(const target *t, size_t size) {
  void *buffer;
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemAlloc_v2)(&buffer, size));
  else
    buffer = CL(clCreateBuffer)(raw_context(t), CL_MEM_READ_WRITE, size, NULL, NULL);
  return own(t, buffer, destroy_buffer);
}

void *new_foreign_blocking_stream(const target *t) {
  void *stream;
  CUDA_OK(t, CU(cuStreamCreate)(&stream, 0));
  return own(t, stream, destroy_stream);
}

static void destroy_pinned(void *argument) {
  const foreign_object *self = argument;
  CUDA_OK(self->t, CU(cuMemFreeHost)(self->raw));
}

void *new_foreign_pinned(const target *t, size_t size) {
  void *pinned;
  CUDA_OK(t, CU(cuMemHostAlloc)(&pinned, size, 0));
  return own(t, pinned, destroy_pinned);
}

co_stream adopt_stream(const target *t, void *raw) {
  co_stream stream;
  OK(co_stream_from_raw(t->backend, raw, &stream));
  return own_stream(stream);
}

const target *adopt_context(const target *t, void *context) {
  target *inside = new_copy(t, sizeof *t);
  OK(co_backend_from_raw(t->info.framework, context, &inside->backend));
  own_backend(inside->backend);
  return inside;
}

void foreign_queue_fill(const target *t, void *stream, void *buffer, uint8_t byte, size_t size) {
  foreign_queue_fill_at(t, stream, buffer, 0, byte, size);
}

void foreign_queue_fill_at(const target *t, void *stream, void *buffer, size_t offset, uint8_t byte,
                           size_t size) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemsetD8Async)((char *)buffer + offset, byte, size, stream));
  else
    CHECK_EQ(CL(clEnqueueFillBuffer)(stream, buffer, &byte, 1, offset, size, 0, NULL, NULL), CL_SUCCESS);
}

void foreign_queue_copy(const target *t, void *stream, void *dst, void *src, size_t src_offset, size_t size) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemcpyDtoDAsync_v2)(dst, (char *)src + src_offset, size, stream));
  else
    CHECK_EQ(CL(clEnqueueCopyBuffer)(stream, src, dst, src_offset, 0, size, 0, NULL, NULL), CL_SUCCESS);
}

void foreign_join(const target *t, void *waiting, void *awaited) {
  if (is_cuda(t)) {
    void *event;
    CUDA_OK(t, CU(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING));
    CUDA_OK(t, CU(cuEventRecord)(event, awaited));
    CUDA_OK(t, CU(cuStreamWaitEvent)(waiting, event, 0));
    CUDA_OK(t, CU(cuEventDestroy_v2)(event));
  } else if (is_oclgrind(t)) {
    foreign_finish(t, awaited);
  } else {
    cl_event event;
    CHECK_EQ(CL(clEnqueueMarkerWithWaitList)(awaited, 0, NULL, &event), CL_SUCCESS);
    CHECK_EQ(CL(clFlush)(awaited), CL_SUCCESS);
    CHECK_EQ(CL(clEnqueueBarrierWithWaitList)(waiting, 1, &event, NULL), CL_SUCCESS);
    CHECK_EQ(CL(clReleaseEvent)(event), CL_SUCCESS);
  }
}

void foreign_finish(const target *t, void *stream) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuStreamSynchronize)(stream));
  else
    CHECK_EQ(CL(clFinish)(stream), CL_SUCCESS);
}

void foreign_queue_read(const target *t, void *stream, void *buffer, size_t offset, void *dst, size_t size) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemcpyDtoHAsync_v2)(dst, (char *)buffer + offset, size, stream));
  else
    CHECK_EQ(CL(clEnqueueReadBuffer)(stream, buffer, CL_FALSE, offset, size, dst, 0, NULL, NULL), CL_SUCCESS);
}

void foreign_read(const target *t, void *stream, void *buffer, size_t offset, void *dst, size_t size) {
  foreign_queue_read(t, stream, buffer, offset, dst, size);
  foreign_finish(t, stream);
}

void foreign_write(const target *t, void *stream, void *buffer, size_t offset, const void *src, size_t size) {
  if (is_cuda(t))
    CUDA_OK(t, CU(cuMemcpyHtoDAsync_v2)((char *)buffer + offset, src, size, stream));
  else
    CHECK_EQ(CL(clEnqueueWriteBuffer)(stream, buffer, CL_FALSE, offset, size, src, 0, NULL, NULL),
             CL_SUCCESS);
  foreign_finish(t, stream);
}
