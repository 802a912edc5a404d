/* The C API of Coaster. Generated from src/ffi by build.rs; do not edit.
 *
 * Rules for every function:
 *  - On failure it sets a message, adopts nothing, and leaves its out-parameters untouched. A
 *    transfer that fails on its arguments writes nothing. A free that reports a failed write-back
 *    has still freed its handle.
 *  - Any thread may call it, but not from a driver's callback or a native kernel. It leaves the
 *    thread's current CUDA context as it was. Frees also work while the process exits.
 *  - Results are as if all work ran in the order of the calls. Streams only let independent work
 *    overlap; the library inserts every wait that the data needs, and may block to do so.
 *  - A stream argument of CO_BLOCKING means: return when the work is done. Any other stream must be
 *    on the device of one of the operands.
 *  - It harms no CUDA graph capture. On a capturing stream, co_mem_as_cuda and the copies, fills and
 *    launches that need only device or pinned memory are recorded; other work is CO_ERR_UNSUPPORTED.
 *  - Background work that fails is reported once by a synchronize, and by each read of the bytes that
 *    it should have written, until they are overwritten. The stream goes on.
 *  - It keeps no pointer after it returns, except co_*_from_*.
 *  - An object keeps alive what it needs: handles may be freed in any order, while work runs.
 *  - A handle holds a kind, a generation and an index. 0 is never issued, and freeing it does nothing.
 *  - Size 0 is valid, with or without a null pointer.
 *  - A zeroed struct means the defaults. Fields named reserved must be zero.
 *  - After fork, the child gets CO_ERR_FORKED for inherited handles (freeing one does nothing) and
 *    for drivers that the parent had started. Everything else works there. Pinned CUDA memory is
 *    shared with the parent.
 */

#ifndef COASTER_H
#define COASTER_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define CO_BLOCKING (co_stream{0})
#else
#define CO_BLOCKING ((co_stream){0})
#endif

struct DLManagedTensorVersioned;

typedef enum co_status_value {
  CO_OK = 0,
  // A null pointer, an unknown constant, or arguments that do not fit together.
  CO_ERR_INVALID_ARGUMENT = 1,
  // Zero, never issued, or of another kind.
  CO_ERR_INVALID_HANDLE = 2,
  // Already freed.
  CO_ERR_STALE_HANDLE = 3,
  // A range that passes the end of its memory, or whose end overflows.
  CO_ERR_OUT_OF_RANGE = 4,
  CO_ERR_OUT_OF_MEMORY = 5,
  // No driver, or no device that matches.
  CO_ERR_UNAVAILABLE = 6,
  // The object belongs to another device or framework.
  CO_ERR_WRONG_BACKEND = 7,
  CO_ERR_CONFLICTING_CONFIG = 8,
  CO_ERR_READ_ONLY = 9,
  // A loan or a view is in the way.
  CO_ERR_BUSY = 10,
  // The message holds the compiler's log.
  CO_ERR_BUILD = 11,
  // The driver failed.
  CO_ERR_DEVICE = 12,
  CO_ERR_IO = 13,
  // The handle or the driver belongs to the parent of this forked process.
  CO_ERR_FORKED = 14,
  CO_ERR_UNSUPPORTED = 15,
  // A bug in Coaster.
  CO_ERR_INTERNAL = 16,
} co_status_value;

typedef enum co_framework_value {
  CO_AUTO = 0,
  CO_NATIVE = 1,
  CO_OPENCL = 2,
  CO_CUDA = 3,
} co_framework_value;

typedef enum co_device_type_value {
  CO_DEVICE_ANY = 0,
  CO_DEVICE_CPU = 17,
  CO_DEVICE_GPU,
  CO_DEVICE_ACCELERATOR,
  CO_DEVICE_OTHER,
} co_device_type_value;

typedef enum co_access_value {
  CO_READ_WRITE = 0,
  CO_READ = 33,
  // The old contents are lost: overwrite all of them.
  CO_DISCARD,
} co_access_value;

typedef enum co_dtype_value {
  CO_U8 = 65,
  CO_U16,
  CO_U32,
  CO_U64,
  CO_I8,
  CO_I16,
  CO_I32,
  CO_I64,
  CO_F16,
  CO_BF16,
  CO_F32,
  CO_F64,
  CO_C64,
  CO_C128,
  CO_BOOL,
  // DLPack's `float8_e4m3fn`.
  CO_F8_E4M3,
  CO_F8_E5M2,
} co_dtype_value;

typedef enum co_language_value {
  CO_OPENCL_C = 49,
  // Compiled by NVRTC, which is loaded on first use.
  CO_CUDA_C,
  // PTX, a cubin or a fatbin.
  CO_CUDA_BINARY,
} co_language_value;

typedef enum co_mem_flag {
  // Host memory that the device reaches at the speed of the bus; see `co_mem_as_native`.
  CO_MEM_PINNED = 256,
  // The contents are arbitrary, and may be those of memory that was freed.
  CO_MEM_UNINITIALIZED = 512,
  // On imports and loans only.
  CO_MEM_READ_ONLY = 1024,
} co_mem_flag;

typedef enum co_advice {
  // For an import: its producer leaves the bytes alone until the deleter runs. Copies elsewhere are
  // then kept between loans, and the write-back may wait until the end.
  CO_ADVICE_EXCLUSIVE = 1,
  // Evict these bytes only when nothing else is left.
  CO_ADVICE_KEEP = 2,
} co_advice;

typedef enum co_limit {
  CO_MAX_RANK = 16,
  // In bytes, without the terminator.
  CO_MAX_LABEL = 255,
  CO_MAX_ARGS = 256,
} co_limit;

// `CO_OK`, or one of `co_status_value` with a message in `co_last_error`.
typedef int32_t co_status;

// One of `co_framework_value`.
typedef uint32_t co_framework;

// A device. It keeps one handle for the life of the process.
typedef struct co_device {
  uint64_t id;
} co_device;

// One of `co_device_type_value`.
typedef uint32_t co_device_type;

typedef struct co_device_info {
  co_framework framework;
  co_device_type type;
  // The index of the OpenCL platform, else 0.
  uint32_t platform;
  // CUDA's ordinal, or the index in the platform.
  uint32_t ordinal;
  uint64_t compute_units;
  uint64_t memory_bytes;
  uint64_t max_alloc_bytes;
  // The `cl_device_id`, else null.
  void *raw;
  char name[256];
  char platform_name[256];
  uint64_t reserved[16];
} co_device_info;

// A backend holds the matching devices of one platform: the first with a matching GPU, else the
// first with any match. `devices` with `device_type` or `platforms` is `CO_ERR_CONFLICTING_CONFIG`.
typedef struct co_backend_config {
  // `CO_AUTO`: that of `devices`, else $COASTER_FRAMEWORK, else CUDA, an OpenCL GPU, native.
  co_framework framework;
  co_device_type device_type;
  // The indices of the OpenCL platforms to choose from, in order of preference.
  const uint32_t *platforms;
  size_t platform_count;
  // Exactly these devices, which are of one platform.
  const struct co_device *devices;
  size_t device_count;
  // The most device memory to reserve on each device, in bytes; 0 for what the device has.
  uint64_t memory_limit;
  uint64_t reserved[8];
} co_backend_config;

// A pool of memory on a device.
typedef struct co_backend {
  uint64_t id;
} co_backend;

// For a backend's first device.
typedef struct co_stats {
  // Allocations, pinned ones and tensors' copies included; not views or adopted memory.
  uint64_t live_count;
  uint64_t live_bytes;
  uint64_t peak_live_bytes;
  // What the pool holds from the driver, in use or idle.
  uint64_t reserved_bytes;
  uint64_t driver_allocations;
  // Bytes copied in from elsewhere: the caller, a file or another backend.
  uint64_t bytes_in;
  uint64_t bytes_out;
  // The part of `bytes_out` that eviction wrote back.
  uint64_t evicted_bytes;
  uint64_t reserved[8];
} co_stats;

// Bytes on one backend, 256-byte aligned, at an address that never moves; or a view of them.
typedef struct co_mem {
  uint64_t id;
} co_mem;

typedef struct co_mem_info {
  struct co_device device;
  co_framework framework;
  // `CO_MEM_PINNED` and `CO_MEM_READ_ONLY`, where they hold.
  uint32_t flags;
  size_t size;
  uint64_t reserved[8];
} co_mem_info;

// A queue of work that runs in the background.
typedef struct co_stream {
  uint64_t id;
} co_stream;

// One piece of a batch: `size` bytes at `offset` of `mem`, and at `host`.
typedef struct co_segment {
  struct co_mem mem;
  size_t offset;
  void *host;
  size_t size;
} co_segment;

// A box of bytes on each side of a copy. The destination's rows must not overlap one another.
typedef struct co_region {
  // Bytes in a row, rows in a slice, and slices. A 0 makes the region empty.
  size_t extent[3];
  size_t dst_offset;
  // The bytes from one row to the next, and from one slice to the next; 0 for dense.
  size_t dst_pitch[2];
  size_t src_offset;
  size_t src_pitch[2];
} co_region;

// A moment in a stream.
typedef struct co_event {
  uint64_t id;
} co_event;

// One of `co_access_value`.
typedef uint32_t co_access;

// Owned memory outside the registry. Its holder calls `release(owner)`, if that is not null, once.
// The library does so after the last use has finished, with no lock held.
typedef struct co_raw {
  // `CO_NATIVE` for host memory, pinned or not.
  co_framework framework;
  // `CO_MEM_PINNED` and `CO_MEM_READ_ONLY`, where they hold.
  uint32_t flags;
  // A host pointer, a device pointer or a `cl_mem`.
  void *data;
  size_t size;
  void (*release)(void *owner);
  void *owner;
  uint64_t reserved[2];
} co_raw;

// One of `co_dtype_value`.
typedef uint32_t co_dtype;

// One array, copied to whichever backend asks for it.
typedef struct co_tensor {
  uint64_t id;
} co_tensor;

typedef struct co_tensor_info {
  co_dtype dtype;
  uint32_t rank;
  // Row-major and dense; `CO_MAX_RANK` entries, of which those past `rank` are 0.
  size_t shape[16];
  // In bytes.
  size_t size;
  uint64_t reserved[8];
} co_tensor_info;

// One of `co_language_value`.
typedef uint32_t co_language;

// Compiled code on one backend.
typedef struct co_program {
  uint64_t id;
} co_program;

// A function that `co_launch` runs.
typedef struct co_kernel {
  uint64_t id;
} co_kernel;

// A kernel for the native backend. It runs the items `begin[axis] <= i < end[axis]` of three axes,
// on several threads at once. `args[k]` points at argument k's bytes or value.
typedef void (*co_native_fn)(const size_t *begin, const size_t *end, void *const *args);

typedef struct co_grid {
  // Exactly this many items (threads, not blocks) run; none if `global[0]` is 0. The other axes
  // may be 0 for unused.
  size_t global[3];
  // 0 to have it chosen, or a divisor of `global`; so round awkward sizes up yourself.
  size_t local[3];
  uint64_t reserved[4];
} co_grid;

// Set one of `mem`, `tensor`, or `value` with `size`. Any view or slice may be passed; a tensor's
// loan ends when `co_launch` returns.
//
// `size` alone is local memory: a `local` parameter in OpenCL, dynamic shared memory (and no
// parameter) in CUDA, and each thread's scratch for a C function.
typedef struct co_arg {
  struct co_mem mem;
  struct co_tensor tensor;
  const void *value;
  size_t size;
  // What the kernel does with `mem` or `tensor`.
  co_access access;
  uint32_t reserved;
} co_arg;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The name of the status's constant, such as "CO_ERR_BUSY". Never null.
const char *co_status_name(co_status status);

// The message of this thread's latest failure, valid until its next one. Never null.
const char *co_last_error(void);

// The library's version, as "major.minor.patch".
const char *co_version(void);

// Lists a framework's devices, or with `CO_AUTO` those of all that are available. A framework with
// no driver or no device is `CO_ERR_UNAVAILABLE`, and the message says why.
//
// Lists write up to `capacity` items, and always report the whole `count`.
co_status co_devices(co_framework framework, struct co_device *out, size_t capacity, size_t *count);

// Describes a device without starting it.
co_status co_device_get_info(struct co_device device, struct co_device_info *out);

// Makes a backend; a null `config` means the defaults. Each device starts on first use, CUDA's in
// its primary context.
co_status co_backend_new(const struct co_backend_config *config, struct co_backend *out);

// What was made from the backend stays valid. Freeing the last of it all waits for its work.
co_status co_backend_free(struct co_backend backend);

// Lists the backend's devices, as `co_devices` does.
co_status co_backend_devices(struct co_backend backend,
                             struct co_device *out,
                             size_t capacity,
                             size_t *count);

// Work goes to a backend's first device. This gives a backend for another of its devices, which
// shares that device's pool and limit with the original.
co_status co_backend_select(struct co_backend backend, size_t index, struct co_backend *out);

// Waits for the backend's streams, prefetches and evictions, on all of its devices.
co_status co_backend_synchronize(struct co_backend backend);

// Returns idle memory to the driver, after waiting for work that still uses freed memory.
co_status co_backend_trim(struct co_backend backend);

// Has `release` called when a device of the backend, or its `memory_limit`, is full: once for a request,
// before the library evicts or fails, so that another allocator can release its cache. It runs on the
// requesting thread with no lock held, may call the library, and must not throw or jump out. `needed`
// is the size of the request, or a guess where the driver does not say. Scattered small blocks may not
// make room for a large one, so release all that you can.
//
// Null removes it, as does freeing the backend. Both wait for calls of it on other threads.
co_status co_backend_on_shortage(struct co_backend backend,
                                 void (*release)(size_t needed, void *user),
                                 void *user);

// The statistics, exact at one moment.
co_status co_backend_get_stats(struct co_backend backend, struct co_stats *out);

// The statistics and every live allocation with its label, as JSON. Like `snprintf`, it writes at
// most `capacity` bytes with the terminator, and `length` gets the whole length without it.
co_status co_backend_report(struct co_backend backend, char *out, size_t capacity, size_t *length);

// Allocates memory that reads as zeros. If the backend is full, tensors are evicted to make room.
co_status co_alloc(struct co_backend backend, size_t size, struct co_mem *out);

// Like `co_alloc`, with `CO_MEM_PINNED` or `CO_MEM_UNINITIALIZED` in `flags`.
co_status co_alloc_with(struct co_backend backend, size_t size, uint32_t flags, struct co_mem *out);

// Frees memory or a view, or ends a loan. Work that uses it runs on; this waits only where bytes go
// back to the caller, as adopted memory or a loan of an import does. If they did not arrive,
// it says so, and the handle is freed all the same.
co_status co_free(struct co_mem mem);

// A handle for a range of `mem`, which keeps it alive. Free it with `co_free`.
co_status co_mem_view(struct co_mem mem, size_t offset, size_t size, struct co_mem *out);

// Describes memory, a view or a loan.
co_status co_mem_get_info(struct co_mem mem, struct co_mem_info *out);

// Names the allocation, or a loan's tensor, in reports and lists of leaks. The label is UTF-8 of at
// most `CO_MAX_LABEL` bytes; null removes it.
co_status co_mem_set_label(struct co_mem mem, const char *label);

// Copies from the caller's memory, and returns when the bytes have arrived.
co_status co_sync_in(struct co_mem dst, size_t offset, const void *src, size_t size);

// Copies to the caller's memory, and returns when the bytes have arrived.
co_status co_sync_out(struct co_mem src, size_t offset, void *dst, size_t size);

// Like `co_sync_in`, but returns as soon as `src` may be reused. For no copy at all, and for
// downloads in the background, use `co_copy` with pinned memory or with `co_mem_from_raw` of your
// own buffer.
co_status co_sync_in_async(struct co_mem dst,
                           size_t offset,
                           const void *src,
                           size_t size,
                           struct co_stream stream);

// Many `co_sync_in` calls as one, on any backends. Where destinations overlap, the later segment
// wins. One segment's source must not be another's destination.
co_status co_sync_in_batch(const struct co_segment *segments, size_t count);

// Many `co_sync_out` calls as one, under the rules of `co_sync_in_batch`.
co_status co_sync_out_batch(const struct co_segment *segments, size_t count);

// `co_sync_in` for a box. `src_offset` counts from `src`.
co_status co_sync_in_strided(struct co_mem dst, const void *src, const struct co_region *region);

// `co_sync_out` for a box. `dst_offset` counts from `dst`.
co_status co_sync_out_strided(struct co_mem src, void *dst, const struct co_region *region);

// Reads exactly `size` bytes of a file, and leaves the descriptor's own offset alone. A short file
// or a pipe is `CO_ERR_IO`. After a read that failed midway, the range holds old and new bytes.
co_status co_sync_in_file(struct co_mem dst, size_t offset, int fd, uint64_t file_offset, size_t size);

// Writes exactly `size` bytes to a file, and leaves the descriptor's own offset alone. A full disk,
// a pipe or append mode is `CO_ERR_IO`.
co_status co_sync_out_file(struct co_mem src, size_t offset, int fd, uint64_t file_offset, size_t size);

// Copies between any two backends. Overlapping ranges behave as in `memmove`.
co_status co_copy(struct co_mem dst,
                  size_t dst_offset,
                  struct co_mem src,
                  size_t src_offset,
                  size_t size,
                  struct co_stream stream);

// `co_copy` for a box, as if all of the source were read first.
co_status co_copy_strided(struct co_mem dst,
                          struct co_mem src,
                          const struct co_region *region,
                          struct co_stream stream);

// Repeats a pattern of any size over a range, whose size is a multiple of the pattern's.
co_status co_fill(struct co_mem dst,
                  size_t offset,
                  size_t size,
                  const void *pattern,
                  size_t pattern_size,
                  struct co_stream stream);

// Makes a stream on the backend's device.
co_status co_stream_new(struct co_backend backend, struct co_stream *out);

// Waits for everything that is queued on the stream. It reports a background failure once.
co_status co_stream_synchronize(struct co_stream stream);

// The stream's work runs on, and all raw use on it ends.
co_status co_stream_free(struct co_stream stream);

// Makes an event that is done when everything queued on the stream so far is.
co_status co_event_record(struct co_stream stream, struct co_event *out);

// Asks without waiting.
co_status co_event_is_done(struct co_event event, bool *out);

// Waits for the event.
co_status co_event_synchronize(struct co_event event);

// Waits for two events of one device, and gives the time between them on that device.
co_status co_event_elapsed(struct co_event start, struct co_event end, double *seconds);

// The event need not be done.
co_status co_event_free(struct co_event event);

// Waits for earlier work on native or pinned memory, and gives its address, valid until `co_free`.
// After queueing work on the memory, ask again. Size 0 gives null.
co_status co_mem_as_native(struct co_mem mem, co_access access, void **pointer);

// Gives the device pointer of CUDA or pinned memory, valid until `co_free`; null for size 0.
//
// Earlier work is ordered before the caller's use: on `stream`, or for `CO_BLOCKING` by waiting.
// What the caller then queues with it on that stream (for `CO_BLOCKING`, the legacy default stream)
// comes before later library calls. After queueing library work on the memory on another stream,
// ask again.
//
// For a kernel in a graph, ask during the capture, on the capturing stream. The graph then keeps the
// memory alive, and its replays are ordered with the library's work.
co_status co_mem_as_cuda(struct co_mem mem, co_access access, struct co_stream stream, void **device_pointer);

// Like `co_mem_as_cuda`, for a `cl_mem`, which may be larger than the memory. With `CO_BLOCKING`,
// finish your own work on it before the next library call. Pinned memory, and a view that OpenCL
// cannot align, are `CO_ERR_UNSUPPORTED`.
co_status co_mem_as_opencl(struct co_mem mem, co_access access, struct co_stream stream, void **cl_mem);

// Waits for the memory's work and hands it over; the handle becomes stale. A view, memory with
// views, and a loan are `CO_ERR_BUSY`.
co_status co_mem_into_raw(struct co_mem mem, struct co_raw *out);

// Adopts memory of the caller's: host memory on any backend, or memory of the backend's own
// context. `stream` is where the caller works on it, as in `co_mem_as_cuda`. Adoptions of the
// same bytes are ordered against each other.
co_status co_mem_from_raw(struct co_backend backend,
                          const struct co_raw *raw,
                          struct co_stream stream,
                          struct co_mem *out);

// Gives the `CUstream` or `cl_command_queue`, valid until `co_stream_free`.
co_status co_stream_as_raw(struct co_stream stream, void **out);

// Borrows a `CUstream` or `cl_command_queue`, which must outlive the handle. CUDA's legacy stream
// (null or 1) is accepted. Its per-thread stream and an out-of-order queue are
// `CO_ERR_UNSUPPORTED`.
co_status co_stream_from_raw(struct co_backend backend, void *raw, struct co_stream *out);

// Gives the `CUcontext` or `cl_context` of the backend's first device.
co_status co_backend_as_raw(struct co_backend backend, void **out);

// Borrows a `CUcontext` or `cl_context`, which must outlive the backend and all that is made from it.
co_status co_backend_from_raw(co_framework framework, void *context, struct co_backend *out);

// Makes a tensor of zeros. It takes memory only where it is acquired.
co_status co_tensor_new(co_dtype dtype, const size_t *shape, size_t rank, struct co_tensor *out);

// Its slices, reshapes and loans stay valid. The last free of an import reports a write-back that
// failed, and frees the handle all the same.
co_status co_tensor_free(struct co_tensor tensor);

// Describes a tensor.
co_status co_tensor_get_info(struct co_tensor tensor, struct co_tensor_info *out);

// The indices `begin <= i < end` of the first axis, as a tensor that shares its parent's state.
co_status co_tensor_slice(struct co_tensor tensor, size_t begin, size_t end, struct co_tensor *out);

// The same bytes in another shape of the same size.
co_status co_tensor_reshape(struct co_tensor tensor, const size_t *shape, size_t rank, struct co_tensor *out);

// Lends the up-to-date bytes on `backend` until `co_free(*out)`. A slice takes room and moves bytes
// for itself alone.
//
// Loans may overlap on one backend; on two, only if both read, else `CO_ERR_BUSY`. It is also
// `CO_ERR_BUSY` to need more room around a slice whose loan has given out a raw pointer, unless
// both read: acquire the larger range first.
co_status co_tensor_acquire(struct co_tensor tensor,
                            struct co_backend backend,
                            co_access access,
                            struct co_mem *out);

// Starts to bring the bytes to `backend`, and returns. Bytes on a write loan elsewhere are
// `CO_ERR_BUSY`. Those of a live import or a graph only get their room, as each loan fetches them anew.
co_status co_tensor_prefetch(struct co_tensor tensor, struct co_backend backend);

// Starts to take the bytes off `backend`, and returns. Those that have no other copy go to the host.
// Bytes on loan there, or held by a graph, are `CO_ERR_BUSY`. An import cannot leave the backend
// whose memory it is: that is `CO_ERR_UNSUPPORTED`.
co_status co_tensor_evict(struct co_tensor tensor, struct co_backend backend);

// Tells the library more about the tensor's bytes, with the bits of `co_advice`. Advice lasts for
// as long as the bytes do, and does nothing where it does not apply.
co_status co_tensor_advise(struct co_tensor tensor, uint32_t advice);

// Exports a loan on `backend`, which its deleter ends. `CO_READ` sets the read-only flag.
//
// `stream` is the consumer's; on CUDA, `CO_BLOCKING` stands for the legacy default stream. For as long
// as the export lives, library work on its bytes waits for that stream, which then waits for the work.
// On host memory, a call is done with those bytes when it returns.
co_status co_tensor_to_dlpack(struct co_tensor tensor,
                              struct co_backend backend,
                              co_access access,
                              struct co_stream stream,
                              struct DLManagedTensorVersioned **out);

// Imports host memory, or memory of the backend's device, without a copy. `stream` is the
// producer's, and is ordered as in `co_tensor_to_dlpack`. Strides that are not dense are
// `CO_ERR_UNSUPPORTED`.
//
// The import is live: the producer may use its memory whenever no loan is open, and finds the
// library's writes there when a loan or a launch has ended. A prefetch starts the next loan.
co_status co_tensor_from_dlpack(struct DLManagedTensorVersioned *managed,
                                struct co_backend backend,
                                struct co_stream stream,
                                struct co_tensor *out);

// Builds `size` bytes of code for the backend's device. `options`, which may be null, go to the
// compiler. A compile error is `CO_ERR_BUILD`, with the log as its message.
co_status co_program_new(struct co_backend backend,
                         co_language language,
                         const void *code,
                         size_t size,
                         const char *options,
                         struct co_program *out);

// Its kernels stay valid.
co_status co_program_free(struct co_program program);

// Finds a kernel by name. In CUDA C, declare it `extern "C"`.
co_status co_kernel_new(struct co_program program, const char *name, struct co_kernel *out);

// Makes a kernel of a C function, for a native backend.
co_status co_kernel_from_function(struct co_backend backend, co_native_fn function, struct co_kernel *out);

// Launches that are queued run on.
co_status co_kernel_free(struct co_kernel kernel);

// Runs a kernel with up to `CO_MAX_ARGS` arguments. Their access modes order it among other work,
// and bring tensors to its backend. A tensor whose type the kernel's parameter would misread is
// `CO_ERR_INVALID_ARGUMENT`; a loan of it is plain memory, and is not checked.
co_status co_launch(struct co_kernel kernel,
                    const struct co_grid *grid,
                    const struct co_arg *args,
                    size_t count,
                    struct co_stream stream);

// Like `co_launch`, and checks values and memory as it does tensors. `dtypes` is null, or has the
// element type of each argument, with 0 to state none. One stated for a tensor replaces its own.
co_status co_launch_typed(struct co_kernel kernel,
                          const struct co_grid *grid,
                          const struct co_arg *args,
                          const co_dtype *dtypes,
                          size_t count,
                          struct co_stream stream);

// Sets the most threads that share a copy or a native kernel, the calling one included, and the CPUs
// that the library's threads run on. A `count` of 0 means $COASTER_THREADS, or else one for each CPU.
// A `cpu_count` of 0 means $COASTER_CPUS, or else the CPUs that the process was given.
// It holds for the whole process, and may be called at any time.
co_status co_set_threads(size_t count, const uint32_t *cpus, size_t cpu_count);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* COASTER_H */
