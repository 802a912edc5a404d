/* Copies in two and three dimensions. */
#include "suite.h"

static const co_region small_regions[] = {
    {.extent = {1, 1, 1}},
    {.extent = {16, 8, 4}},
    {.extent = {1, 300, 1}, .dst_pitch = {3}, .src_pitch = {7}},
    {.extent = {16, 100, 1}, .dst_offset = 16, .dst_pitch = {64}},
    {.extent = {16, 100, 1}, .src_offset = 5, .src_pitch = {33}},
    {.extent = {13, 7, 5},
     .dst_offset = 3,
     .dst_pitch = {17, 17 * 9},
     .src_offset = 1,
     .src_pitch = {20, 20 * 7}},
    /* Slice pitches that are no multiple of the row pitch, which drivers refuse. */
    {.extent = {12, 5, 6}, .dst_pitch = {16, 83}, .src_pitch = {12, 61}},
    {.extent = {8, 4, 3}, .dst_pitch = {0, 100}, .src_pitch = {10, 0}},
    {.extent = {9, 1, 6}, .dst_pitch = {0, 11}, .src_pitch = {0, 50}},
    /* A source whose rows overlap, and one with its axes swapped. */
    {.extent = {32, 20, 2}, .dst_pitch = {40}, .src_pitch = {1, 3}},
    {.extent = {4, 6, 5}, .src_pitch = {20, 4}},
    {.extent = {4096, 5, 1}, .dst_offset = 1, .dst_pitch = {4100}, .src_pitch = {5000}},
};

/* Each spans several staging chunks, with rows that straddle their edges. */
static const co_region large_regions[] = {
    {.extent = {16, 300001, 1}, .dst_pitch = {32}, .src_pitch = {48}},
    {.extent = {250, 1000, 21}, .dst_offset = 7, .dst_pitch = {256, 256 * 1001}, .src_pitch = {251}},
    {.extent = {5 * MIB + 1, 3, 1}, .dst_pitch = {5 * MIB + 9}, .src_offset = 3, .src_pitch = {6 * MIB}},
    {.extent = {3, 2, 70000}, .dst_pitch = {4, 9}},
};

typedef struct strided_case {
  const target *from, *to;
  place source, destination;
  const co_region *region;
} strided_case;

static void describe(const strided_case *c) {
  const size_t *extent = c->region->extent;
  note("%s to %s, %zu x %zu x %zu", place_name(c->source), place_name(c->destination), extent[0], extent[1],
       extent[2]);
}

static const uint8_t *source_bytes(const co_region *region) { return noise(src_reach(region), 1); }
static const uint8_t *initial_bytes(const co_region *region) { return noise(dst_reach(region), 2); }

static const uint8_t *final_bytes(const co_region *region) {
  uint8_t *bytes = new_copy(initial_bytes(region), dst_reach(region));
  apply_region(bytes, source_bytes(region), region);
  return bytes;
}

static void check_upload_and_download(void *argument) {
  const strided_case *c = argument;
  const co_region *region = c->region;
  describe(c);
  const uint8_t *expected = final_bytes(region);
  co_mem dst = new_placed(c->to, c->destination, initial_bytes(region), dst_reach(region));
  OK(co_sync_in_strided(dst, source_bytes(region), region));
  CHECK_MEM(dst, 0, expected, dst_reach(region));
  uint8_t *downloaded = new_copy(initial_bytes(region), dst_reach(region));
  OK(co_sync_out_strided(new_placed(c->from, c->source, source_bytes(region), src_reach(region)), downloaded,
                         region));
  CHECK_BYTES(downloaded, expected, dst_reach(region));
}

static void check_copy(void *argument) {
  const strided_case *c = argument;
  const co_region *region = c->region;
  describe(c);
  co_mem src = new_placed(c->from, c->source, source_bytes(region), src_reach(region));
  co_mem dst = new_placed(c->to, c->destination, initial_bytes(region), dst_reach(region));
  size_t turn = (region->extent[1] + c->source + c->destination) % 3;
  OK(co_copy_strided(dst, src, region,
                     turn == 0 ? CO_BLOCKING : new_stream((turn == 1 ? c->from : c->to)->backend)));
  CHECK_MEM(dst, 0, final_bytes(region), dst_reach(region));
}

TEST(strided_upload_and_download) {
  for (size_t i = 0; i < COUNT(small_regions); i++)
    foreach (place, where, ON_DEVICE, PINNED)
      run_scoped(check_upload_and_download, &(strided_case){t, t, where, where, &small_regions[i]});
}

TEST_PAIR(strided_copy_between_every_kind_of_memory) {
  const place ends[][2] = {{ON_DEVICE, ON_DEVICE},
                           {PINNED, ON_DEVICE},
                           {ON_DEVICE, PINNED},
                           {ADOPTED, ON_DEVICE},
                           {ON_DEVICE, ADOPTED}};
  for (size_t i = 0; i < COUNT(small_regions); i++)
    for (size_t j = 0; j < COUNT(ends); j++)
      run_scoped(check_copy, &(strided_case){t, u, ends[j][0], ends[j][1], &small_regions[i]});
}

TEST(strided_transfers_of_many_chunks) {
  if (options.light) SKIP("light mode");
  for (size_t i = 0; i < COUNT(large_regions); i++) {
    strided_case each = {t, t, ON_DEVICE, ON_DEVICE, &large_regions[i]};
    run_scoped(check_upload_and_download, &each);
    run_scoped(check_copy, &each);
  }
}

TEST_PAIR(strided_copy_of_many_chunks) {
  if (options.light) SKIP("light mode");
  run_scoped(check_copy, &(strided_case){t, u, ON_DEVICE, ON_DEVICE, &large_regions[1]});
}

TEST(strided_copy_within_one_buffer_acts_as_memmove) {
  enum { SIZE = 8192 };
  const co_region regions[] = {
      {.extent = {30, 50, 1}, .dst_offset = 3, .dst_pitch = {32}, .src_pitch = {32}},
      {.extent = {30, 50, 1}, .dst_pitch = {32}, .src_offset = 35, .src_pitch = {32}},
      {.extent = {16, 10, 4}, .dst_pitch = {48}},
      {.extent = {16, 40, 1}, .dst_offset = 16, .dst_pitch = {32}, .src_pitch = {32}},
  };
  foreach (place, where, ON_DEVICE, PINNED) {
    uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
    co_mem mem = new_placed(t, where, expected, SIZE);
    co_stream stream = new_stream(t->backend);
    for (size_t i = 0; i < COUNT(regions); i++) {
      note("%s memory, region %zu", place_name(where), i);
      OK(co_copy_strided(mem, mem, &regions[i], stream));
      apply_region(expected, expected, &regions[i]);
      CHECK_MEM(mem, 0, expected, SIZE);
    }
  }
}

TEST(bad_region_fails_before_any_byte_moves) {
  enum { SIZE = 1000 };
  const size_t huge = SIZE_MAX / 2 + 1;
  const struct {
    co_status status;
    co_region region;
  } cases[] = {
      {CO_ERR_OUT_OF_RANGE, {.extent = {10, 10, 1}, .dst_offset = 901, .src_offset = 901}},
      {CO_ERR_OUT_OF_RANGE, {.extent = {1, 2, 2}, .dst_pitch = {1, 999}, .src_pitch = {1, 999}}},
      {CO_ERR_OUT_OF_RANGE, {.extent = {1, 3, 1}, .dst_pitch = {huge}, .src_pitch = {huge}}},
      {CO_ERR_OUT_OF_RANGE, {.extent = {2, huge, 1}}},
      {CO_ERR_OUT_OF_RANGE, {.extent = {1 << 22, 1 << 21, 1 << 21}}},
      {CO_ERR_OUT_OF_RANGE, {.extent = {2, 1, 1}, .dst_offset = SIZE_MAX, .src_offset = SIZE_MAX}},
      {CO_ERR_INVALID_ARGUMENT, {.extent = {10, 2, 1}, .dst_pitch = {9}}},
      {CO_ERR_INVALID_ARGUMENT, {.extent = {10, 2, 2}, .dst_pitch = {10, 19}}},
  };
  co_mem src = new_mem_holding(t->backend, noise(SIZE, 1), SIZE), dst = new_mem(t->backend, SIZE);
  uint8_t *host = new_bytes(2 * SIZE, 'h');
  for (size_t i = 0; i < COUNT(cases); i++) {
    note("case %zu", i);
    FAILS(cases[i].status, co_sync_in_strided(dst, host, &cases[i].region));
    FAILS(cases[i].status, co_sync_out_strided(src, host, &cases[i].region));
    FAILS(cases[i].status, co_copy_strided(dst, src, &cases[i].region, CO_BLOCKING));
  }
  CHECK_MEM_FILLED(dst, 0, 0, SIZE);
  CHECK_FILLED(host, 'h', 2 * SIZE);
}
