/* A CUDA device that is shared with another allocator, or has no memory left. These tests take all of it. */
#include "crowd.h"

#include <fake_cuda.h>

static void free_most_of_the_device(const target *t, const void *size_at) {
  size_t total = free_device_bytes(t) / 4 * 3, size = MIN(*(const size_t *)size_at, total);
  batch *blocks = new_batch(t, 0, total, size, size);
  allocate_batch(blocks);
  co_stream stream = new_stream(t->backend);
  for (size_t i = 0; i < blocks->count; i++) OK(co_fill(blocks->blocks[i], 0, KIB, "f", 1, stream));
  OK(co_stream_synchronize(stream));
  free_batch(blocks);
  note("blocks of %zu MiB", size / MIB);
  new_foreign_buffer(t, total);
}

TEST_LARGE(ON_CUDA, full_device_of_freed_memory_serves_the_driver_at_once) {
  foreach (size_t, size, SIZE_MAX, GIB, 64 * MIB, 12 * MIB)
    run_on_new_backend(free_most_of_the_device, t, &size);
}

/* A real GPU needs hundreds of MiB for a kernel's local arrays. */
static size_t room_for_tests(void) { return fake_cuda_find() ? 256 * MIB : 1536 * MIB; }

static void fill_with_freed_memory(const target *t) {
  teach_pool(new_batch(t, 0, room_for_tests() / 8 * 7, 16 * MIB, 16 * MIB));
}

static void fill_with_tensors(const target *t) {
  for (size_t filled = 0; filled < room_for_tests() / 8 * 7; filled += 16 * MIB)
    use_tensor(new_tensor(16 * MIB), t, CO_DISCARD);
}

enum { MATRIX = 32 * MIB };

/* What is made before the device fills up. */
typedef struct setup {
  const target *t;
  co_mem matrix;
  co_kernel kernel;
} setup;

static void make_streams(const setup *self) {
  for (int i = 0; i < 200; i++) OK(co_fill(self->matrix, i, 1, "s", 1, new_stream(self->t->backend)));
  CHECK_MEM_FILLED(self->matrix, 0, 's', 200);
}

static void record_events(const setup *self) {
  co_stream stream = new_stream(self->t->backend);
  for (int i = 0; i < 1000; i++) OK(co_event_synchronize(new_event(stream)));
}

static void load_module(const setup *self) {
  uint8_t expected[KIB];
  apply_ramp(expected, 5, KIB);
  OK(LAUNCH(new_kernels(self->t).ramp, ITEMS(KIB), CO_BLOCKING, MEM(self->matrix, CO_READ_WRITE),
            VALUE(uint32_t, 5)));
  CHECK_MEM(self->matrix, 0, expected, KIB);
}

static void copy_with_overlap(const setup *self) {
  OK(co_copy(self->matrix, 1, self->matrix, 0, MATRIX - 1, CO_BLOCKING));
  CHECK_MEM(self->matrix, 1, noise(MATRIX, 1), MATRIX - 1);
}

static void shift_rows(const setup *self, size_t width) {
  co_region region = {.extent = {width, MIN(MATRIX / 2 / width, 64 * KIB), 1},
                      .dst_offset = width / 2,
                      .dst_pitch = {2 * width},
                      .src_pitch = {2 * width}};
  uint8_t *expected = new_copy(noise(MATRIX, 1), MATRIX);
  apply_region(expected, expected, &region);
  OK(co_copy_strided(self->matrix, self->matrix, &region, CO_BLOCKING));
  CHECK_MEM(self->matrix, 0, expected, MATRIX);
}

static void shift_wide_rows(const setup *self) { shift_rows(self, 4 * KIB); }
static void shift_narrow_rows(const setup *self) { shift_rows(self, 8); }

/* Each thread passes a word through a local array. Its index is not constant, so the array takes memory. */
static const char local_array_ptx[] = ".version 7.0\n.target sm_50\n.address_size 64\n"
                                      ".visible .entry through_local(.param .u64 words) {\n"
                                      "  .local .align 4 .b8 array[%zu];\n"
                                      "  .reg .b64 base, start, to, from;\n"
                                      "  .reg .b32 word, first, second;\n"
                                      "  ld.param.u64 base, [words];\n"
                                      "  ld.global.u32 first, [base];\n"
                                      "  ld.global.u32 second, [base+4];\n"
                                      "  ld.global.u32 word, [base+8];\n"
                                      "  mov.u64 start, array;\n"
                                      "  mad.wide.u32 to, first, 4, start;\n"
                                      "  mad.wide.u32 from, second, 4, start;\n"
                                      "  st.local.u32 [to], word;\n"
                                      "  ld.local.u32 word, [from];\n"
                                      "  st.global.u32 [base+12], word;\n"
                                      "  ret;\n"
                                      "}\n";

static void through_local(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end;
  uint32_t *words = args[0];
  words[3] = words[2];
}

/* A driver keeps the local memory of earlier launches, so each kernel asks for more than the one before. */
static co_kernel new_kernel_with_local_array(const target *t) {
  static size_t array_bytes = 2 * KIB;
  const fake_cuda *fake = fake_cuda_find();
  if (fake) fake->define_kernel("through_local", through_local, (size_t[]){FAKE_CUDA_POINTER}, 1);
  const char *source = new_text(local_array_ptx, array_bytes);
  array_bytes += 256;
  return new_kernel(new_program(t, CO_CUDA_BINARY, source, strlen(source), NULL), "through_local");
}

static void launch_with_local_array(const setup *self) {
  const uint32_t words[] = {300, 300, 77, 0};
  OK(co_sync_in(self->matrix, 0, words, sizeof words));
  OK(LAUNCH(self->kernel, ITEMS(1), CO_BLOCKING, MEM(self->matrix, CO_READ_WRITE)));
  CHECK_MEM(self->matrix, 12, &words[2], 4);
}

typedef struct situation {
  void (*fill)(const target *);
  void (*work)(const setup *);
} situation;

static void work_on_a_full_device(const target *t, const void *argument) {
  const situation *chosen = argument;
  setup made = {.t = t, .matrix = new_mem_holding(t->backend, noise(MATRIX, 1), MATRIX)};
  if (chosen->work == launch_with_local_array) made.kernel = new_kernel_with_local_array(t);
  bool has_tensors = chosen->fill == fill_with_tensors;
  co_tensor witness = has_tensors ? new_tensor_holding(t->backend, noise(MIB, 2), MIB) : (co_tensor){0};
  leave_only(t, room_for_tests());
  chosen->fill(t);
  take_all_device_memory(t);
  chosen->work(&made);
  if (has_tensors) CHECK_TENSOR(witness, new_host()->backend, noise(MIB, 2));
}

#define MAKES_ROOM_TO(work)                                                                                  \
  TEST_ON(ON_CUDA, full_device_of_freed_memory_can_##work) {                                                 \
    if (options.light) SKIP("light mode");                                                                   \
    work_on_a_full_device(t, &(situation){fill_with_freed_memory, work});                                    \
  }                                                                                                          \
  TEST_ON(ON_CUDA, full_device_of_tensors_can_##work) {                                                      \
    if (options.light) SKIP("light mode");                                                                   \
    work_on_a_full_device(t, &(situation){fill_with_tensors, work});                                         \
  }
MAKES_ROOM_TO(make_streams)
MAKES_ROOM_TO(record_events)
MAKES_ROOM_TO(load_module)
MAKES_ROOM_TO(launch_with_local_array)
MAKES_ROOM_TO(copy_with_overlap)
MAKES_ROOM_TO(shift_wide_rows)
MAKES_ROOM_TO(shift_narrow_rows)

enum { ROOM = 512 * MIB };

static void make_requests(const target *t, const void *plain_every) {
  /* The staging and the queues that eviction uses are made while there is room. */
  CHECK_TENSOR(new_tensor_holding(t->backend, noise(4 * MIB, 1), 4 * MIB), t->backend, noise(4 * MIB, 1));
  leave_only(t, ROOM);
  const crowd *tensors = new_crowd(t, 2 * ROOM, 4 * MIB, *(const size_t *)plain_every);
  check_hopeless_request(tensors, 2 * ROOM);
  check_modest_eviction(tensors, ROOM / 8);
  check_crowd(tensors);
}

TEST_ON(ON_CUDA, full_device_evicts_only_what_a_request_needs) {
  if (options.light) SKIP("light mode");
  foreach (size_t, plain_every, 0, 50) run_on_new_backend(make_requests, t, &plain_every);
}

/* Another allocator's cache. */
typedef struct cache {
  const target *t;
  void *buffer;
  size_t releases;
} cache;

static void free_cache(void *argument) {
  cache *self = argument;
  CUDA_OK(self->t, CU(cuMemFree_v2)(self->buffer));
  self->buffer = NULL;
}

static void release_cache(size_t needed, void *user) {
  (void)needed;
  ((cache *)user)->releases++;
  run_guarded(free_cache, user);
}

static cache *new_cache(const target *t, size_t size) {
  OK(co_backend_trim(t->backend)); /* earlier tests may have left memory on its way to the driver */
  cache *self = new_copy(&(cache){.t = t}, sizeof *self);
  CUDA_OK(t, CU(cuMemAlloc_v2)(&self->buffer, size));
  defer(free_cache, self);
  OK(co_backend_on_shortage(t->backend, release_cache, self));
  return self;
}

TEST_ON(ON_CUDA, full_device_gets_room_from_another_allocator_before_it_evicts) {
  if (options.light) SKIP("light mode");
  new_tensor_holding(t->backend, noise(64 * MIB, 1), 64 * MIB);
  const cache *other = new_cache(t, 128 * MIB);
  take_all_device_memory(t);
  CHECK_MEM_FILLED(new_mem(t->backend, 32 * MIB), 0, 0, 32 * MIB);
  CHECK_EQ(other->releases, 1);
  CHECK_EQ(settled_stats(t).evicted_bytes, 0);
}

TEST_ON(ON_CUDA, full_device_gets_room_from_another_allocator_for_the_driver) {
  if (options.light) SKIP("light mode");
  setup made = {.t = t, .matrix = new_mem(t->backend, KIB)};
  const cache *other = new_cache(t, 512 * MIB);
  take_all_device_memory(t);
  make_streams(&made);
  load_module(&made);
  CHECK_LE(other->releases, 1);
}
