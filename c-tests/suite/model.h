/* What the model tests share: random steps on every chosen device at once, compared with plain arrays. */
#ifndef SUITE_MODEL_H
#define SUITE_MODEL_H
#include "suite.h"

enum { STREAMS_PER_SITE = 3 };

/* A backend and what runs on it. */
typedef struct site {
  const target *t;
  kernels k;
  co_stream streams[STREAMS_PER_SITE];
} site;

typedef struct world {
  rng random;
  site sites[MAX_TARGETS];
  size_t site_count, step;
  double deadline;
} world;

typedef struct span {
  size_t offset, size;
} span;

/* One site on each chosen device, and at least two. Devices other than native get the limit. */
world *new_world(uint64_t memory_limit);
/* Counts a step, and says whether the test goes on. */
bool next_step(world *w, size_t steps);
void note_step(const world *w, const char *action);

size_t pick(world *w, size_t bound);
site *pick_site(world *w);
/* One of the site's streams, now and then delayed or replaced by a new one; or CO_BLOCKING. */
co_stream pick_stream(world *w, site *where);
/* At least one of `size` bytes. */
span pick_span(world *w, size_t size);
const uint8_t *pick_bytes(world *w, size_t size);
/* Many drivers compile a kernel anew for each group size, so this rounds down to a few shapes. */
co_grid grid_within(size_t size);
#endif
