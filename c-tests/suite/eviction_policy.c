/* Which tensors stay: loops over layers, random and skewed use, and CO_ADVICE_KEEP. */
#include "pressure.h"

/* Equal tensors that start on the host, and a backend with room for some of them. */
typedef struct shelf {
  const target *t;
  size_t count, size;
  co_tensor *tensors;
} shelf;

static shelf new_shelf(const target *t, size_t count, size_t room, size_t size) {
  shelf self = {limited(t, room * size), count, size, new_bytes(count * sizeof(co_tensor), 0)};
  co_backend host = new_host()->backend;
  for (size_t i = 0; i < count; i++) self.tensors[i] = new_tensor_holding(host, noise(size, i), size);
  return self;
}

static size_t moves_so_far(const shelf *self) { return settled_stats(self->t).bytes_in / self->size; }

/* Uses the tensors from `begin` to before `end`, and returns how many had to be brought in. */
static size_t pass_over(const shelf *self, size_t begin, size_t end, co_access access) {
  size_t before = moves_so_far(self);
  for (size_t i = begin; i < end; i++) use_tensor(self->tensors[i], self->t, access);
  return moves_so_far(self) - before;
}

static void check_shelf(const shelf *self) {
  for (size_t i = 0; i < self->count; i++)
    CHECK_TENSOR(self->tensors[i], self->t->backend, noise(self->size, i));
}

#define LAYER (scaled(2 * MIB, 64 * KIB))
enum { LAYERS = 16, ROOM_FOR_LAYERS = 14, PASSES = 40 };

static void check_passes(const shelf *layers, co_access access) {
  CHECK_EQ(pass_over(layers, 0, LAYERS, access), LAYERS);
  /* Only the second pass shows that this is a loop. */
  pass_over(layers, 0, LAYERS, access);
  for (int pass = 3; pass <= PASSES; pass++) {
    note("pass %d, access %u", pass, access);
    CHECK_LE(pass_over(layers, 0, LAYERS, access), 3);
  }
  check_shelf(layers);
}

TEST(loop_over_16_layers_with_room_for_14_moves_at_most_3) {
  foreach (co_access, access, CO_READ, CO_READ_WRITE) {
    shelf layers = new_shelf(t, LAYERS, ROOM_FOR_LAYERS, LAYER);
    check_passes(&layers, access);
  }
}

TEST(loop_over_16_slices_with_room_for_14_moves_at_most_3) {
  shelf layers = new_shelf(t, LAYERS, ROOM_FOR_LAYERS, LAYER);
  co_tensor whole = new_tensor(LAYERS * LAYER);
  co_backend host = new_host()->backend;
  for (size_t i = 0; i < LAYERS; i++) {
    layers.tensors[i] = new_slice(whole, i * LAYER, (i + 1) * LAYER);
    write_tensor(layers.tensors[i], host, noise(LAYER, i));
  }
  check_passes(&layers, CO_READ);
}

TEST(loop_of_launches_over_16_layers_with_room_for_14_moves_at_most_3) {
  shelf layers = new_shelf(t, LAYERS, ROOM_FOR_LAYERS, LAYER);
  co_kernel axpy = new_kernels(layers.t).axpy;
  co_mem activations = new_mem(t->backend, KIB);
  co_stream stream = new_stream(layers.t->backend);
  uint8_t *expected = new_bytes(KIB, 0);
  for (int pass = 1; pass <= PASSES; pass++) {
    note("pass %d", pass);
    size_t before = moves_so_far(&layers);
    for (size_t i = 0; i < LAYERS; i++) {
      /* Two uses in a row, as of a layer's weights by two kernels, are not yet a sign of a hot tensor. */
      for (int use = 0; use < 2; use++) {
        OK(LAUNCH(axpy, ITEMS(KIB), stream, MEM(activations, CO_READ_WRITE),
                  TENSOR(layers.tensors[i], CO_READ), VALUE(uint32_t, 3)));
        apply_axpy(expected, noise(LAYER, i), 3, KIB);
      }
    }
    if (pass > 2) CHECK_LE(moves_so_far(&layers) - before, 3);
  }
  CHECK_MEM(activations, 0, expected, KIB);
}

TEST(loop_that_prefetches_far_ahead_moves_few_layers) {
  foreach (size_t, distance, 1, 4, 8) {
    shelf layers = new_shelf(t, LAYERS, ROOM_FOR_LAYERS, 64 * KIB);
    size_t before = 0;
    for (size_t step = 0; step < 20 * LAYERS; step++) {
      if (step == 10 * LAYERS) before = moves_so_far(&layers);
      OK(co_tensor_prefetch(layers.tensors[(step + distance) % LAYERS], layers.t->backend));
      use_tensor(layers.tensors[step % LAYERS], layers.t, CO_READ);
      OK(co_backend_synchronize(layers.t->backend));
    }
    note("%zu ahead", distance);
    CHECK_LE(moves_so_far(&layers) - before, 10 * LAYERS / 2);
    check_shelf(&layers);
  }
}

TEST(loop_over_kept_layers_moves_at_most_3) {
  shelf layers = new_shelf(t, LAYERS, ROOM_FOR_LAYERS, 64 * KIB);
  for (size_t i = 0; i < LAYERS; i++) OK(co_tensor_advise(layers.tensors[i], CO_ADVICE_KEEP));
  check_passes(&layers, CO_READ);
}

TEST(loops_that_fit_by_themselves_move_only_when_they_take_turns) {
  shelf layers = new_shelf(t, 2 * LAYERS, LAYERS + 4, 64 * KIB);
  for (size_t pass = 0; pass < 24; pass++) {
    size_t first = pass / 4 % 2 * LAYERS, moves = pass_over(&layers, first, first + LAYERS, CO_READ);
    note("pass %zu", pass);
    if (pass % 4 > 0) CHECK_EQ(moves, 0);
  }
}

enum { TENSORS = 128, SMALL_TENSOR = 16 * KIB };

/* Which tensor is used at that step. */
typedef size_t pattern(rng *random, size_t step);

static size_t uniform(rng *random, size_t step) { return (void)step, random_below(random, TENSORS); }
static size_t skewed(rng *random, size_t step) { return (void)step, random_size(random, TENSORS) - 1; }
static size_t drifting(rng *random, size_t step) { return (step / 16 + skewed(random, step)) % TENSORS; }

static size_t hot_set_that_jumps(rng *random, size_t step) {
  bool is_hot = random_below(random, 10) > 0;
  return (step / 500 * 40 + random_below(random, is_hot ? 24 : TENSORS)) % TENSORS;
}

static size_t forwards_and_backwards(rng *random, size_t step) {
  (void)random;
  return step / TENSORS % 2 ? TENSORS - 1 - step % TENSORS : step % TENSORS;
}

/* `order` lists the resident tensors, latest first, with TENSORS for an empty place. */
static bool lru_misses(size_t *order, size_t room, size_t used) {
  size_t place = 0;
  while (place < room - 1 && order[place] != used) place++;
  bool missed = order[place] != used;
  memmove(order + 1, order, place * sizeof *order);
  order[0] = used;
  return missed;
}

static void compare_with_lru(const target *t, pattern *next) {
  foreach (size_t, room, TENSORS / 4, TENSORS * 3 / 4) {
    shelf tensors = new_shelf(t, TENSORS, room, SMALL_TENSOR);
    size_t order[TENSORS], lru_moves = 0;
    for (size_t i = 0; i < room; i++) order[i] = TENSORS;
    rng random = {options.seed};
    for (size_t step = 0; step < scaled(4000, 1000); step++) {
      size_t used = next(&random, step);
      use_tensor(tensors.tensors[used], tensors.t, CO_READ);
      lru_moves += lru_misses(order, room, used);
    }
    note("room for %zu of %d", room, TENSORS);
    CHECK_LE(moves_so_far(&tensors), lru_moves + lru_moves / 10);
    check_shelf(&tensors);
  }
}

TEST(random_use_moves_little_more_than_lru) { compare_with_lru(t, uniform); }
TEST(skewed_use_moves_little_more_than_lru) { compare_with_lru(t, skewed); }
TEST(drifting_skewed_use_moves_little_more_than_lru) { compare_with_lru(t, drifting); }
TEST(jumping_skewed_use_moves_little_more_than_lru) { compare_with_lru(t, hot_set_that_jumps); }
TEST(use_forwards_and_backwards_moves_little_more_than_lru) { compare_with_lru(t, forwards_and_backwards); }

static void compare_mixed_sizes_with_lru(const target *t, pattern *next) {
  rng random = {options.seed};
  size_t sizes[TENSORS], order[TENSORS], resident = 0, held = 0, total = 0, lru_bytes = 0;
  co_tensor tensors[TENSORS];
  co_backend host = new_host()->backend;
  for (size_t i = 0; i < TENSORS; i++) {
    total += sizes[i] = 256 * random_size(&random, scaled(4096, 256));
    tensors[i] = new_tensor_holding(host, noise(sizes[i], i), sizes[i]);
  }
  const target *small = limited(t, total / 2);
  for (size_t step = 0; step < scaled(4000, 1000); step++) {
    size_t used = next(&random, step), place = 0;
    use_tensor(tensors[used], small, CO_READ);
    while (place < resident && order[place] != used) place++;
    if (place == resident) {
      for (held += sizes[used]; held > total / 2;) held -= sizes[order[--resident]];
      lru_bytes += sizes[used];
      place = resident++;
    }
    memmove(order + 1, order, place * sizeof *order);
    order[0] = used;
  }
  /* The ideal has no gaps between its tensors, so a real pool holds somewhat fewer. */
  CHECK_LE(settled_stats(small).bytes_in, lru_bytes + lru_bytes / 7);
  for (size_t i = 0; i < TENSORS; i++) CHECK_TENSOR(tensors[i], small->backend, noise(sizes[i], i));
}

TEST(use_of_mixed_sizes_moves_little_more_than_lru) {
  compare_mixed_sizes_with_lru(t, uniform);
  compare_mixed_sizes_with_lru(t, skewed);
}

TEST(loop_that_has_ended_gives_way_to_a_new_working_set) {
  shelf layers = new_shelf(t, 2 * LAYERS, ROOM_FOR_LAYERS, SMALL_TENSOR);
  for (int pass = 0; pass < 10; pass++) pass_over(&layers, 0, LAYERS, CO_READ);
  for (int pass = 0; pass < 3; pass++) pass_over(&layers, LAYERS, LAYERS + 10, CO_READ);
  CHECK_EQ(pass_over(&layers, LAYERS, LAYERS + 10, CO_READ), 0);
}

TEST(kept_tensors_outlast_all_others) {
  shelf tensors = new_shelf(t, 12, 4, LAYER);
  /* Advice may come before or after the bytes do, and with other advice. */
  OK(co_tensor_advise(tensors.tensors[0], CO_ADVICE_KEEP));
  CHECK_EQ(pass_over(&tensors, 0, 2, CO_READ), 2);
  OK(co_tensor_advise(tensors.tensors[1], CO_ADVICE_KEEP | CO_ADVICE_EXCLUSIVE));
  OK(co_tensor_advise(tensors.tensors[1], 0));
  rng random = {options.seed};
  for (int pass = 0; pass < 3; pass++) pass_over(&tensors, 2, 12, CO_READ_WRITE);
  for (int i = 0; i < 50; i++) use_tensor(tensors.tensors[2 + random_below(&random, 10)], tensors.t, CO_READ);
  OK(co_free(new_mem(tensors.t->backend, 2 * LAYER)));
  CHECK_EQ(pass_over(&tensors, 0, 2, CO_READ), 0);
  check_shelf(&tensors);
}

TEST(kept_tensor_goes_when_nothing_else_is_left_and_stays_kept) {
  shelf tensors = new_shelf(t, 8, 4, LAYER);
  OK(co_tensor_advise(tensors.tensors[0], CO_ADVICE_KEEP));
  pass_over(&tensors, 0, 4, CO_READ_WRITE);
  OK(co_free(new_mem(tensors.t->backend, 4 * LAYER)));
  CHECK_EQ(pass_over(&tensors, 0, 8, CO_READ), 8);
  CHECK_EQ(pass_over(&tensors, 0, 1, CO_READ), 0);
  check_shelf(&tensors);
}

TEST(kept_tensors_make_room_for_one_another) {
  shelf tensors = new_shelf(t, 8, 4, LAYER);
  for (size_t i = 0; i < 8; i++) OK(co_tensor_advise(tensors.tensors[i], CO_ADVICE_KEEP));
  pass_over(&tensors, 0, 8, CO_READ_WRITE);
  check_shelf(&tensors);
}

TEST_ON(ON_DRIVERS, kept_tensor_can_be_evicted_on_request) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(LAYER, 1), LAYER);
  OK(co_tensor_advise(tensor, CO_ADVICE_KEEP));
  OK(co_tensor_evict(tensor, t->backend));
  CHECK_EQ(settled_stats(t).live_bytes, 0);
  CHECK_TENSOR(tensor, t->backend, noise(LAYER, 1));
}
