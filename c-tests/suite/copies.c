/* co_copy and co_fill. */
#include "graph.h"
#include "suite.h"

typedef struct route {
  const target *from, *to;
  place source, destination;
  size_t size;
} route;

static void check_route(void *argument) {
  const route *r = argument;
  size_t room = r->size + 300;
  co_mem src = new_placed(r->from, r->source, noise(room, 1), room);
  co_mem dst = new_placed(r->to, r->destination, noise(room, 2), room);
  uint8_t *expected = new_copy(noise(room, 2), room);
  co_stream streams[] = {CO_BLOCKING, new_stream(r->from->backend), new_stream(r->to->backend)};
  for (size_t i = 0; i < COUNT(streams); i++) {
    note("%s to %s, %zu bytes, stream %zu", place_name(r->source), place_name(r->destination), r->size, i);
    size_t dst_offset = (size_t[]){256, 3, 0}[i], src_offset = (size_t[]){0, 130, 7}[i];
    OK(co_copy(dst, dst_offset, src, src_offset, r->size, streams[i]));
    memcpy(expected + dst_offset, noise(room, 1) + src_offset, r->size);
    CHECK_MEM(dst, 0, expected, room);
  }
  CHECK_MEM(src, 0, noise(room, 1), room);
}

TEST_PAIR(copy_between_every_kind_of_memory) {
  foreach (place, source, ANY_PLACE)
    foreach (place, destination, ANY_PLACE)
      foreach (size_t, size, 5, scaled(MIB + 77, 9001))
        run_scoped(check_route, &(route){t, u, source, destination, size});
}

static void check_large_copy(const target *from, const target *to) {
  size_t size =
      scaled(from->info.type == CO_DEVICE_GPU && to->info.type == CO_DEVICE_GPU ? 140 * MIB : 20 * MIB, MIB) +
      5;
  co_mem src = new_mem_holding(from->backend, noise(size + 1, 1), size + 1), dst = new_mem(to->backend, size);
  OK(co_copy(dst, 0, src, 1, size, new_stream(to->backend)));
  OK(co_fill(src, 0, size, "x", 1, new_stream(from->backend)));
  CHECK_MEM(dst, 0, noise(size + 1, 1) + 1, size);
}

TEST_PAIR(copy_of_many_chunks) { check_large_copy(t, u); }

static void copy_between_cuda_and_opencl(void *opencl_name) {
  target cuda = find_target("cuda"), opencl = find_target(opencl_name);
  check_large_copy(&cuda, &opencl);
  check_large_copy(&opencl, &cuda);
}

CHILD(copy_both_ways) { return run_guarded(copy_between_cuda_and_opencl, (void *)device) != PASSED; }

TEST_ON(ON_OPENCL, copy_to_cuda_works_with_the_direct_route_off) {
  if (!strstr(t->info.platform_name, "NVIDIA")) SKIP("only NVIDIA's OpenCL has a direct route");
  child_result child = run_child("copy_both_ways", t, (const char *[]){"COASTER_INTEROP=Off", NULL});
  if (child.status != 0) FAIL("status %d: %s%s", child.status, child.out, child.err);
}

TEST(overlapping_copy_acts_as_memmove) {
  foreach (place, where, ANY_PLACE) {
    size_t room = scaled(where == ON_DEVICE ? 9 * MIB : 3 * MIB, 40 * KIB);
    uint8_t *expected = new_copy(noise(room, 1), room);
    co_mem mem = new_placed(t, where, expected, room);
    co_stream stream = new_stream(t->backend);
    foreach (size_t, shift, 0, 1, 4097, room / 2 - 1) {
      note("%s memory, shift %zu", place_name(where), shift);
      size_t size = room - shift;
      OK(co_copy(mem, shift, mem, 0, size, stream));
      memmove(expected + shift, expected, size);
      OK(co_copy(new_view(mem, 0, size), 0, new_view(mem, shift / 2, size), shift / 4, size - shift / 4,
                 CO_BLOCKING));
      memmove(expected, expected + shift / 2 + shift / 4, size - shift / 4);
      CHECK_MEM(mem, 0, expected, room);
    }
  }
}

TEST(copy_out_of_range_changes_nothing) {
  co_mem src = new_mem_holding(t->backend, noise(100, 1), 100), dst = new_mem(t->backend, 60);
  FAILS(CO_ERR_OUT_OF_RANGE, co_copy(dst, 0, src, 0, 61, CO_BLOCKING));
  SAYS_NUMBER(61);
  FAILS(CO_ERR_OUT_OF_RANGE, co_copy(dst, 0, src, 41, 60, CO_BLOCKING));
  SAYS_NUMBER(41);
  CHECK_MEM_FILLED(dst, 0, 0, 60);
}

TEST_PAIR(stream_must_be_on_an_operands_device) {
  co_mem a = new_mem_holding(t->backend, "abcd", 4), b = new_mem(t->backend, 4);
  co_stream stream = new_stream(u->backend);
  co_status expected = t->device.id == u->device.id ? CO_OK : CO_ERR_WRONG_BACKEND;
  FAILS(expected, co_fill(b, 0, 1, "a", 1, stream));
  FAILS(expected, co_sync_in_async(b, 1, "b", 1, stream));
  FAILS(expected, co_copy(b, 2, a, 2, 1, stream));
  FAILS(expected,
        co_copy_strided(b, a, &(co_region){.extent = {1, 1, 1}, .dst_offset = 3, .src_offset = 3}, stream));
  CHECK_MEM(b, 0, expected == CO_OK ? "abcd" : "\0\0\0", 4);
}

TEST(fill_takes_any_pattern_at_any_offset) {
  size_t room = scaled(300 * KIB, 12 * KIB);
  foreach (place, where, ANY_PLACE) {
    uint8_t *expected = new_copy(noise(room, 1), room), *pattern = new_bytes(room, 0);
    co_mem mem = new_placed(t, where, expected, room);
    co_stream stream = new_stream(t->backend);
    foreach (size_t, pattern_size, 1, 2, 3, 4, 8, 12, 16, 128, 129, 256, 1000, room / 2 - 300)
      foreach (size_t, offset, 0, 1, 6, 256) {
        note("%s memory, pattern of %zu at offset %zu", place_name(where), pattern_size, offset);
        size_t size = offset == 6 ? pattern_size : (room - 300) / pattern_size * pattern_size;
        memcpy(pattern, noise(pattern_size, offset + pattern_size), pattern_size);
        OK(co_fill(mem, offset, size, pattern, pattern_size, offset % 2 ? CO_BLOCKING : stream));
        apply_fill(expected + offset, size, pattern, pattern_size);
        memset(pattern, 0, pattern_size);
        CHECK_MEM(mem, 0, expected, room);
      }
  }
}

TEST(fill_of_many_megabytes_keeps_its_phase) {
  size_t size = scaled(7 * 3 * MIB, 7 * 9 * KIB);
  uint8_t *expected = new_bytes(size, 0);
  co_mem view = new_view(new_mem(t->backend, size + 2), 2, size);
  foreach (size_t, pattern_size, 4, 7) {
    OK(co_fill(view, 0, size, "pattern", pattern_size, CO_BLOCKING));
    apply_fill(expected, size, (const uint8_t *)"pattern", pattern_size);
    CHECK_MEM(view, 0, expected, size);
  }
}

TEST(fill_refuses_a_pattern_that_does_not_fit) {
  co_mem mem = new_mem(t->backend, 100);
  FAILS(CO_ERR_INVALID_ARGUMENT, co_fill(mem, 0, 10, "abc", 0, CO_BLOCKING));
  FAILS(CO_ERR_INVALID_ARGUMENT, co_fill(mem, 0, 50, "pattern", 7, CO_BLOCKING));
  foreach (size_t, number, 50, 7) SAYS_NUMBER(number);
  CHECK_MEM_FILLED(mem, 0, 0, 100);
}

TEST(read_only_memory_refuses_every_write) {
  co_mem source = new_mem(t->backend, 64);
  co_mem loan = new_loan(new_tensor_holding(t->backend, noise(64, 1), 64), t->backend, CO_READ);
  co_mem adopted = new_adopted(t->backend, (void *)noise(64, 1), 64, CO_MEM_READ_ONLY);
  co_region region = {.extent = {4, 2, 1}};
  temp_file file = new_temp_file();
  OK(co_sync_out_file(source, 0, file.fd, 0, 64));
  foreach (co_mem, mem, loan, adopted, new_view(loan, 0, 64)) {
    CHECK(info_of(mem).flags & CO_MEM_READ_ONLY);
    FAILS(CO_ERR_READ_ONLY, co_sync_in(mem, 0, "x", 1));
    FAILS(CO_ERR_READ_ONLY, co_sync_in_async(mem, 0, "x", 1, CO_BLOCKING));
    FAILS(CO_ERR_READ_ONLY, co_sync_in_batch(&(co_segment){mem, 0, "x", 1}, 1));
    FAILS(CO_ERR_READ_ONLY, co_sync_in_strided(mem, "12345678", &region));
    FAILS(CO_ERR_READ_ONLY, co_sync_in_file(mem, 0, file.fd, 0, 8));
    FAILS(CO_ERR_READ_ONLY, co_copy(mem, 0, source, 0, 8, CO_BLOCKING));
    FAILS(CO_ERR_READ_ONLY, co_copy_strided(mem, source, &region, CO_BLOCKING));
    FAILS(CO_ERR_READ_ONLY, co_fill(mem, 0, 8, "x", 1, CO_BLOCKING));
    CHECK_MEM(mem, 0, noise(64, 1), 64);
  }
  void *pointer;
  foreach (co_access, access, CO_READ_WRITE, CO_DISCARD)
    FAILS(CO_ERR_READ_ONLY, co_mem_as_native(adopted, access, &pointer));
}

TEST_PAIR(graph_records_a_copy_between_two_cuda_devices) {
  enum { SIZE = 1000 };
  if (t->info.framework != CO_CUDA || u->info.framework != CO_CUDA) SKIP("only CUDA has graphs");
  const co_region regions[] = {{{SIZE - 3, 1, 1}, 3, {0}, 1, {0}}, {{10, 6, 2}, 5, {16, 200}, 0, {11, 0}}};
  const target *from = graph_target(t, 0), *to = graph_target(u, 0);
  foreach (const target *, capturing, from, to)
    for (size_t i = 0; i < COUNT(regions); i++) {
      note("region %zu, on the %s stream", i, capturing == from ? "source's" : "destination's");
      uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
      co_mem src = new_mem_holding(from->backend, noise(SIZE, 2), SIZE);
      co_mem dst = new_mem_holding(to->backend, expected, SIZE);
      void *raw = new_foreign_stream(capturing);
      co_stream stream = adopt_stream(capturing, raw);
      graph *recorded = begin_capture(capturing, raw);
      OK(co_copy_strided(dst, src, &regions[i], stream));
      end_capture(recorded);
      replay(recorded, raw);
      foreign_finish(capturing, raw);
      apply_region(expected, noise(SIZE, 2), &regions[i]);
      CHECK_MEM(dst, 0, expected, SIZE);
    }
}

TEST_ON(ON_CUDA, graph_that_holds_all_staging_refuses_a_fill_and_stays_intact) {
  const size_t size = 30 * MIB + 1, more_than_fit = 4;
  const target *own = graph_target(t, 0);
  const uint8_t *pattern = noise(size, 1);
  co_mem mem = new_mem_holding(own->backend, noise(size, 2), size);
  void *raw = new_foreign_stream(own);
  co_stream stream = adopt_stream(own, raw);
  graph *recorded = begin_capture(own, raw);
  OK(co_fill(mem, 0, size, pattern, size, stream));
  for (size_t fills = 2; fills < more_than_fit; fills++) {
    co_status status = co_fill(mem, 0, size, pattern, size, stream);
    CHECK(status == CO_OK || status == CO_ERR_UNSUPPORTED);
  }
  FAILS(CO_ERR_UNSUPPORTED, co_fill(mem, 0, size, pattern, size, stream));
  SAYS("staging");
  end_capture(recorded);
  CHECK_MEM(mem, 0, noise(size, 2), size);
  replay(recorded, raw);
  foreign_finish(own, raw);
  CHECK_MEM(mem, 0, pattern, size);
}
