/* Random loans, launches, prefetches and evictions of random slices. The model knows which sites hold each
 * byte, and so how many bytes each step must move. */
#include "model.h"

enum { TENSORS = 12, STEPS_PER_AUDIT = 25 };

/* One bit for each site that holds the byte. */
typedef uint32_t holders;

typedef struct modelled_tensor {
  co_tensor handle;
  size_t size;
  uint8_t *expected;
  holders *holders;
  bool *written; /* zeros that were never written are made in place, not moved */
} modelled_tensor;

typedef struct piece {
  modelled_tensor *whole;
  co_tensor handle;
  span span;
  uint8_t *expected;
} piece;

typedef enum regime {
  ROOMY,    /* nothing is evicted, so every count is exact */
  EVICTING, /* whole tensors are evicted on request; a native site may or may not receive them */
  CRAMPED   /* the library evicts as it must, so a step may move up to all that it asks for */
} regime;

typedef struct traffic {
  uint64_t least_in, most_in;
} traffic;

typedef struct model {
  world *w;
  regime regime;
  modelled_tensor tensors[TENSORS];
  traffic traffic[MAX_TARGETS];
  uint64_t uploaded, downloaded; /* from and to the caller's memory */
} model;

static size_t largest_size(void) { return scaled(256 * KIB, 8 * KIB); }
static size_t cramped_limit(void) { return 4 * largest_size(); }

static void destroy(void *argument) {
  modelled_tensor *self = argument;
  OK(co_tensor_free(self->handle));
  free(self->expected);
  free(self->holders);
  free(self->written);
  *self = (modelled_tensor){0};
}

static void create(model *m, modelled_tensor *self) {
  size_t size = largest_size() - pick(m->w, largest_size() / 2);
  *self = (modelled_tensor){
      {0}, size, calloc(size, 1), calloc(size, sizeof(holders)), calloc(size, sizeof(bool))};
  OK(co_tensor_new(CO_U8, &size, 1, &self->handle));
}

static piece pick_piece(model *m, size_t tensor) {
  modelled_tensor *whole = &m->tensors[tensor];
  span part = pick_span(m->w, whole->size);
  piece self = {whole, {0}, part, whole->expected + part.offset};
  OK(co_tensor_slice(whole->handle, part.offset, part.offset + part.size, &self.handle));
  return self;
}

static bool is_native(const site *where) { return where->t->info.framework == CO_NATIVE; }

/* Records that the site has used the piece. */
static void account(model *m, piece used, const site *where, co_access access) {
  size_t index = where - m->w->sites, missing = 0;
  holders here = (holders)1 << index, *held = used.whole->holders + used.span.offset;
  bool *written = used.whole->written + used.span.offset;
  for (size_t i = 0; i < used.span.size; i++) {
    missing += written[i] && !(held[i] & here);
    held[i] = access == CO_READ ? held[i] | here : here;
    written[i] |= access != CO_READ;
  }
  if (access == CO_DISCARD) return;
  m->traffic[index].least_in += missing;
  m->traffic[index].most_in += m->regime == CRAMPED ? used.span.size : missing;
}

static void count_upload(model *m, const site *where, size_t size) {
  traffic *each = &m->traffic[where - m->w->sites];
  each->least_in += size;
  each->most_in += size;
  m->uploaded += size;
}

static void borrow(model *m) {
  piece used = pick_piece(m, pick(m->w, TENSORS));
  site *where = pick_site(m->w);
  co_access access = (co_access[]){CO_READ, CO_READ, CO_READ_WRITE, CO_DISCARD}[pick(m->w, 4)];
  co_mem loan;
  OK(co_tensor_acquire(used.handle, where->t->backend, access, &loan));
  OK(co_tensor_free(used.handle));
  account(m, used, where, access);
  span part = access == CO_DISCARD ? (span){0, used.span.size} : pick_span(m->w, used.span.size);
  if (access == CO_READ) {
    CHECK_MEM(loan, part.offset, used.expected + part.offset, part.size);
    m->downloaded += part.size;
  } else {
    memcpy(used.expected + part.offset, pick_bytes(m->w, part.size), part.size);
    OK(co_sync_in_async(loan, part.offset, used.expected + part.offset, part.size, pick_stream(m->w, where)));
    count_upload(m, where, part.size);
  }
  OK(co_free(loan));
}

static void launch(model *m) {
  size_t first = pick(m->w, TENSORS), second = (first + 1 + pick(m->w, TENSORS - 1)) % TENSORS;
  piece y = pick_piece(m, first), x = pick_piece(m, second);
  site *where = pick_site(m->w);
  uint32_t factor = pick(m->w, 256);
  co_grid grid = grid_within(MIN(x.span.size, y.span.size));
  OK(LAUNCH(where->k.axpy, &grid, pick_stream(m->w, where), TENSOR(y.handle, CO_READ_WRITE),
            TENSOR(x.handle, CO_READ), VALUE(uint32_t, factor)));
  apply_axpy(y.expected, x.expected, factor, grid.global[0]);
  account(m, y, where, CO_READ_WRITE);
  account(m, x, where, CO_READ);
  OK(co_tensor_free(y.handle));
  OK(co_tensor_free(x.handle));
}

static void prefetch(model *m) {
  piece used = pick_piece(m, pick(m->w, TENSORS));
  site *where = pick_site(m->w);
  OK(co_tensor_prefetch(used.handle, where->t->backend));
  account(m, used, where, CO_READ);
  OK(co_tensor_free(used.handle));
}

static void evict(model *m) {
  size_t index = pick(m->w, TENSORS);
  modelled_tensor *whole = &m->tensors[index];
  site *where = pick_site(m->w);
  if (m->regime == CRAMPED) {
    piece used = pick_piece(m, index);
    OK(co_tensor_evict(used.handle, where->t->backend));
    OK(co_tensor_free(used.handle));
  } else if (m->regime == EVICTING && !is_native(where)) {
    OK(co_tensor_evict(whole->handle, where->t->backend));
    /* A loan may call off an eviction that is still under way, and then moves less. */
    OK(co_backend_synchronize(where->t->backend));
    for (size_t i = 0; i < whole->size; i++) whole->holders[i] &= ~((holders)1 << (where - m->w->sites));
  }
}

static void replace(model *m) {
  modelled_tensor *self = &m->tensors[pick(m->w, TENSORS)];
  if (pick(m->w, 4)) return;
  destroy(self);
  create(m, self);
}

static void audit(model *m) {
  uint64_t total_in = 0, total_out = 0;
  for (size_t i = 0; i < m->w->site_count; i++) settled_stats(m->w->sites[i].t);
  for (size_t i = 0; i < m->w->site_count; i++) {
    const site *each = &m->w->sites[i];
    note_step(m->w, each->t->name);
    co_stats stats = stats_of(each->t->backend);
    total_in += stats.bytes_in;
    total_out += stats.bytes_out;
    if (m->regime != ROOMY && is_native(each)) continue;
    CHECK_LE(m->traffic[i].least_in, stats.bytes_in);
    CHECK_LE(stats.bytes_in, m->traffic[i].most_in);
    CHECK_LE(stats.evicted_bytes, m->regime == ROOMY ? 0 : stats.bytes_out);
    if (m->regime == CRAMPED) CHECK_LE(stats.reserved_bytes, cramped_limit());
  }
  if (m->regime == ROOMY) CHECK_EQ(total_in - m->uploaded, total_out - m->downloaded);
}

static void run_model(regime chosen) {
  static const struct {
    const char *name;
    void (*run)(model *);
  } actions[] = {{"borrow", borrow}, {"borrow", borrow},     {"borrow", borrow}, {"launch", launch},
                 {"launch", launch}, {"prefetch", prefetch}, {"evict", evict},   {"replace", replace}};
  model *m = new_copy(&(model){.w = new_world(chosen == CRAMPED ? cramped_limit() : 0), .regime = chosen},
                      sizeof *m);
  for (size_t i = 0; i < TENSORS; i++) {
    defer(destroy, &m->tensors[i]);
    create(m, &m->tensors[i]);
  }
  while (next_step(m->w, scaled(1500, 300))) {
    size_t index = pick(m->w, COUNT(actions));
    note_step(m->w, actions[index].name);
    actions[index].run(m);
    if (m->w->step % STEPS_PER_AUDIT == 0) audit(m);
  }
  audit(m);
  note_step(m->w, "final comparison");
  for (size_t i = 0; i < TENSORS; i++)
    CHECK_TENSOR(m->tensors[i].handle, pick_site(m->w)->t->backend, m->tensors[i].expected);
}

TEST_TOGETHER(model_of_tensors) { run_model(ROOMY); }
TEST_TOGETHER(model_of_tensors_with_evictions) { run_model(EVICTING); }
TEST_TOGETHER(model_of_tensors_under_small_limits) { run_model(CRAMPED); }
