#include "dlpack_abi.h"
#include "exports.h"

#include <unistd.h>

enum { SIZE = 64 };

handle_set new_handle_set(const target *t) {
  co_backend backend = limited(t, 0)->backend;
  co_stream stream = new_stream(backend);
  co_program program = {0};
  if (t->info.framework != CO_NATIVE)
    program = new_program(t, language_of(t), source_of(t), strlen(source_of(t)), NULL);
  co_kernel ramp = program.id ? new_kernel(program, "ramp") : new_kernels(t).ramp;
  return (handle_set){{t->device.id, backend.id, new_mem(backend, SIZE).id, stream.id, new_event(stream).id,
                       new_tensor(SIZE).id, program.id, ramp.id}};
}

#define DEFINE_DISPOSER(kind, free_handle)                                                                   \
  static void dispose_##kind(void *output) { OK(free_handle(*(co_##kind *)output)); }
DEFINE_DISPOSER(backend, co_backend_free)
DEFINE_DISPOSER(mem, co_free)
DEFINE_DISPOSER(stream, co_stream_free)
DEFINE_DISPOSER(event, co_event_free)
DEFINE_DISPOSER(tensor, co_tensor_free)
DEFINE_DISPOSER(program, co_program_free)
DEFINE_DISPOSER(kernel, co_kernel_free)

static void dispose_raw(void *output) { ((co_raw *)output)->release(((co_raw *)output)->owner); }

static void dispose_export(void *output) {
  DLManagedTensorVersioned *managed = *(DLManagedTensorVersioned **)output;
  managed->deleter(managed);
}

static void never_launched(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end, (void)args;
}

// clang-format off
#define ID(kind) {HANDLE, live.ids[kind], kind}
#define FREED(kind) {HANDLE_OR_ZERO, live.ids[kind], kind}
#define ANY_STREAM FREED(STREAM)
#define IN(pointer) {POINTER, (uintptr_t)(pointer), 0}
#define KEPT(type, ...) new_copy(&(type){__VA_ARGS__}, sizeof(type))
#define OUT {OUTPUT, 0, 0}
#define NEW(kind) {OUTPUT, (uintptr_t)dispose_##kind, 0}
#define RANGE(value) {AMOUNT, value, CO_ERR_OUT_OF_RANGE}
#define BYTES {AMOUNT, SIZE, CO_ERR_OUT_OF_MEMORY}
#define LENGTH(value) {AMOUNT, value, CO_ERR_INVALID_ARGUMENT}
#define CAPACITY {ANYTHING, 8, 0}
#define ONE_OF(value) {CONSTANT, value, 0}
#define AS_GIVEN(value) {ANYTHING, (uintptr_t)(value), 0}
#define FILE_AT_START {DESCRIPTOR, fd, 0}, {AMOUNT, 0, CO_ERR_OUT_OF_RANGE}
#define ROW(name, frameworks, ...) {#name, frameworks, {__VA_ARGS__}}
// clang-format on

const export_row *new_export_table(const target *t, handle_set live) {
  bool has_driver = t->info.framework != CO_NATIVE;
  co_mem mem = {live.ids[MEMORY]};
  uint8_t *host = new_bytes(SIZE, 1);
  int fd = new_temp_file().fd;
  CHECK_EQ(write(fd, host, SIZE), SIZE);
  const size_t *shape = KEPT(size_t, SIZE);
  const co_region *region = KEPT(co_region, .extent = {4, 2, 2});
  const co_segment *segment = KEPT(co_segment, mem, 0, host, SIZE);
  const co_arg args[] = {{.mem = mem}, {.value = host, .size = 4}};
  const co_dtype dtypes[] = {0, CO_U32};
  const DLManagedTensorVersioned *managed =
      KEPT(DLManagedTensorVersioned, .version = {1, 0},
           .dl_tensor = {.data = new_bytes(1, 0), .device = {kDLCPU, 0}, .dtype = {kDLUInt, 8, 1}});

  // clang-format off
  const export_row rows[MOST_EXPORTS] = {
      ROW(co_status_name, 0, {0}),
      ROW(co_last_error, 0, {0}),
      ROW(co_version, 0, {0}),
      ROW(co_set_threads, ON_ALL, AS_GIVEN(0), AS_GIVEN(NULL), LENGTH(0)),
      ROW(co_devices, ON_ALL, ONE_OF(t->info.framework), OUT, CAPACITY, OUT),
      ROW(co_device_get_info, ON_ALL, ID(DEVICE), OUT),
      ROW(co_backend_new, ON_ALL, AS_GIVEN(KEPT(co_backend_config, .framework = CO_NATIVE)), NEW(backend)),
      ROW(co_backend_devices, ON_ALL, ID(BACKEND), OUT, CAPACITY, OUT),
      ROW(co_backend_select, ON_ALL, ID(BACKEND), RANGE(0), NEW(backend)),
      ROW(co_backend_synchronize, ON_ALL, ID(BACKEND)),
      ROW(co_backend_trim, ON_ALL, ID(BACKEND)),
      ROW(co_backend_on_shortage, ON_ALL, ID(BACKEND), AS_GIVEN(NULL), AS_GIVEN(NULL)),
      ROW(co_backend_get_stats, ON_ALL, ID(BACKEND), OUT),
      ROW(co_backend_report, ON_ALL, ID(BACKEND), OUT, CAPACITY, OUT),
      ROW(co_alloc, ON_ALL, ID(BACKEND), BYTES, NEW(mem)),
      ROW(co_alloc_with, ON_ALL, ID(BACKEND), BYTES, ONE_OF(CO_MEM_PINNED), NEW(mem)),
      ROW(co_mem_view, ON_ALL, ID(MEMORY), RANGE(8), RANGE(8), NEW(mem)),
      ROW(co_mem_get_info, ON_ALL, ID(MEMORY), OUT),
      ROW(co_mem_set_label, ON_ALL, ID(MEMORY), AS_GIVEN("label")),
      ROW(co_sync_in, ON_ALL, ID(MEMORY), RANGE(8), IN(host), RANGE(8)),
      ROW(co_sync_out, ON_ALL, ID(MEMORY), RANGE(8), OUT, RANGE(8)),
      ROW(co_sync_in_async, ON_ALL, ID(MEMORY), RANGE(8), IN(host), RANGE(8), ANY_STREAM),
      ROW(co_sync_in_batch, ON_ALL, IN(segment), LENGTH(1)),
      ROW(co_sync_out_batch, ON_ALL, IN(segment), LENGTH(1)),
      ROW(co_sync_in_strided, ON_ALL, ID(MEMORY), IN(host), IN(region)),
      ROW(co_sync_out_strided, ON_ALL, ID(MEMORY), OUT, IN(region)),
      ROW(co_sync_in_file, ON_ALL, ID(MEMORY), RANGE(8), FILE_AT_START, RANGE(8)),
      ROW(co_sync_out_file, ON_ALL, ID(MEMORY), RANGE(8), FILE_AT_START, RANGE(8)),
      ROW(co_copy, ON_ALL, ID(MEMORY), RANGE(8), ID(MEMORY), RANGE(16), RANGE(8), ANY_STREAM),
      ROW(co_copy_strided, ON_ALL, ID(MEMORY), ID(MEMORY), IN(region), ANY_STREAM),
      ROW(co_fill, ON_ALL, ID(MEMORY), RANGE(8), RANGE(8), IN(host), LENGTH(1), ANY_STREAM),
      ROW(co_stream_new, ON_ALL, ID(BACKEND), NEW(stream)),
      ROW(co_stream_synchronize, ON_ALL, ID(STREAM)),
      ROW(co_event_record, ON_ALL, ID(STREAM), NEW(event)),
      ROW(co_event_is_done, ON_ALL, ID(EVENT), OUT),
      ROW(co_event_synchronize, ON_ALL, ID(EVENT)),
      ROW(co_event_elapsed, ON_ALL, ID(EVENT), ID(EVENT), OUT),
      ROW(co_mem_as_native, ON_NATIVE, ID(MEMORY), ONE_OF(CO_READ), OUT),
      ROW(co_mem_as_cuda, ON_CUDA, ID(MEMORY), ONE_OF(CO_READ), ANY_STREAM, OUT),
      ROW(co_mem_as_opencl, ON_OPENCL, ID(MEMORY), ONE_OF(CO_READ), ANY_STREAM, OUT),
      ROW(co_mem_into_raw, ON_ALL, {HANDLE, new_mem(t->backend, SIZE).id, MEMORY}, NEW(raw)),
      ROW(co_mem_from_raw, ON_ALL, ID(BACKEND), IN(KEPT(co_raw, .framework = CO_NATIVE, .data = host, .size = SIZE)),
          ANY_STREAM, NEW(mem)),
      ROW(co_stream_as_raw, ON_DRIVERS, ID(STREAM), OUT),
      ROW(co_stream_from_raw, ON_DRIVERS, ID(BACKEND),
          {t->info.framework == CO_OPENCL ? POINTER : ANYTHING, has_driver ? (uintptr_t)new_foreign_stream(t) : 0, 0},
          NEW(stream)),
      ROW(co_backend_as_raw, ON_DRIVERS, ID(BACKEND), OUT),
      ROW(co_backend_from_raw, ON_DRIVERS, ONE_OF(t->info.framework), IN(has_driver ? raw_context(t) : NULL),
          NEW(backend)),
      ROW(co_tensor_new, ON_ALL, ONE_OF(CO_U8), IN(shape), LENGTH(1), NEW(tensor)),
      ROW(co_tensor_get_info, ON_ALL, ID(TENSOR), OUT),
      ROW(co_tensor_slice, ON_ALL, ID(TENSOR), RANGE(8), RANGE(16), NEW(tensor)),
      ROW(co_tensor_reshape, ON_ALL, ID(TENSOR), IN(shape), LENGTH(1), NEW(tensor)),
      ROW(co_tensor_acquire, ON_ALL, ID(TENSOR), ID(BACKEND), ONE_OF(CO_READ), NEW(mem)),
      ROW(co_tensor_prefetch, ON_ALL, ID(TENSOR), ID(BACKEND)),
      ROW(co_tensor_evict, ON_ALL, ID(TENSOR), ID(BACKEND)),
      ROW(co_tensor_advise, ON_ALL, ID(TENSOR), ONE_OF(CO_ADVICE_EXCLUSIVE)),
      ROW(co_tensor_to_dlpack, ON_ALL, ID(TENSOR), ID(BACKEND), ONE_OF(CO_READ), ANY_STREAM, NEW(export)),
      ROW(co_tensor_from_dlpack, ON_ALL, IN(managed), ID(BACKEND), ANY_STREAM, NEW(tensor)),
      ROW(co_program_new, ON_DRIVERS, ID(BACKEND), ONE_OF(language_of(t)), IN(source_of(t)),
          LENGTH(strlen(source_of(t))), AS_GIVEN(NULL), NEW(program)),
      ROW(co_kernel_new, ON_DRIVERS, ID(PROGRAM), IN("ramp"), NEW(kernel)),
      ROW(co_kernel_from_function, ON_NATIVE, ID(BACKEND), IN(never_launched), NEW(kernel)),
      ROW(co_launch, ON_ALL, ID(KERNEL), IN(KEPT(co_grid, .global = {SIZE})), IN(new_copy(args, sizeof args)),
          LENGTH(2), ANY_STREAM),
      ROW(co_launch_typed, ON_ALL, ID(KERNEL), IN(KEPT(co_grid, .global = {SIZE})), IN(new_copy(args, sizeof args)),
          AS_GIVEN(new_copy(dtypes, sizeof dtypes)), LENGTH(2), ANY_STREAM),
      ROW(co_backend_free, ON_ALL, FREED(BACKEND)),
      ROW(co_free, ON_ALL, FREED(MEMORY)),
      ROW(co_stream_free, ON_ALL, FREED(STREAM)),
      ROW(co_event_free, ON_ALL, FREED(EVENT)),
      ROW(co_tensor_free, ON_ALL, FREED(TENSOR)),
      ROW(co_program_free, ON_DRIVERS, FREED(PROGRAM)),
      ROW(co_kernel_free, ON_ALL, FREED(KERNEL)),
  };
  // clang-format on
  return new_copy(rows, sizeof rows);
}
