/* Results must be as if calls ran in order. The earlier call is always on a delayed stream, so a later one
 * that fails to wait overtakes it. */
#include "suite.h"

#include <unistd.h>

enum { SIZE = 32 * 1024 };

typedef struct scene {
  const target *t;
  kernels k;
  co_mem mem;      /* what the two calls share; it starts with noise(SIZE, 1) */
  co_mem spare;    /* zeros */
  co_mem ones;     /* 0x01 throughout */
  co_stream other; /* for the later call */
} scene;

/* A reader copies the shared memory to `seen`; a writer makes it 0x01 throughout. */
typedef void reader(const scene *s, uint8_t *seen);
typedef void writer(const scene *s);
static const co_region whole = {.extent = {SIZE / 4, 2, 2}};

static void read_by_sync(const scene *s, uint8_t *seen) { OK(co_sync_out(s->mem, 0, seen, SIZE)); }
static void read_by_batch(const scene *s, uint8_t *seen) {
  OK(co_sync_out_batch((co_segment[]){{s->mem, 0, seen, 9}, {s->mem, 9, seen + 9, SIZE - 9}}, 2));
}
static void read_by_region(const scene *s, uint8_t *seen) { OK(co_sync_out_strided(s->mem, seen, &whole)); }
static void read_by_file(const scene *s, uint8_t *seen) {
  int fd = new_temp_file().fd;
  OK(co_sync_out_file(s->mem, 0, fd, 0, SIZE));
  CHECK_EQ(pread(fd, seen, SIZE, 0), SIZE);
}
static void read_by_copy(const scene *s, uint8_t *seen) {
  OK(co_copy(s->spare, 0, new_view(s->mem, 0, SIZE), 0, SIZE, s->other));
  OK(co_sync_out(s->spare, 0, seen, SIZE));
}
static void read_by_kernel(const scene *s, uint8_t *seen) {
  OK(LAUNCH(s->k.axpy, ITEMS(SIZE), s->other, MEM(s->spare, CO_READ_WRITE), MEM(s->mem, CO_READ),
            VALUE(uint32_t, 0)));
  OK(co_sync_out(s->spare, 0, seen, SIZE));
}
static void read_raw(const scene *s, uint8_t *seen) {
  void *raw = raw_memory(s->t, s->mem, CO_READ, s->other);
  if (s->t->info.framework == CO_NATIVE)
    memcpy(seen, raw, SIZE);
  else
    foreign_read(s->t, raw_stream(s->other), raw, 0, seen, SIZE);
}

static void write_by_sync(const scene *s) { OK(co_sync_in(s->mem, 0, new_bytes(SIZE, 1), SIZE)); }
static void write_async(const scene *s) {
  OK(co_sync_in_async(s->mem, 0, new_bytes(SIZE, 1), SIZE, s->other));
}
static void write_by_batch(const scene *s) {
  uint8_t *ones = new_bytes(SIZE, 1);
  OK(co_sync_in_batch((co_segment[]){{s->mem, 0, ones, 9}, {s->mem, 9, ones, SIZE - 9}}, 2));
}
static void write_by_file(const scene *s) {
  int fd = new_temp_file().fd;
  CHECK_EQ(write(fd, new_bytes(SIZE, 1), SIZE), SIZE);
  OK(co_sync_in_file(s->mem, 0, fd, 0, SIZE));
}
static void write_by_region(const scene *s) { OK(co_copy_strided(s->mem, s->ones, &whole, s->other)); }
static void write_by_fill(const scene *s) {
  OK(co_fill(new_view(s->mem, 0, SIZE), 0, SIZE, "\1", 1, s->other));
}
static void write_by_kernel(const scene *s) {
  OK(LAUNCH(s->k.axpy, ITEMS(SIZE), s->other, MEM(s->mem, CO_READ_WRITE), MEM(s->ones, CO_READ),
            VALUE(uint32_t, 0)));
}
static void write_raw(const scene *s) {
  void *raw = raw_memory(s->t, s->mem, CO_DISCARD, s->other);
  if (s->t->info.framework == CO_NATIVE)
    memset(raw, 1, SIZE);
  else
    foreign_queue_fill(s->t, raw_stream(s->other), raw, 1, SIZE);
}

static reader *const readers[] = {read_by_sync, read_by_batch,  read_by_region, read_by_file,
                                  read_by_copy, read_by_kernel, read_raw};
static writer *const writers[] = {write_by_sync,   write_async,   write_by_batch,  write_by_file,
                                  write_by_region, write_by_fill, write_by_kernel, write_raw};

static scene new_scene(const target *t, kernels k) {
  return (scene){t,
                 k,
                 new_mem_holding(t->backend, noise(SIZE, 1), SIZE),
                 new_mem(t->backend, SIZE),
                 new_mem_holding(t->backend, new_bytes(SIZE, 1), SIZE),
                 new_stream(t->backend)};
}

TEST(every_read_waits_for_an_earlier_write) {
  kernels k = new_kernels(t);
  for (size_t i = 0; i < COUNT(readers); i++) {
    note("reader %zu", i);
    scene s = new_scene(t, k);
    uint8_t *seen = new_bytes(SIZE, 0);
    OK(co_fill(s.mem, 0, SIZE, "w", 1, new_delayed_stream(t)));
    readers[i](&s, seen);
    CHECK_FILLED(seen, 'w', SIZE);
  }
}

TEST(every_write_waits_for_earlier_reads_and_writes) {
  kernels k = new_kernels(t);
  for (size_t i = 0; i < COUNT(writers); i++)
    foreach (bool, earlier_reads, true, false) {
      note("writer %zu after a %s", i, earlier_reads ? "read" : "write");
      scene s = new_scene(t, k);
      co_stream delayed = new_delayed_stream(t);
      if (earlier_reads)
        OK(co_copy(s.spare, 0, s.mem, 0, SIZE, delayed));
      else
        OK(co_fill(s.mem, 100, 100, "w", 1, delayed));
      writers[i](&s);
      OK(co_stream_synchronize(s.other));
      OK(co_stream_synchronize(delayed));
      CHECK_MEM_FILLED(s.mem, 0, 1, SIZE);
      if (earlier_reads) CHECK_MEM(s.spare, 0, noise(SIZE, 1), SIZE);
    }
}

TEST(write_waits_for_every_earlier_reader) {
  co_mem source = new_mem_holding(t->backend, noise(SIZE, 1), SIZE), copies[5];
  for (size_t i = 0; i < COUNT(copies); i++) copies[i] = new_mem(t->backend, SIZE);
  for (size_t i = 0; i < COUNT(copies); i++)
    OK(co_copy(copies[i], 0, source, i * 100, SIZE / 2,
               i == 1 ? new_delayed_stream(t) : new_stream(t->backend)));
  OK(co_fill(source, 0, SIZE, "w", 1, new_stream(t->backend)));
  CHECK_MEM_FILLED(source, 0, 'w', SIZE);
  for (size_t i = 0; i < COUNT(copies); i++) CHECK_MEM(copies[i], 0, noise(SIZE, 1) + i * 100, SIZE / 2);
}

TEST(write_to_a_part_leaves_other_readers_remembered) {
  co_mem source = new_mem_holding(t->backend, noise(SIZE, 1), SIZE), copies[8];
  for (size_t i = 0; i < COUNT(copies); i++) copies[i] = new_mem(t->backend, SIZE);
  for (size_t i = 0; i < COUNT(copies); i++)
    OK(co_copy(copies[i], 0, source, 0, i % 2 ? SIZE : KIB, new_delayed_stream(t)));
  OK(co_fill(source, 0, KIB, "h", 1, new_stream(t->backend)));
  OK(co_sync_in(source, KIB, noise(SIZE, 2), SIZE - KIB));
  for (size_t i = 0; i < COUNT(copies); i++) CHECK_MEM(copies[i], 0, noise(SIZE, 1), i % 2 ? SIZE : KIB);
}

TEST(one_shared_byte_is_a_conflict) {
  co_mem mem = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
  OK(co_fill(new_view(mem, 0, 1001), 0, 1001, "a", 1, new_delayed_stream(t)));
  OK(co_fill(mem, 2000, 1000, "c", 1, new_stream(t->backend)));
  OK(co_fill(new_view(mem, 1000, 1001), 0, 1001, "b", 1, new_stream(t->backend)));
  CHECK_MEM_FILLED(mem, 1000, 'b', 1001);
  CHECK_MEM_FILLED(mem, 0, 'a', 1000);
  CHECK_MEM_FILLED(mem, 1000, 'b', 1001);
}

TEST(zeroing_on_a_delayed_stream_precedes_other_streams) {
  dirty_pool(t, SIZE, 0);
  co_mem mem = new_mem(t->backend, SIZE);
  OK(co_fill(mem, 0, 16, "a", 1, new_delayed_stream(t)));
  OK(co_fill(mem, 1000, 16, "b", 1, new_stream(t->backend)));
  CHECK_MEM_FILLED(mem, 2000, 0, SIZE - 2000);
  OK(co_backend_synchronize(t->backend));
  CHECK_MEM_FILLED(mem, 1000, 'b', 16);
}

TEST_PAIR(order_holds_across_backends) {
  foreach (place, where, ANY_PLACE) {
    note("through %s memory", place_name(where));
    co_mem first = new_mem(t->backend, SIZE), last = new_mem(t->backend, SIZE);
    co_mem middle = new_placed(u, where, noise(SIZE, 1), SIZE);
    co_stream there = new_stream(u->backend), back = new_stream(t->backend);
    OK(co_fill(first, 0, SIZE, "1", 1, new_delayed_stream(t)));
    OK(co_copy(middle, 0, first, 0, SIZE, there));
    OK(co_fill(first, 0, SIZE, "2", 1, back));
    delay_stream(t, back);
    OK(co_copy(last, 0, middle, 0, SIZE, back));
    OK(co_fill(middle, 0, SIZE, "3", 1, there));
    CHECK_MEM_FILLED(middle, 0, '3', SIZE);
    CHECK_MEM_FILLED(last, 0, '1', SIZE);
    CHECK_MEM_FILLED(first, 0, '2', SIZE);
  }
}

TEST(double_buffered_pipeline_needs_no_explicit_wait) {
  enum { ROUNDS = 12 };
  kernels k = new_kernels(t);
  co_mem input = new_placed(t, PINNED, noise(ROUNDS * SIZE, 1), ROUNDS * SIZE);
  co_mem output = new_mem_with(t->backend, ROUNDS * SIZE, CO_MEM_PINNED);
  co_mem buffers[] = {new_mem(t->backend, SIZE), new_mem(t->backend, SIZE)};
  co_stream upload = new_stream(t->backend), compute = new_stream(t->backend),
            download = new_delayed_stream(t);
  for (size_t i = 0; i < ROUNDS; i++) {
    co_mem buffer = buffers[i % 2];
    OK(co_copy(buffer, 0, input, i * SIZE, SIZE, upload));
    OK(LAUNCH(k.axpy, ITEMS(SIZE), compute, MEM(buffer, CO_READ_WRITE), MEM(buffer, CO_READ),
              VALUE(uint32_t, 2)));
    OK(co_copy(output, i * SIZE, buffer, 0, SIZE, download));
  }
  uint8_t *expected = new_copy(noise(ROUNDS * SIZE, 1), ROUNDS * SIZE);
  apply_axpy(expected, expected, 2, ROUNDS * SIZE);
  void *result;
  OK(co_mem_as_native(output, CO_READ, &result));
  CHECK_BYTES(result, expected, ROUNDS * SIZE);
}
