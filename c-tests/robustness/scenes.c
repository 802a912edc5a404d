#include "dlpack_abi.h"
#include "kernels.h"
#include "scene.h"

#include <string.h>

/* LARGE is staged in several chunks, by several threads. */
enum { SMALL = 3000, LARGE = 5 * MIB + 13 };

static co_mem try_alloc(stage *on, co_backend backend, size_t size, uint32_t flags) {
  co_mem mem;
  TRY(co_alloc_with(backend, size, flags, &mem));
  return own_mem(mem);
}

static co_mem try_upload(stage *on, const void *bytes, size_t size) {
  co_mem mem = try_alloc(on, on->device->backend, size, 0);
  TRY(co_sync_in(mem, 0, bytes, size));
  return mem;
}

static co_mem try_view(stage *on, co_mem mem, size_t offset, size_t size) {
  co_mem view;
  TRY(co_mem_view(mem, offset, size, &view));
  return own_mem(view);
}

static co_stream try_stream(stage *on) {
  co_stream stream;
  TRY(co_stream_new(on->device->backend, &stream));
  return own_stream(stream);
}

static co_event try_event(stage *on, co_stream stream) {
  co_event event;
  TRY(co_event_record(stream, &event));
  return own_event(event);
}

static co_mem try_loan(stage *on, co_tensor tensor, co_backend backend, co_access access) {
  co_mem loan;
  TRY(co_tensor_acquire(tensor, backend, access, &loan));
  return own_mem(loan);
}

static void expect(stage *on, co_mem mem, const void *bytes, size_t size) {
  void *found = new_bytes(size, 0xee);
  TRY(co_sync_out(mem, 0, found, size));
  CHECK_BYTES(found, bytes, size);
}

static void expect_tensor(stage *on, co_tensor tensor, co_backend backend, const void *bytes, size_t size) {
  co_mem loan = try_loan(on, tensor, backend, CO_READ);
  expect(on, loan, bytes, size);
  TRY(co_free(loan));
}

static co_tensor try_tensor(stage *on, co_backend backend, const void *bytes, size_t size) {
  co_tensor tensor = new_tensor(size);
  co_mem loan = try_loan(on, tensor, backend, CO_DISCARD);
  TRY(co_sync_in(loan, 0, bytes, size));
  TRY(co_free(loan));
  return tensor;
}

static co_mem upload_witness(stage *on, const void *bytes, size_t size) {
  co_mem mem = try_upload(on, bytes, size);
  add_witness(on, (witness){.mem = mem, .bytes = bytes, .size = size});
  return mem;
}

static void allocation(stage *on) {
  co_backend backend = on->device->backend;
  const void *zeros = new_bytes(SMALL, 0);
  TRY(co_free(try_upload(on, noise(SMALL, 1), SMALL)));
  /* It reuses the freed bytes, and must read as zeros even if zeroing them fails at first. */
  co_mem reused = try_alloc(on, backend, SMALL, 0);
  add_witness(on, (witness){.mem = reused, .bytes = zeros, .size = SMALL});
  expect(on, try_view(on, reused, 100, 200), zeros, 200);
  foreach (uint32_t, flags, 0, CO_MEM_PINNED) {
    co_mem large = try_alloc(on, backend, 40 * MIB, flags | CO_MEM_UNINITIALIZED);
    TRY(co_sync_in(large, 0, noise(SMALL, 2), SMALL));
    expect(on, large, noise(SMALL, 2), SMALL);
    TRY(co_free(large));
    TRY(co_backend_trim(backend));
    expect(on, try_alloc(on, backend, SMALL, flags), zeros, SMALL);
  }
}

static void uploads(stage *on) {
  co_stream stream = try_stream(on);
  foreach (size_t, size, SMALL, LARGE) {
    expect(on, upload_witness(on, noise(size, 1), size), noise(size, 1), size);
    co_mem later = try_alloc(on, on->device->backend, size, 0);
    TRY(co_sync_in_async(later, 0, noise(size, 2), size, stream));
    expect(on, later, noise(size, 2), size);
  }
  TRY(co_backend_synchronize(on->device->backend));
}

static void streams(stage *on) {
  co_stream first = try_stream(on), second = try_stream(on);
  uint8_t *expected = new_copy(noise(SMALL, 1), SMALL);
  co_mem source = upload_witness(on, noise(SMALL, 1), SMALL);
  co_mem mem = try_alloc(on, on->device->backend, SMALL, 0);
  co_event start = try_event(on, first);
  TRY(co_copy(mem, 0, source, 0, SMALL, first));
  foreach (size_t, pattern_size, 1, 3, 16) {
    size_t offset = 100 * pattern_size, size = 48;
    TRY(co_fill(mem, offset, size, noise(16, 2), pattern_size, second));
    for (size_t i = 0; i < size; i++) expected[offset + i] = noise(16, 2)[i % pattern_size];
  }
  TRY(co_copy(mem, 7, mem, 0, SMALL - 7, first));
  memmove(expected + 7, expected, SMALL - 7);
  co_event end = try_event(on, first);
  TRY(co_event_is_done(end, &(bool){false}));
  TRY(co_event_elapsed(start, end, &(double){0}));
  TRY(co_event_synchronize(end));
  TRY(co_event_free(end));
  TRY(co_stream_synchronize(second));
  TRY(co_stream_free(first));
  expect(on, mem, expected, SMALL);
}

static void pieces(stage *on) {
  enum { ROW = 24, ROWS = 512, SIZE = ROW * ROWS };
  const uint8_t *bytes = noise(SIZE, 1);
  co_mem spread = try_alloc(on, on->device->backend, 2 * SIZE, 0);
  co_mem dense = try_alloc(on, on->device->backend, SIZE, 0);
  co_region scatter = {.extent = {ROW, ROWS, 1}, .dst_pitch = {2 * ROW}};
  co_region gather = {.extent = {ROW, ROWS, 1}, .src_pitch = {2 * ROW}};
  uint8_t *rows = new_bytes(SIZE, 0), *batch = new_bytes(SIZE, 0);
  TRY(co_sync_in_strided(spread, bytes, &scatter));
  TRY(co_sync_out_strided(spread, rows, &gather));
  CHECK_BYTES(rows, bytes, SIZE);
  TRY(co_copy_strided(dense, spread, &gather, try_stream(on)));
  expect(on, dense, bytes, SIZE);

  co_segment in[8], out[COUNT(in)];
  for (size_t i = 0, size = SIZE / COUNT(in); i < COUNT(in); i++) {
    in[i] = (co_segment){spread, 2 * i * size, rows + i * size, size};
    out[i] = (co_segment){spread, 2 * i * size, batch + i * size, size};
  }
  TRY(co_sync_in_batch(in, COUNT(in)));
  TRY(co_sync_out_batch(out, COUNT(out)));
  CHECK_BYTES(batch, bytes, SIZE);

  int fd = new_temp_file().fd;
  TRY(co_sync_out_file(dense, 0, fd, 0, SIZE));
  TRY(co_sync_in_file(spread, 0, fd, 0, SIZE));
  expect(on, spread, bytes, SIZE);
}

static void routes(stage *on) {
  enum { SIZE = MIB + 1 };
  co_stream stream = try_stream(on);
  co_mem source = upload_witness(on, noise(SIZE, 1), SIZE);
  foreach (co_mem, elsewhere, try_alloc(on, on->device->backend, SIZE, CO_MEM_PINNED),
           try_alloc(on, on->host, SIZE, 0), try_alloc(on, on->neighbour, SIZE, 0)) {
    co_mem back = try_alloc(on, on->device->backend, SIZE, 0);
    TRY(co_copy(elsewhere, 0, source, 0, SIZE, stream));
    TRY(co_copy(back, 0, elsewhere, 0, SIZE, stream));
    TRY(co_free(elsewhere));
    expect(on, back, noise(SIZE, 1), SIZE);
  }
}

static co_kernel try_axpy(stage *on) {
  const target *t = on->device;
  if (t->info.framework == CO_NATIVE) return new_kernels(t).axpy;
  co_program program;
  co_kernel kernel;
  TRY(co_program_new(t->backend, language_of(t), source_of(t), strlen(source_of(t)), NULL, &program));
  TRY(co_kernel_new(own_program(program), "axpy", &kernel));
  own_kernel(kernel);
  TRY(co_program_free(program));
  return kernel;
}

static void launches(stage *on) {
  co_kernel axpy = try_axpy(on);
  co_mem x = try_view(on, upload_witness(on, noise(SMALL + 1, 1), SMALL + 1), 1, SMALL);
  uint8_t *expected = new_copy(noise(SMALL, 2), SMALL);
  co_tensor y = try_tensor(on, on->host, expected, SMALL);
  foreach (co_stream, stream, try_stream(on), CO_BLOCKING) {
    TRY(LAUNCH(axpy, ITEMS(SMALL), stream, TENSOR(y, CO_READ_WRITE), MEM(x, CO_READ), VALUE(uint32_t, 3)));
    apply_axpy(expected, noise(SMALL + 1, 1) + 1, 3, SMALL);
  }
  TRY(co_kernel_free(axpy));
  expect_tensor(on, y, on->host, expected, SMALL);
}

/* Four tensors, each with its only copy on a device that has room for two. */
static void eviction(stage *on) {
  co_backend backend = on->device->backend;
  co_tensor tensors[4];
  for (size_t i = 0; i < COUNT(tensors); i++) {
    tensors[i] = try_tensor(on, backend, noise(MIB, i), MIB);
    add_witness(on, (witness){.tensor = tensors[i], .bytes = noise(MIB, i), .size = MIB});
  }
  TRY(co_tensor_evict(tensors[3], backend));
  TRY(co_tensor_prefetch(tensors[0], backend));
  expect_tensor(on, tensors[0], backend, noise(MIB, 0), MIB);
  TRY(co_free(try_alloc(on, backend, 2 * MIB, 0)));
  TRY(co_backend_synchronize(backend));
  expect_tensor(on, tensors[2], on->host, noise(MIB, 2), MIB);
}

static void free_cache(size_t needed, void *cache) {
  (void)needed;
  co_free(*(co_mem *)cache);
}

/* A full device makes room for a large block: by its callback, then among small tensors, of which one is
 * kept. */
static void making_room(stage *on) {
  enum { SIZE = MIB / 4, TENSORS = 8 };
  co_backend backend = on->device->backend;
  co_mem *cache = new_bytes(sizeof *cache, 0);
  *cache = try_alloc(on, backend, SIZE, 0);
  TRY(co_backend_on_shortage(backend, free_cache, cache));
  co_tensor tensors[TENSORS];
  for (size_t i = 0; i < TENSORS; i++) {
    tensors[i] = try_tensor(on, backend, noise(SIZE, i), SIZE);
    add_witness(on, (witness){.tensor = tensors[i], .bytes = noise(SIZE, i), .size = SIZE});
  }
  TRY(co_tensor_advise(tensors[1], CO_ADVICE_KEEP));
  for (size_t i = 0; i < TENSORS; i += 2) TRY(co_free(try_loan(on, tensors[i], backend, CO_READ_WRITE)));
  TRY(co_fill(try_alloc(on, backend, 3 * SIZE, 0), 0, 3 * SIZE, "b", 1, CO_BLOCKING));
  for (size_t i = 0; i < TENSORS; i += 3) expect_tensor(on, tensors[i], backend, noise(SIZE, i), SIZE);
}

static void call_deleter(void *holder) {
  DLManagedTensorVersioned *managed = *(DLManagedTensorVersioned **)holder;
  if (managed) managed->deleter(managed);
}

static void release_raw(void *holder) {
  co_raw *raw = holder;
  if (raw->release) raw->release(raw->owner);
}

static void raw_objects(stage *on) {
  co_backend backend = on->device->backend;
  co_framework framework = on->device->info.framework;
  co_mem mem = try_upload(on, noise(SMALL, 1), SMALL);
  void *raw;
  if (framework != CO_NATIVE) {
    co_backend same_context;
    co_stream same_stream;
    TRY(co_backend_as_raw(backend, &raw));
    TRY(co_backend_from_raw(framework, raw, &same_context));
    own_backend(same_context);
    TRY(co_stream_as_raw(try_stream(on), &raw));
    TRY(co_stream_from_raw(backend, raw, &same_stream));
    own_stream(same_stream);
    TRY((framework == CO_CUDA ? co_mem_as_cuda : co_mem_as_opencl)(mem, CO_READ_WRITE, same_stream, &raw));
  }
  co_raw *taken = new_bytes(sizeof *taken, 0);
  defer(release_raw, taken);
  TRY(co_mem_into_raw(mem, taken));
  TRY(co_mem_from_raw(backend, taken, CO_BLOCKING, &mem));
  taken->release = NULL;
  expect(on, own_mem(mem), noise(SMALL, 1), SMALL);
}

static void dlpack(stage *on) {
  co_backend backend = on->device->backend;
  co_stream stream = try_stream(on);
  co_tensor imported, original = try_tensor(on, on->host, noise(SMALL, 1), SMALL);
  DLManagedTensorVersioned **managed = new_bytes(sizeof *managed, 0);
  defer(call_deleter, managed);
  TRY(co_tensor_to_dlpack(original, backend, CO_READ, stream, managed));
  TRY(co_tensor_from_dlpack(*managed, backend, stream, &imported));
  *managed = NULL;
  expect_tensor(on, own_tensor(imported), on->host, noise(SMALL, 1), SMALL);
}

#define SCENE(function) .name = #function, .play = function
const scene scenes[] = {{SCENE(allocation)},
                        {SCENE(uploads)},
                        {SCENE(streams)},
                        {SCENE(pieces)},
                        {SCENE(routes)},
                        {SCENE(launches), .has_kernels = true},
                        {SCENE(eviction), .memory_limit = 2 * MIB + MIB / 2},
                        {SCENE(making_room), .memory_limit = 2 * MIB},
                        {SCENE(raw_objects)},
                        {SCENE(dlpack)}};
const size_t scene_count = COUNT(scenes);
