#include "model.h"

#include <inttypes.h>

world *new_world(uint64_t memory_limit) {
  world *w = new_bytes(sizeof *w, 0);
  w->random.state = options.seed;
  w->site_count = MAX(chosen_target_count(), 2);
  for (size_t i = 0; i < w->site_count; i++) {
    const target *device = &chosen_targets()[i % chosen_target_count()];
    site *each = &w->sites[i];
    each->t = limited(device, device->info.framework == CO_NATIVE ? 0 : memory_limit);
    each->k = new_kernels(each->t);
    for (size_t j = 0; j < STREAMS_PER_SITE; j++) each->streams[j] = new_stream(each->t->backend);
  }
  w->deadline = now() + options.seconds;
  return w;
}

bool next_step(world *w, size_t steps) {
  w->step++;
  return options.seconds > 0 ? now() < w->deadline : w->step <= steps;
}

void note_step(const world *w, const char *action) {
  note("seed %" PRIu64 ", step %zu: %s", options.seed, w->step, action);
}

size_t pick(world *w, size_t bound) { return random_below(&w->random, bound); }

site *pick_site(world *w) { return &w->sites[pick(w, w->site_count)]; }

co_stream pick_stream(world *w, site *where) {
  if (pick(w, 5) == 0) return CO_BLOCKING;
  co_stream *stream = &where->streams[pick(w, STREAMS_PER_SITE)];
  if (pick(w, 50) == 0) {
    OK(co_stream_free(*stream));
    *stream = new_stream(where->t->backend);
  }
  /* Each delay holds a thread until the test ends. */
  if (pick(w, 60) == 0 && w->step < 10000) delay_stream(where->t, *stream);
  return *stream;
}

span pick_span(world *w, size_t size) {
  if (pick(w, 6) == 0) return (span){0, size};
  size_t length = pick(w, 2) ? random_size(&w->random, size) : 1 + pick(w, size);
  size_t offset = pick(w, size - length + 1);
  return (span){pick(w, 2) ? offset : offset / 512 * 512, length};
}

const uint8_t *pick_bytes(world *w, size_t size) { return noise(size, random_bits(&w->random)); }

co_grid grid_within(size_t size) {
  size_t group = size < 64 ? 1 : 64;
  return (co_grid){.global = {MIN(size, scaled(SIZE_MAX, 512)) / group * group}, .local = {group}};
}
