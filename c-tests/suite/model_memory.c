/* Random operations on random views, streams and backends. */
#include "model.h"

enum { BUFFERS = 10, VIEWS = 4 };

/* A handle and the array that it must equal. */
typedef struct window {
  co_mem mem;
  uint8_t *expected;
  size_t size;
  site *site;
  place place;
} window;

/* windows[0] is the allocation itself. */
typedef struct buffer {
  window windows[VIEWS];
} buffer;

typedef struct model {
  world *w;
  buffer buffers[BUFFERS];
  uint8_t *scratch;
  int fd;
} model;

static size_t largest_size(void) { return scaled(3 * MIB, 16 * KIB); }

static window view_of(model *m, window parent) {
  span part = pick_span(m->w, parent.size);
  OK(co_mem_view(parent.mem, part.offset, part.size, &parent.mem));
  parent.expected += part.offset;
  parent.size = part.size;
  return parent;
}

static void destroy(void *argument) {
  buffer *b = argument;
  for (size_t i = 0; i < VIEWS; i++) OK(co_free(b->windows[i].mem));
  free(b->windows[0].expected);
  *b = (buffer){0};
}

static void create(model *m, buffer *b) {
  size_t size = pick(m->w, 8) ? 1 + pick(m->w, largest_size() / 48) : 1 + pick(m->w, largest_size());
  window *root = &b->windows[0];
  *root = (window){.expected = calloc(size, 1), .size = size, .site = pick_site(m->w)};
  root->place = (place[]){ON_DEVICE, ON_DEVICE, ON_DEVICE, PINNED, ADOPTED}[pick(m->w, 5)];
  if (root->place == ADOPTED) {
    void *bytes = calloc(size, 1);
    OK(co_mem_from_raw(root->site->t->backend, &(co_raw){CO_NATIVE, 0, bytes, size, free, bytes, {0}},
                       CO_BLOCKING, &root->mem));
  } else {
    OK(co_alloc_with(root->site->t->backend, size, root->place == PINNED ? CO_MEM_PINNED : 0, &root->mem));
  }
}

/* Views are made on first use, so that some buffers meet their first write with their zeroing still due. */
static window window_in(model *m, buffer *b) {
  size_t index = 0;
  while (index + 1 < VIEWS && pick(m->w, 2)) {
    if (!b->windows[index + 1].mem.id) b->windows[index + 1] = view_of(m, b->windows[pick(m->w, index + 1)]);
    index++;
  }
  return b->windows[index];
}

static window pick_window(model *m) { return window_in(m, &m->buffers[pick(m->w, BUFFERS)]); }

static co_stream stream_for(model *m, window a, window b) {
  return pick_stream(m->w, pick(m->w, 2) ? a.site : b.site);
}

static void replace_buffer(model *m) {
  buffer *b = &m->buffers[pick(m->w, BUFFERS)];
  destroy(b);
  create(m, b);
}

static void upload(model *m) {
  window dst = pick_window(m);
  span part = pick_span(m->w, dst.size);
  memcpy(dst.expected + part.offset, pick_bytes(m->w, part.size), part.size);
  memcpy(m->scratch, dst.expected + part.offset, part.size);
  if (pick(m->w, 3) == 0)
    OK(co_sync_in(dst.mem, part.offset, m->scratch, part.size));
  else
    OK(co_sync_in_async(dst.mem, part.offset, m->scratch, part.size, pick_stream(m->w, dst.site)));
  memset(m->scratch, 0, part.size);
}

static void download(model *m) {
  window src = pick_window(m);
  span part = pick_span(m->w, src.size);
  CHECK_MEM(src.mem, part.offset, src.expected + part.offset, part.size);
}

static void copy(model *m) {
  window dst = pick_window(m), src = pick_window(m);
  size_t size = pick_span(m->w, MIN(dst.size, src.size)).size;
  size_t to = pick(m->w, dst.size - size + 1), from = pick(m->w, src.size - size + 1);
  OK(co_copy(dst.mem, to, src.mem, from, size, stream_for(m, dst, src)));
  memmove(dst.expected + to, src.expected + from, size);
}

static void fill(model *m) {
  window dst = pick_window(m);
  span part = pick_span(m->w, dst.size);
  size_t pattern_size = random_size(&m->w->random, MIN(part.size, 200)),
         size = part.size / pattern_size * pattern_size;
  const uint8_t *pattern = pick_bytes(m->w, pattern_size);
  OK(co_fill(dst.mem, part.offset, size, pattern, pattern_size, pick_stream(m->w, dst.site)));
  apply_fill(dst.expected + part.offset, size, pattern, pattern_size);
}

static void pick_layout(world *w, const size_t extent[3], size_t size, size_t *offset, size_t pitch[2]) {
  size_t slice_room = size / extent[2];
  pitch[0] = extent[0] + pick(w, slice_room / extent[1] - extent[0] + 1);
  pitch[1] = pitch[0] * extent[1] + pick(w, 2) * pick(w, slice_room - pitch[0] * extent[1] + 1);
  *offset = pick(w, size - pitch[1] * extent[2] + 1);
}

static co_region pick_region(world *w, size_t dst_size, size_t src_size) {
  co_region region = {0};
  size_t room = MIN(dst_size, src_size);
  region.extent[2] = random_size(&w->random, MIN(room, 4));
  region.extent[1] = random_size(&w->random, MIN(room / region.extent[2], 64));
  region.extent[0] = random_size(&w->random, room / region.extent[2] / region.extent[1]);
  pick_layout(w, region.extent, dst_size, &region.dst_offset, region.dst_pitch);
  pick_layout(w, region.extent, src_size, &region.src_offset, region.src_pitch);
  return region;
}

static void copy_region(model *m) {
  window dst = pick_window(m), src = pick_window(m);
  co_region region = pick_region(m->w, dst.size, src.size);
  OK(co_copy_strided(dst.mem, src.mem, &region, stream_for(m, dst, src)));
  apply_region(dst.expected, src.expected, &region);
}

static void pass_region_through_host(model *m) {
  window dst = pick_window(m), src = pick_window(m);
  co_region whole = pick_region(m->w, dst.size, src.size), out = whole, in = whole;
  out.dst_offset = out.dst_pitch[0] = out.dst_pitch[1] = 0;
  in.src_offset = in.src_pitch[0] = in.src_pitch[1] = 0;
  OK(co_sync_out_strided(src.mem, m->scratch, &out));
  OK(co_sync_in_strided(dst.mem, m->scratch, &in));
  apply_region(dst.expected, src.expected, &whole);
}

static void batch(model *m) {
  enum { MOST = 24 };
  co_segment segments[MOST];
  uint8_t *expected[MOST];
  size_t count = 1 + pick(m->w, MOST), share = largest_size() / MOST;
  bool uploading = pick(m->w, 2);
  for (size_t i = 0; i < count; i++) {
    window each = pick_window(m);
    span part = pick_span(m->w, each.size);
    size_t size = MIN(part.size, share);
    segments[i] = (co_segment){each.mem, part.offset,
                               uploading ? (void *)pick_bytes(m->w, size) : m->scratch + i * share, size};
    expected[i] = each.expected + part.offset;
  }
  OK((uploading ? co_sync_in_batch : co_sync_out_batch)(segments, count));
  for (size_t i = 0; i < count; i++) {
    if (uploading)
      memcpy(expected[i], segments[i].host, segments[i].size);
    else
      CHECK_BYTES(segments[i].host, expected[i], segments[i].size);
  }
}

static void pass_through_file(model *m) {
  window dst = pick_window(m), src = pick_window(m);
  span part = pick_span(m->w, MIN(dst.size, src.size));
  size_t place_in_file = pick(m->w, 5000);
  OK(co_sync_out_file(src.mem, part.offset, m->fd, place_in_file, part.size));
  OK(co_sync_in_file(dst.mem, 0, m->fd, place_in_file, part.size));
  memmove(dst.expected, src.expected + part.offset, part.size);
}

static void launch(model *m) {
  buffer *first = &m->buffers[pick(m->w, BUFFERS)], *second = &m->buffers[pick(m->w, BUFFERS)];
  window y = window_in(m, first), x = window_in(m, second);
  if (y.place != ON_DEVICE) return;
  uint32_t number = pick(m->w, 256);
  bool adds = first != second && x.site == y.site && x.place == ON_DEVICE;
  co_grid grid = grid_within(adds ? MIN(x.size, y.size) : y.size);
  co_stream stream = pick_stream(m->w, y.site);
  if (adds) {
    OK(LAUNCH(y.site->k.axpy, &grid, stream, MEM(y.mem, CO_READ_WRITE), MEM(x.mem, CO_READ),
              VALUE(uint32_t, number)));
    apply_axpy(y.expected, x.expected, number, grid.global[0]);
  } else {
    OK(LAUNCH(y.site->k.ramp, &grid, stream,
              MEM(y.mem, grid.global[0] == y.size ? CO_DISCARD : CO_READ_WRITE), VALUE(uint32_t, number)));
    apply_ramp(y.expected, number, grid.global[0]);
  }
}

static void look_at_host_memory(model *m) {
  window each = pick_window(m);
  if (each.place == ON_DEVICE && each.site->t->info.framework != CO_NATIVE) return;
  void *bytes;
  OK(co_mem_as_native(each.mem, CO_READ_WRITE, &bytes));
  CHECK_BYTES(bytes, each.expected, each.size);
  *(uint8_t *)bytes = ++each.expected[0];
}

static void trim(model *m) { OK(co_backend_trim(pick_site(m->w)->t->backend)); }

TEST_TOGETHER(model_of_memory) {
  static const struct {
    const char *name;
    void (*run)(model *);
    size_t weight;
  } actions[] = {
      {"replace", replace_buffer, 5},
      {"upload", upload, 10},
      {"download", download, 8},
      {"copy", copy, 24},
      {"fill", fill, 10},
      {"region", copy_region, 8},
      {"host region", pass_region_through_host, 3},
      {"batch", batch, 2},
      {"file", pass_through_file, 1},
      {"launch", launch, 20},
      {"look", look_at_host_memory, 3},
      {"trim", trim, 1},
  };
  size_t total_weight = 0;
  for (size_t i = 0; i < COUNT(actions); i++) total_weight += actions[i].weight;
  model *m = new_copy(
      &(model){new_world(0), .scratch = new_bytes(largest_size(), 0), .fd = new_temp_file().fd}, sizeof *m);
  for (size_t i = 0; i < BUFFERS; i++) {
    defer(destroy, &m->buffers[i]);
    create(m, &m->buffers[i]);
  }
  while (next_step(m->w, scaled(5000, 600))) {
    size_t chosen = 0;
    for (size_t left = pick(m->w, total_weight); left >= actions[chosen].weight; chosen++)
      left -= actions[chosen].weight;
    note_step(m->w, actions[chosen].name);
    actions[chosen].run(m);
  }
  note_step(m->w, "final comparison");
  for (size_t i = 0; i < BUFFERS; i++) {
    window root = m->buffers[i].windows[0];
    CHECK_MEM(root.mem, 0, root.expected, root.size);
  }
}
