/* A window wanders over one tensor, while several loans of it stay open and overlap. The model knows the
 * bytes, which requests conflict, and how much memory a site may take for them. */
#include "model.h"

enum { LOANS = 3, WALKS = 9 };

/* How the window moves over one tensor. */
typedef struct walk {
  size_t number;
  uint64_t memory_limit;
  size_t stride;     /* at most */
  size_t open_loans; /* between steps, at most */
} walk;

typedef struct open_loan {
  co_mem handle;
  site *where;
  span span;
  bool writes;
} open_loan;

typedef struct model {
  world *w;
  walk walk;
  co_tensor tensor;
  uint8_t *expected;
  bool *is_touched;
  size_t touched_bytes;
  open_loan loans[LOANS];
  site *where;
  size_t cursor;
  co_stats stats[MAX_TARGETS];
} model;

static size_t largest_window(void) { return scaled(16 * KIB, 4 * KIB); }
static size_t tensor_size(void) { return 64 * largest_window(); }
/* A request may have to share its memory with every open loan. */
static size_t largest_request(size_t open_loans) { return (open_loans + 1) * largest_window(); }

static span next_window(model *m) {
  if (pick(m->w, 100) == 0) m->where = pick_site(m->w);
  m->cursor = (m->cursor + 1 + pick(m->w, m->walk.stride)) % (tensor_size() - largest_window());
  span window = {m->cursor, largest_window() - pick(m->w, m->walk.stride)};
  for (size_t i = window.offset; i < window.offset + window.size; i++) {
    m->touched_bytes += !m->is_touched[i];
    m->is_touched[i] = true;
  }
  return window;
}

static co_tensor slice_of(const model *m, span part) {
  co_tensor slice;
  OK(co_tensor_slice(m->tensor, part.offset, part.offset + part.size, &slice));
  return slice;
}

static bool is_busy(const model *m, span part, bool writes) {
  for (const open_loan *loan = m->loans; loan < m->loans + LOANS; loan++)
    if (loan->handle.id && loan->where != m->where && (writes || loan->writes) &&
        loan->span.offset < part.offset + part.size && part.offset < loan->span.offset + loan->span.size)
      return true;
  return false;
}

static open_loan *pick_loan(model *m) { return &m->loans[pick(m->w, MAX(m->walk.open_loans, 1))]; }

static void end_loan(void *argument) {
  open_loan *loan = argument;
  OK(co_free(loan->handle));
  *loan = (open_loan){0};
}

static void write_through(model *m, const open_loan *loan, span part) {
  uint8_t *bytes =
      memcpy(m->expected + loan->span.offset + part.offset, pick_bytes(m->w, part.size), part.size);
  OK(co_sync_in_async(loan->handle, part.offset, bytes, part.size, pick_stream(m->w, loan->where)));
}

/* The new loan begins before the one that it replaces ends. */
static void borrow(model *m) {
  span window = next_window(m);
  co_access access = (co_access[]){CO_READ, CO_READ_WRITE, CO_READ_WRITE, CO_DISCARD}[pick(m->w, 4)];
  open_loan next = {{0}, m->where, window, access != CO_READ}, *slot = pick_loan(m);
  co_tensor slice = slice_of(m, window);
  co_status status = co_tensor_acquire(own_tensor(slice), m->where->t->backend, access, &next.handle);
  FAILS(is_busy(m, window, next.writes) ? CO_ERR_BUSY : CO_OK, status);
  OK(co_tensor_free(slice));
  end_loan(slot);
  *slot = next;
  if (slot->handle.id && access == CO_DISCARD) write_through(m, slot, (span){0, window.size});
  if (m->walk.open_loans == 0) end_loan(slot);
}

static void use_loan(model *m) {
  const open_loan *loan = pick_loan(m);
  if (!loan->handle.id) return;
  CHECK_MEM(loan->handle, 0, m->expected + loan->span.offset, loan->span.size);
  if (loan->writes) write_through(m, loan, pick_span(m->w, loan->span.size));
}

static void give_back(model *m) {
  if (pick(m->w, 8) == 0) end_loan(pick_loan(m));
}

/* Writes the middle of a window and reads all of it. The items read only what lies before the middle. */
static void launch_stencil(model *m) {
  span window = next_window(m);
  size_t halo = window.size / 4;
  span middle = {window.offset + halo, window.size - 2 * halo};
  co_tensor y = own_tensor(slice_of(m, middle)), x = own_tensor(slice_of(m, window));
  co_grid grid = grid_within(halo);
  bool is_refused = is_busy(m, middle, true) || is_busy(m, window, false);
  FAILS(is_refused ? CO_ERR_BUSY : CO_OK,
        LAUNCH(m->where->k.axpy, &grid, pick_stream(m->w, m->where), TENSOR(y, CO_READ_WRITE),
               TENSOR(x, CO_READ), VALUE(uint32_t, 3)));
  if (!is_refused) apply_axpy(m->expected + middle.offset, m->expected + window.offset, 3, grid.global[0]);
  OK(co_tensor_free(y));
  OK(co_tensor_free(x));
}

static void prefetch(model *m) {
  span window = next_window(m);
  co_tensor slice = own_tensor(slice_of(m, window));
  FAILS(is_busy(m, window, false) ? CO_ERR_BUSY : CO_OK, co_tensor_prefetch(slice, m->where->t->backend));
  OK(co_tensor_free(slice));
}

static void audit(model *m) {
  size_t request = largest_request(m->walk.open_loans);
  for (size_t i = 0; i < m->w->site_count; i++) {
    co_stats before = m->stats[i], after = m->stats[i] = stats_of(m->w->sites[i].t->backend);
    /* Each of a launch's two arguments may take new memory. */
    CHECK_LE(after.peak_live_bytes, MAX(before.peak_live_bytes, before.live_bytes + 2 * request));
    CHECK_LE(after.live_bytes, 6 * m->touched_bytes + 4 * request);
  }
}

static void run_walk(void *argument) {
  const walk *chosen = argument;
  static const struct {
    const char *name;
    void (*run)(model *);
  } actions[] = {{"borrow", borrow},    {"borrow", borrow},       {"use", use_loan},
                 {"use", use_loan},     {"give back", give_back}, {"launch", launch_stencil},
                 {"prefetch", prefetch}};
  world *w = new_world(chosen->memory_limit);
  w->random.state += chosen->number;
  w->deadline = now() + options.seconds / WALKS;
  model *m = new_copy(&(model){.w = w,
                               .walk = *chosen,
                               .tensor = new_tensor(tensor_size()),
                               .expected = new_bytes(tensor_size(), 0),
                               .is_touched = new_bytes(tensor_size(), false),
                               .where = pick_site(w)},
                      sizeof *m);
  for (size_t i = 0; i < LOANS; i++) defer(end_loan, &m->loans[i]);
  while (next_step(w, scaled(250, 40))) {
    size_t index = pick(w, COUNT(actions));
    note_step(w, new_text("%s, in walk %zu", actions[index].name, chosen->number));
    actions[index].run(m);
    audit(m);
  }
  note_step(w, "final comparison");
  for (size_t i = 0; i < LOANS; i++) end_loan(&m->loans[i]);
  CHECK_TENSOR(m->tensor, new_host()->backend, m->expected);
}

static void run_loan_model(uint64_t memory_limit) {
  size_t number = 0;
  foreach (size_t, strides_per_window, 2, 8, 64)
    foreach (size_t, open_loans, 0, 1, LOANS)
      run_scoped(run_walk,
                 &(walk){number++, memory_limit, largest_window() / strides_per_window, open_loans});
}

TEST_TOGETHER(model_of_overlapping_loans) { run_loan_model(0); }
TEST_TOGETHER(model_of_overlapping_loans_under_small_limits) { run_loan_model(8 * largest_request(LOANS)); }
