/* Many pieces in one call. */
#include "suite.h"

typedef struct batch_case {
  const target *owners[2];
  size_t count, largest;
  bool uniform;
} batch_case;

/* Scatters pieces over three buffers, out of order and with gaps between them, then gathers them again. */
static void check_batch(void *argument) {
  const batch_case *c = argument;
  note("%zu pieces of up to %zu bytes", c->count, c->largest);
  rng random = {options.seed + c->count};
  size_t stride = c->largest + (c->uniform ? 16 : 3), room = (c->count / 3 + 1) * stride,
         total = c->count * stride;
  co_mem buffers[] = {new_mem(c->owners[0]->backend, room),
                      new_view(new_mem(c->owners[1]->backend, room + 16), 16, room),
                      new_mem_with(c->owners[0]->backend, room, c->uniform ? 0 : CO_MEM_PINNED)};
  uint8_t *expected = new_bytes(3 * room, 0), *gathered = new_bytes(total, 0), *sent = new_bytes(total, 0);
  co_segment *in = new_bytes(c->count * sizeof *in, 0), *out = new_bytes(c->count * sizeof *out, 0);
  for (size_t i = 0; i < c->count; i++) {
    size_t slot = i * 7919 % c->count, offset = slot / 3 * stride;
    size_t size = c->uniform ? c->largest : random_size(&random, c->largest + 1) - 1;
    memcpy(sent + i * stride, noise(size, i), size);
    memcpy(expected + slot % 3 * room + offset, sent + i * stride, size);
    in[i] = (co_segment){buffers[slot % 3], offset, sent + i * stride, size};
    out[i] = (co_segment){buffers[slot % 3], offset, gathered + i * stride, size};
  }
  OK(co_sync_in_batch(in, c->count));
  for (size_t i = 0; i < COUNT(buffers); i++) CHECK_MEM(buffers[i], 0, expected + i * room, room);
  OK(co_sync_out_batch(out, c->count));
  CHECK_BYTES(gathered, sent, total);
}

TEST(batches_of_every_shape) {
  const size_t shapes[][2] = {{1, 100},
                              {2, 1},
                              {scaled(4096, 64), 256},
                              {scaled(4096, 16), 4 * KIB},
                              {scaled(200, 4), 64 * KIB},
                              {4, scaled(5 * MIB, 70 * KIB)}};
  for (size_t i = 0; i < COUNT(shapes); i++)
    foreach (bool, uniform, true, false)
      run_scoped(check_batch, &(batch_case){{t, t}, shapes[i][0], shapes[i][1], uniform});
}

TEST_PAIR(batch_spans_backends) {
  run_scoped(check_batch, &(batch_case){{t, u}, scaled(500, 30), 3000, false});
}

TEST(later_segment_wins_where_destinations_overlap) {
  enum { SIZE = 16 * 1024 };
  foreach (size_t, count, 2, scaled(2000, 50)) {
    rng random = {options.seed};
    co_mem mem = new_mem(t->backend, SIZE), view = new_view(mem, 10, SIZE - 10);
    co_mem source = new_mem_holding(t->backend, noise(2 * SIZE, 1), 2 * SIZE);
    uint8_t *expected = new_bytes(SIZE, 0), *host = new_bytes(SIZE, 0);
    co_segment *in = new_bytes(count * sizeof *in, 0), *out = new_bytes(count * sizeof *out, 0);
    for (size_t i = 0; i < count; i++) {
      size_t size = 100 + random_below(&random, 400),
             offset = 10 + random_below(&random, MIN(count * 20, SIZE - 510));
      void *bytes = (void *)(noise(2 * SIZE, 1) + i);
      in[i] = i % 2 ? (co_segment){view, offset - 10, bytes, size} : (co_segment){mem, offset, bytes, size};
      out[i] = (co_segment){source, i, host + offset, size};
      memcpy(expected + offset, bytes, size);
    }
    OK(co_sync_in_batch(in, count));
    CHECK_MEM(mem, 0, expected, SIZE);
    OK(co_sync_out_batch(out, count));
    CHECK_BYTES(host, expected, SIZE);
  }
}

TEST(last_row_wins_where_a_destination_repeats) {
  enum { ROW = 48 };
  const size_t count = scaled(20000, 60), size = count * ROW;
  foreach (size_t, places, count - 1, count / 2, 1) {
    note("%zu rows for %zu places", count, places);
    uint8_t *rows = new_bytes(size, 0), *expected = new_bytes(size, 0), *host = new_bytes(size, 0);
    memcpy(rows, noise(size, places), size);
    co_mem mem = new_mem(t->backend, size), source = new_mem_holding(t->backend, rows, size);
    co_segment *in = new_bytes(count * sizeof *in, 0), *out = new_bytes(count * sizeof *out, 0);
    for (size_t i = 0; i < count; i++) {
      size_t offset = i * 7919 % places * ROW;
      in[i] = (co_segment){mem, offset, rows + i * ROW, ROW};
      out[i] = (co_segment){source, i * ROW, host + offset, ROW};
      memcpy(expected + offset, rows + i * ROW, ROW);
    }
    OK(co_sync_in_batch(in, count));
    CHECK_MEM(mem, 0, expected, size);
    OK(co_sync_out_batch(out, count));
    CHECK_BYTES(host, expected, size);
  }
}

/* The second segment moves bytes within the buffer, and the third cuts its destination in two. */
TEST_ON(ON_NATIVE, segment_that_overlaps_itself_may_be_partly_overwritten) {
  enum { SIZE = 160 };
  uint8_t *other = new_bytes(SIZE, 'o'), expected[SIZE];
  foreach (size_t, to, 0, 60) {
    const size_t from = 60 - to, cut = to == 0 ? 20 : 120;
    co_mem mem = new_mem_holding(t->backend, noise(SIZE, 1), SIZE);
    void *own;
    OK(co_mem_as_native(mem, CO_READ_WRITE, &own));
    memcpy(expected, noise(SIZE, 1), SIZE);
    memmove(expected + to, expected + from, 100);
    memcpy(expected + cut, other, 10);
    co_segment segments[] = {
        {mem, cut - 5, other, 20}, {mem, to, (uint8_t *)own + from, 100}, {mem, cut, other, 10}};
    OK(co_sync_in_batch(segments, COUNT(segments)));
    CHECK_MEM(mem, 0, expected, SIZE);
  }
}

TEST(bad_segment_fails_before_any_byte_moves) {
  co_mem mem = new_mem_holding(t->backend, noise(100, 1), 100), freed = new_mem(t->backend, 100);
  OK(co_free(freed));
  uint8_t *host = new_bytes(200, 'h');
  const struct {
    co_status status;
    co_segment segment;
  } cases[] = {
      {CO_ERR_OUT_OF_RANGE, {mem, 91, host, 10}},
      {CO_ERR_OUT_OF_RANGE, {mem, SIZE_MAX, host, 2}},
      {CO_ERR_OUT_OF_RANGE, {mem, 1, host, SIZE_MAX}},
      {CO_ERR_INVALID_ARGUMENT, {mem, 0, NULL, 1}},
      {CO_ERR_STALE_HANDLE, {freed, 0, host, 1}},
      {CO_ERR_INVALID_HANDLE, {{0}, 0, host, 1}},
      {CO_ERR_INVALID_HANDLE, {{t->backend.id}, 0, host, 1}},
  };
  for (size_t i = 0; i < COUNT(cases); i++) {
    note("case %zu", i);
    co_segment segments[] = {{mem, 0, host, 50}, cases[i].segment};
    FAILS(cases[i].status, co_sync_in_batch(segments, 2));
    FAILS(cases[i].status, co_sync_out_batch(segments, 2));
  }
  CHECK_MEM(mem, 0, noise(100, 1), 100);
  CHECK_FILLED(host, 'h', 200);
}
