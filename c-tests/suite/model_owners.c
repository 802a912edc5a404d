/* Random work by the library and by the other owners of its exports and imports, with no synchronize that the
 * rules do not demand. Reads are compared only later, so that they do not order anything either. */
#include "bystander.h"
#include "model.h"
#include "partner.h"
#include "routes.h"

/* An epoch starts with new arrays and streams, and frees all that its steps made. */
enum { ARRAYS = 4, STEPS_PER_EPOCH = 60, MAX_PENDING_READS = 12 };

typedef struct array {
  co_tensor handle;
  size_t size;
  uint8_t *expected;
  partner *owner; /* null unless it is imported or exported */
  site *home;
  span shared;
  co_access owners_access;
  bool is_exclusive;
} array;

/* A read by the library, or else by an owner. */
typedef struct pending_read {
  co_mem result;
  snapshot *taken;
  const uint8_t *expected;
  size_t size;
  const char *description;
} pending_read;

typedef struct model {
  world *w;
  const target *unlimited[MAX_TARGETS]; /* for the far end of each site's copies */
  bystander other_thread;
  array arrays[ARRAYS];
  pending_read reads[MAX_PENDING_READS];
  size_t read_count;
  bool is_over;
} model;

static size_t largest_size(void) { return scaled(384 * KIB, 8 * KIB); }

static bool is_import(const array *self) { return self->owner && self->owner->source; }
static bool is_exported(const array *self) { return self->owner && self->owner->exported; }

static void compare_reads(model *m) {
  while (m->read_count > 0) {
    size_t index = pick(m->w, m->read_count);
    pending_read read = m->reads[index];
    m->reads[index] = m->reads[--m->read_count];
    note_step(m->w, read.description);
    if (read.taken)
      CHECK_BYTES(seen_in(read.taken), read.expected, read.size);
    else
      CHECK_RESULT(read.result, read.expected);
  }
}

static void compare_later(model *m, pending_read read, const array *source, const char *reader) {
  read.expected = new_copy(read.expected, read.size);
  read.description =
      new_text("step %zu's read by %s of array %td (%s)", m->w->step, reader, source - m->arrays,
               source->owner ? sharing_name(source->owner->how) : "not shared");
  m->reads[m->read_count++] = read;
  if (m->read_count == MAX_PENDING_READS) compare_reads(m);
}

static sharing pick_sharing(model *m, const site *where, bool is_export) {
  for (;;) {
    origin from = is_export ? EXPORTED : IMPORTED + pick(m->w, 3);
    sharing how = {where->t, from, pick(m->w, FREED_STREAM + 1)};
    if (is_possible(how)) return how;
  }
}

static void create(model *m, array *self) {
  size_t size = random_size(&m->w->random, largest_size() / 64) * 64 - pick(m->w, 64);
  *self = (array){.size = size, .expected = new_bytes(size, 0)};
  if (pick(m->w, 2)) {
    self->handle = new_tensor(size);
  } else {
    memcpy(self->expected, pick_bytes(m->w, size), size);
    self->home = pick_site(m->w);
    self->shared = (span){0, size};
    self->owner = new_partner(pick_sharing(m, self->home, false), self->expected, size);
    self->handle = self->owner->tensor;
  }
  m->other_thread.watched[self - m->arrays] = self->handle.id;
}

static void owner_reads_or_writes(model *m, array *self) {
  span part = pick_span(m->w, self->shared.size);
  uint8_t *expected = self->expected + self->shared.offset + part.offset;
  if (pick(m->w, 8) == 0) delay_partner(self->owner);
  if (self->owners_access == CO_READ || pick(m->w, 2)) {
    snapshot *taken = partner_read(self->owner, part.offset, part.size);
    compare_later(m, (pending_read){.taken = taken, .expected = expected, .size = part.size}, self,
                  "the owner");
  } else {
    memset(expected, pick(m->w, 256), part.size);
    partner_fill(self->owner, part.offset, expected[0], part.size);
  }
}

static void owner_works(model *m, array *self) {
  partner *owner = self->owner;
  if (!owner || self->is_exclusive) return;
  void *usual = owner->stream;
  bool leaves_its_stream = !owner->is_on_host && pick(m->w, 3) == 0;
  if (leaves_its_stream) move_partner(owner, new_foreign_stream(owner->how.t));
  owner_reads_or_writes(m, self);
  bool may_stay_away = owner->how.handover == FREED_STREAM && owner->how.t->info.framework == CO_CUDA;
  if (leaves_its_stream && !may_stay_away) move_partner(owner, usual);
}

/* A consumer's last work may be on a stream that it never named: on OpenCL, only if the tensor goes too. */
static void drop(model *m, array *self) {
  partner *owner = self->owner;
  bool may_linger = owner->how.t->info.framework == CO_CUDA || (!owner->is_on_host && !self->handle.id);
  if (may_linger && pick(m->w, 2)) {
    move_partner(owner, new_foreign_stream(owner->how.t));
    owner_reads_or_writes(m, self);
  }
  end_sharing(owner);
  self->owner = NULL;
}

static void export_or_drop(model *m, array *self) {
  if (is_import(self)) return;
  if (is_exported(self)) {
    if (pick(m->w, 2)) drop(m, self);
    return;
  }
  self->home = pick_site(m->w);
  self->shared = pick_span(m->w, self->size);
  self->owners_access = pick(m->w, 3) ? CO_READ_WRITE : CO_READ;
  co_tensor slice = new_slice(self->handle, self->shared.offset, self->shared.offset + self->shared.size);
  self->owner = new_consumer(pick_sharing(m, self->home, true), slice, self->owners_access);
  OK(co_tensor_free(slice));
}

static void destroy(model *m, array *self) {
  OK(co_tensor_free(self->handle));
  self->handle = (co_tensor){0};
  if (is_exported(self)) drop(m, self);
  if (!is_import(self)) return;
  CHECK_EQ(self->owner->source->deletions, 1);
  snapshot *taken = partner_read(self->owner, 0, self->size);
  compare_later(m, (pending_read){.taken = taken, .expected = self->expected, .size = self->size}, self,
                "the owner, after the deleter,");
}

static void replace(model *m, array *self) {
  if (pick(m->w, 2)) return;
  destroy(m, self);
  create(m, self);
}

static void advise(model *m, array *self) {
  if (pick(m->w, 4)) return;
  OK(co_tensor_advise(self->handle, CO_ADVICE_EXCLUSIVE));
  self->is_exclusive = is_import(self);
}

typedef struct piece {
  co_tensor handle;
  site *where;
  uint8_t *expected;
  size_t size;
  bool is_shared_in_place;
} piece;

/* A slice, and a site on which no export is in the way of that access. */
static piece pick_piece(model *m, array *self, co_access access) {
  span range = self->owner ? self->shared : (span){0, self->size};
  site *where = self->owner && pick(m->w, 2) ? self->home : pick_site(m->w);
  bool is_shared = self->owner != NULL;
  if (is_exported(self)) {
    size_t end = range.offset + range.size;
    span outside = pick(m->w, 2) ? (span){0, range.offset} : (span){end, self->size - end};
    is_shared = outside.size == 0 || pick(m->w, 4);
    if (!is_shared)
      range = outside;
    else if (access != CO_READ || self->owners_access != CO_READ)
      where = self->home;
  }
  span part = pick_span(m->w, range.size);
  size_t begin = range.offset + part.offset;
  return (piece){new_slice(self->handle, begin, begin + part.size), where, self->expected + begin, part.size,
                 is_shared && where == self->home && is_in_place(self->owner->how)};
}

static void borrow(model *m, array *self) {
  co_access access = pick(m->w, 2) ? CO_READ : CO_READ_WRITE;
  piece used = pick_piece(m, self, access);
  site *where = used.where;
  if (pick(m->w, 6) == 0) OK(co_tensor_prefetch(used.handle, where->t->backend));
  co_mem loan = new_loan(used.handle, where->t->backend, access);
  OK(co_tensor_free(used.handle));
  for (size_t uses = 1 + pick(m->w, 2); uses > 0; uses--) {
    if (used.is_shared_in_place && pick(m->w, 2)) owner_works(m, self);
    bool reads = access == CO_READ || pick(m->w, 4) == 0;
    operation op = {pick(m->w, reads ? READING_ROUTES : WRITING_ROUTES), m->unlimited[where - m->w->sites],
                    where->k.axpy, pick_stream(m->w, where)};
    if (reads) {
      pending_read read = {.result = library_read(op, loan), .expected = used.expected, .size = used.size};
      compare_later(m, read, self, new_text("%s on %s", route_name(op.route), where->t->name));
    } else {
      library_write(op, loan, used.expected, random_bits(&m->w->random));
    }
  }
  OK(co_free(loan));
}

static void launch(model *m, array *self) {
  piece y = pick_piece(m, self, CO_READ_WRITE);
  co_grid grid = grid_within(y.size);
  const uint8_t *added = pick_bytes(m->w, y.size);
  co_mem x = new_mem_holding(m->unlimited[y.where - m->w->sites]->backend, added, y.size);
  OK(LAUNCH(y.where->k.axpy, &grid, pick_stream(m->w, y.where), TENSOR(y.handle, CO_READ_WRITE),
            MEM(x, CO_READ), VALUE(uint32_t, 3)));
  apply_axpy(y.expected, added, 3, grid.global[0]);
  OK(co_tensor_free(y.handle));
}

static void evict(model *m, array *self) {
  piece used = pick_piece(m, self, CO_READ);
  co_status refusal = is_import(self) ? CO_ERR_UNSUPPORTED : CO_ERR_BUSY;
  FAILS(used.is_shared_in_place ? refusal : CO_OK, co_tensor_evict(used.handle, used.where->t->backend));
  OK(co_tensor_free(used.handle));
}

static void run_epoch(void *argument) {
  static const struct {
    const char *name;
    void (*run)(model *, array *);
  } actions[] = {{"borrow", borrow},
                 {"borrow", borrow},
                 {"launch", launch},
                 {"evict", evict},
                 {"advise", advise},
                 {"owner works", owner_works},
                 {"owner works", owner_works},
                 {"export or drop", export_or_drop},
                 {"export or drop", export_or_drop},
                 {"replace", replace}};
  model *m = argument;
  for (site *each = m->w->sites; each < m->w->sites + m->w->site_count; each++)
    for (size_t i = 0; i < STREAMS_PER_SITE; i++) each->streams[i] = new_stream(each->t->backend);
  for (size_t i = 0; i < ARRAYS; i++) create(m, &m->arrays[i]);
  for (size_t step = 0; step < STEPS_PER_EPOCH && !m->is_over; step++) {
    size_t index = pick(m->w, COUNT(actions));
    note_step(m->w, actions[index].name);
    actions[index].run(m, &m->arrays[pick(m->w, ARRAYS)]);
    m->is_over = !next_step(m->w, scaled(5000, 240));
  }
  note_step(m->w, "the end of an epoch");
  for (array *each = m->arrays; each < m->arrays + ARRAYS; each++) {
    if (is_exported(each)) drop(m, each);
    CHECK_TENSOR(each->handle, pick_site(m->w)->t->backend, each->expected);
    destroy(m, each);
  }
  compare_reads(m);
}

static void run_epochs(void *argument) {
  model *m = argument;
  while (!m->is_over) run_scoped(run_epoch, m);
}

static model *new_model(uint64_t memory_limit) {
  for (size_t i = 0; i < chosen_target_count(); i++)
    if (is_oclgrind(&chosen_targets()[i])) SKIP("Oclgrind is not thread-safe, and the owner calls it too");
  model *m = new_bytes(sizeof *m, 0);
  m->w = new_world(memory_limit);
  m->other_thread.block_size = largest_size();
  m->other_thread.target_count = m->w->site_count;
  for (size_t i = 0; i < m->w->site_count; i++) {
    m->unlimited[i] = limited(m->w->sites[i].t, 0);
    m->other_thread.targets[i] = m->w->sites[i].t;
  }
  return m;
}

/* Alone, a seed repeats exactly, and no other thread's wait hides a missing one. */
TEST_TOGETHER(model_of_other_owners) { run_epochs(new_model(0)); }

TEST_TOGETHER(model_of_other_owners_beside_a_second_thread) {
  model *m = new_model(16 * largest_size());
  run_beside(&m->other_thread, run_epochs, m);
}
