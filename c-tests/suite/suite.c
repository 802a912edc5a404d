#include "suite.h"

#include <inttypes.h>

const char *place_name(place where) { return (const char *[]){"device", "pinned", "adopted"}[where]; }

co_mem new_placed(const target *t, place where, const void *bytes, size_t size) {
  if (where == ADOPTED) return new_adopted(t->backend, new_copy(bytes, size), size, 0);
  co_mem mem = new_mem_with(t->backend, size, where == PINNED ? CO_MEM_PINNED : 0);
  OK(co_sync_in(mem, 0, bytes, size));
  return mem;
}

const target *new_host(void) {
  target host = find_target("native");
  own_backend(host.backend);
  return new_copy(&host, sizeof host);
}

co_tensor new_tensor_holding(co_backend backend, const void *bytes, size_t size) {
  co_tensor tensor = new_tensor(size);
  write_tensor(tensor, backend, bytes);
  return tensor;
}

co_stats settled_stats(const target *t) {
  OK(co_backend_synchronize(t->backend));
  return stats_of(t->backend);
}

void dirty_pool(const target *t, size_t size, uint32_t flags) {
  co_mem mem = new_mem_with(t->backend, size, flags);
  OK(co_fill(mem, 0, size, "\xee", 1, CO_BLOCKING));
  OK(co_free(mem));
}

bool is_done(co_event event) {
  bool done;
  OK(co_event_is_done(event, &done));
  return done;
}

static size_t row_start(const size_t extent[3], size_t offset, const size_t pitch[2], size_t row,
                        size_t slice) {
  size_t row_pitch = pitch[0] ? pitch[0] : extent[0];
  size_t slice_pitch = pitch[1] ? pitch[1] : row_pitch * extent[1];
  return offset + slice * slice_pitch + row * row_pitch;
}

static size_t reach(const size_t extent[3], size_t offset, const size_t pitch[2]) {
  return row_start(extent, offset, pitch, extent[1] - 1, extent[2] - 1) + extent[0];
}

size_t dst_reach(const co_region *region) {
  return reach(region->extent, region->dst_offset, region->dst_pitch);
}
size_t src_reach(const co_region *region) {
  return reach(region->extent, region->src_offset, region->src_pitch);
}

void apply_region(uint8_t *dst, const uint8_t *src, const co_region *region) {
  const size_t *extent = region->extent;
  uint8_t *before = malloc(src_reach(region));
  CHECK(before);
  memcpy(before, src, src_reach(region));
  for (size_t slice = 0; slice < extent[2]; slice++)
    for (size_t row = 0; row < extent[1]; row++)
      memcpy(dst + row_start(extent, region->dst_offset, region->dst_pitch, row, slice),
             before + row_start(extent, region->src_offset, region->src_pitch, row, slice), extent[0]);
  free(before);
}

void apply_fill(uint8_t *dst, size_t size, const uint8_t *pattern, size_t pattern_size) {
  memcpy(dst, pattern, MIN(size, pattern_size));
  for (size_t done = pattern_size; done < size; done *= 2) memcpy(dst + done, dst, MIN(done, size - done));
}

void check_says_number(const char *file, int line, uint64_t number) {
  if (!strcasestr(co_last_error(), new_text("0x%" PRIx64, number)))
    check_contains(file, line, co_last_error(), new_text("%" PRIu64, number));
}

void count_release(void *counter) { ++*(atomic_int *)counter; }

atomic_int *new_counter(void) { return new_bytes(sizeof(atomic_int), 0); }
