/* Transfers from and to the caller's memory. */
#include "suite.h"

#include <sys/mman.h>

typedef struct round_trip {
  co_mem mem;
  uint8_t *landing;
} round_trip;

enum { GUARD = 64 };

/* Moves `size` bytes there and back, with guard bytes around both ends of the trip. */
static void check_round_trip(round_trip trip, size_t size, size_t offset, size_t misalignment) {
  note("%zu bytes at offset %zu, pointer misaligned by %zu", size, offset, misalignment);
  const uint8_t *sent = noise(size, size + offset);
  uint8_t *received = trip.landing + GUARD + misalignment;
  memset(received - GUARD, 'h', GUARD);
  memset(received + size, 'h', GUARD);
  if (offset) OK(co_sync_in(trip.mem, offset - 1, "<", 1));
  OK(co_sync_in(trip.mem, offset + size, ">", 1));
  OK(co_sync_in(trip.mem, offset, sent, size));
  OK(co_sync_out(trip.mem, offset, received, size));
  CHECK_BYTES(received, sent, size);
  CHECK_FILLED(received - GUARD, 'h', GUARD);
  CHECK_FILLED(received + size, 'h', GUARD);
  if (offset) CHECK_MEM(trip.mem, offset - 1, "<", 1);
  CHECK_MEM(trip.mem, offset + size, ">", 1);
}

static round_trip new_round_trip(const target *t, size_t most, uint32_t flags) {
  return (round_trip){new_mem_with(t->backend, most + KIB, flags), new_bytes(most + KIB, 0)};
}

TEST(sync_moves_exact_bytes_around_every_power_of_two) {
  foreach (uint32_t, flags, 0, CO_MEM_PINNED) {
    size_t most = scaled(flags ? 4 * MIB : 32 * MIB, 128 * KIB);
    round_trip trip = new_round_trip(t, most, flags);
    for (size_t size = 4; size <= most; size *= 2) {
      check_round_trip(trip, size, 0, 0);
      check_round_trip(trip, size - 1, 3, 1);
      check_round_trip(trip, size + 1, 256, 13);
    }
  }
}

TEST(sync_moves_more_than_the_staging_ring_holds) {
  size_t size = scaled(160 * MIB, 5 * MIB) + 12345;
  check_round_trip(new_round_trip(t, size, CO_MEM_UNINITIALIZED), size, 77, 5);
}

static void unmap_guarded(void *pages) { munmap(pages, 4 * MIB); }

TEST(sync_stays_inside_buffers_that_end_at_a_page) {
  uint8_t *pages = mmap(NULL, 4 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *end = pages + 3 * MIB;
  CHECK(pages != MAP_FAILED);
  defer(unmap_guarded, pages);
  foreach (size_t, size, 1, 63, 4099, scaled(2 * MIB - 3, 70001)) {
    co_mem mem = new_mem_holding(t->backend, noise(size, 1), size), copy = new_mem(t->backend, size);
    CHECK_EQ(mprotect(pages + MIB, 2 * MIB, PROT_READ | PROT_WRITE), 0);
    OK(co_sync_out(mem, 0, end - size, size));
    CHECK_EQ(mprotect(pages + MIB, 2 * MIB, PROT_READ), 0);
    OK(co_sync_in(copy, 0, end - size, size));
    CHECK_MEM(copy, 0, noise(size, 1), size);
  }
}

TEST(sync_accepts_pointers_into_pinned_memory) {
  size_t size = scaled(3 * MIB, 64 * KIB);
  void *pinned;
  OK(co_mem_as_native(new_mem_with(t->backend, size + KIB, CO_MEM_PINNED), CO_READ_WRITE, &pinned));
  co_mem first = new_mem(t->backend, size + KIB), second = new_mem(t->backend, size);
  check_round_trip((round_trip){first, pinned}, size, 5, 3);
  memcpy(pinned, noise(size, 2), size);
  OK(co_sync_in_async(second, 0, pinned, size, new_delayed_stream(t)));
  memset(pinned, 0, size);
  CHECK_MEM(second, 0, noise(size, 2), size);
}

TEST(sync_out_of_range_changes_nothing) {
  co_mem mem = new_mem_holding(t->backend, noise(100, 1), 100);
  uint8_t *host = new_bytes(200, 'h');
  const size_t ranges[][2] = {{0, 101}, {100, 1}, {101, 0}, {SIZE_MAX, 2}, {2, SIZE_MAX}};
  for (size_t i = 0; i < COUNT(ranges); i++) {
    FAILS(CO_ERR_OUT_OF_RANGE, co_sync_in(mem, ranges[i][0], host, ranges[i][1]));
    FAILS(CO_ERR_OUT_OF_RANGE, co_sync_out(mem, ranges[i][0], host, ranges[i][1]));
    SAYS_NUMBER(ranges[i][0]);
    SAYS_NUMBER(ranges[i][1]);
  }
  CHECK_FILLED(host, 'h', 200);
  CHECK_MEM(mem, 0, noise(100, 1), 100);
}

TEST(async_source_may_be_overwritten_at_once) {
  foreach (size_t, piece, 24, scaled(MIB / 2 + 8, 4 * KIB)) {
    size_t pieces = scaled(300, 40);
    note("pieces of %zu bytes", piece);
    const uint8_t *expected = noise(pieces * piece, 1);
    co_mem mem = new_mem_with(t->backend, pieces * piece, CO_MEM_UNINITIALIZED);
    uint8_t *source = new_bytes(piece, 0);
    co_stream stream = new_delayed_stream(t);
    for (size_t i = 0; i < pieces; i++) {
      memcpy(source, expected + i * piece, piece);
      OK(co_sync_in_async(mem, i * piece, source, piece, stream));
    }
    memset(source, 0, piece);
    CHECK_MEM(mem, 0, expected, pieces * piece);
  }
}

TEST_ON(ON_DRIVERS, blocking_upload_is_complete_for_a_foreign_stream) {
  enum { TAIL = 4096 };
  size_t size = scaled(2 * MIB, 64 * KIB);
  co_mem mem = new_mem(t->backend, size);
  void *raw = raw_memory(t, mem, CO_READ, CO_BLOCKING), *stream = new_foreign_stream(t);
  uint8_t *seen = new_bytes(size, 0);
  for (size_t round = 0; round < scaled(500, 10); round++) {
    /* The tail arrives last, so most rounds go straight for it. */
    size_t from = round % 10 ? size - TAIL : 0;
    OK(co_sync_in(mem, 0, noise(size, round), size));
    foreign_read(t, stream, raw, from, seen, size - from);
    CHECK_BYTES(seen, noise(size, round) + from, size - from);
  }
}

static void transfer_own_part(size_t index, void *shared) {
  size_t part = scaled(5 * MIB + 3, 20 * KIB);
  co_mem view = new_view(*(co_mem *)shared, index * part, part);
  for (size_t round = 0; round < 3; round++) {
    OK(co_sync_in(view, 0, noise(part, index * 3 + round), part));
    CHECK_MEM(view, 0, noise(part, index * 3 + round), part);
  }
}

TEST(threads_share_the_staging_ring) {
  co_mem shared = new_mem(t->backend, 8 * scaled(5 * MIB + 3, 20 * KIB));
  run_threads(8, transfer_own_part, &shared);
}
