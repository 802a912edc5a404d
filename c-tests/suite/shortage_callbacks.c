/* co_backend_on_shortage. */
#include "pressure.h"

#define BLOCK (scaled(2 * MIB, 64 * KIB))

/* A backend with room for four blocks, and what its callback does and sees. */
typedef struct neighbour {
  const target *t;
  void (*react)(struct neighbour *self);
  co_mem cache;
  co_tensor tensor;
  size_t calls, needed;
  uint64_t evicted_when_called;
  outcome reaction;
} neighbour;

static void react(void *argument) {
  neighbour *self = argument;
  self->evicted_when_called = stats_of(self->t->backend).evicted_bytes;
  if (self->react) self->react(self);
}

/* A failed check must not jump across the library's frames. */
static void on_shortage(size_t needed, void *user) {
  neighbour *self = user;
  self->calls++;
  self->needed = needed;
  if (run_guarded(react, self) != PASSED) self->reaction = FAILED;
}

static neighbour *new_neighbour(const target *t, void (*reaction)(neighbour *)) {
  neighbour *self = new_copy(&(neighbour){.react = reaction}, sizeof *self);
  self->t = limited(t, 4 * BLOCK);
  OK(co_backend_on_shortage(self->t->backend, on_shortage, self));
  return self;
}

static void refuse_a_block(const neighbour *self) {
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(self->t->backend, BLOCK, &(co_mem){0}));
}

TEST(shortage_is_announced_once_before_each_failure) {
  neighbour *self = new_neighbour(t, NULL);
  for (int i = 0; i < 4; i++) new_mem(self->t->backend, BLOCK);
  CHECK_EQ(self->calls, 0);
  refuse_a_block(self);
  CHECK(self->calls == 1 && self->needed == BLOCK);
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(new_tensor(BLOCK), self->t->backend, CO_READ, &(co_mem){0}));
  CHECK_EQ(self->calls, 2);
}

TEST(shortage_is_announced_once_before_several_evictions) {
  neighbour *self = new_neighbour(t, NULL);
  for (size_t i = 0; i < 4; i++) new_tensor_holding(self->t->backend, noise(BLOCK, i), BLOCK);
  new_mem(self->t->backend, 3 * BLOCK);
  CHECK_EQ(self->calls, 1);
  CHECK_EQ(self->evicted_when_called, 0);
  CHECK_LE(3 * BLOCK, settled_stats(self->t).evicted_bytes);
}

TEST(shortage_is_not_announced_while_freed_memory_will_do) {
  neighbour *self = new_neighbour(t, NULL);
  teach_pool(new_batch(self->t, 0, 4 * BLOCK, BLOCK, BLOCK));
  new_mem(self->t->backend, 4 * BLOCK);
  CHECK_EQ(self->calls, 0);
}

static void drop_cache(neighbour *self) { OK(co_free(self->cache)); }

TEST(shortage_that_the_callback_ends_evicts_nothing) {
  neighbour *self = new_neighbour(t, drop_cache);
  self->cache = new_mem(self->t->backend, 2 * BLOCK);
  new_tensor_holding(self->t->backend, noise(2 * BLOCK, 1), 2 * BLOCK);
  CHECK_MEM_FILLED(new_mem(self->t->backend, 2 * BLOCK), 0, 0, 2 * BLOCK);
  CHECK(self->calls == 1 && self->reaction == PASSED);
  CHECK_EQ(settled_stats(self->t).evicted_bytes, 0);
}

/* Takes each kind of lock that the waiting request could hold. */
static void use_the_library(size_t index, void *argument) {
  (void)index;
  neighbour *self = argument;
  co_backend backend = self->t->backend;
  OK(co_backend_trim(backend));
  OK(co_backend_synchronize(backend));
  OK(co_backend_report(backend, NULL, 0, &(size_t){0}));
  CHECK_MEM_FILLED(self->cache, 0, 0, KIB);
  OK(co_free(new_mem_with(backend, KIB, CO_MEM_PINNED)));
  CHECK_TENSOR(self->tensor, backend, noise(BLOCK, 1));
  OK(co_tensor_evict(self->tensor, backend));
}

static void use_the_library_here(neighbour *self) { use_the_library(0, self); }
static void use_the_library_on_a_thread(neighbour *self) { run_threads(1, use_the_library, self); }

TEST(shortage_callback_may_call_the_library) {
  foreach (bool, on_a_thread, false, true) {
    neighbour *self = new_neighbour(t, on_a_thread ? use_the_library_on_a_thread : use_the_library_here);
    self->cache = new_mem(self->t->backend, 3 * BLOCK);
    self->tensor = new_tensor_holding(self->t->backend, noise(BLOCK, 1), BLOCK);
    co_tensor absent = new_tensor_holding(t->backend, noise(BLOCK, 2), BLOCK);
    CHECK_TENSOR(absent, self->t->backend, noise(BLOCK, 2));
    CHECK(self->calls == 1 && self->reaction == PASSED);
    CHECK_TENSOR(self->tensor, t->backend, noise(BLOCK, 1));
  }
}

static void read_the_tensor_on_the_host(neighbour *self) {
  CHECK_TENSOR(self->tensor, new_host()->backend, noise(BLOCK, 1));
  drop_cache(self);
}

TEST(shortage_callback_may_read_the_tensor_that_needs_room) {
  neighbour *self = new_neighbour(t, read_the_tensor_on_the_host);
  self->cache = new_mem(self->t->backend, 4 * BLOCK);
  self->tensor = new_tensor_holding(t->backend, noise(BLOCK, 1), BLOCK);
  CHECK_TENSOR(self->tensor, self->t->backend, noise(BLOCK, 1));
  CHECK(self->calls == 1 && self->reaction == PASSED);
}

static void run_short_again(neighbour *self) {
  CHECK_EQ(self->calls, 1);
  refuse_a_block(self);
}

TEST(shortage_inside_the_callback_does_not_call_it_again) {
  neighbour *self = new_neighbour(t, run_short_again);
  new_mem(self->t->backend, 4 * BLOCK);
  refuse_a_block(self);
  CHECK(self->calls == 1 && self->reaction == PASSED);
}

static void remove_callback(neighbour *self) { OK(co_backend_on_shortage(self->t->backend, NULL, NULL)); }

TEST(shortage_callback_can_be_replaced_or_removed) {
  neighbour *first = new_neighbour(t, NULL), *second = new_copy(first, sizeof *first);
  new_mem(first->t->backend, 4 * BLOCK);
  remove_callback(first);
  refuse_a_block(first);
  OK(co_backend_on_shortage(first->t->backend, on_shortage, first));
  second->react = remove_callback;
  OK(co_backend_on_shortage(first->t->backend, on_shortage, second));
  refuse_a_block(first);
  refuse_a_block(first);
  CHECK(first->calls == 0 && second->calls == 1 && second->reaction == PASSED);
}

TEST(shortage_of_one_backend_is_not_announced_to_another) {
  neighbour *full = new_neighbour(t, NULL), *other = new_neighbour(t, NULL);
  new_mem(full->t->backend, 4 * BLOCK);
  refuse_a_block(full);
  CHECK(full->calls == 1 && other->calls == 0);
}

TEST(shortage_callback_ends_with_its_backend) {
  neighbour *self = new_neighbour(t, NULL);
  co_kernel ramp = new_kernels(self->t).ramp;
  new_mem(self->t->backend, 4 * BLOCK);
  OK(co_backend_free(self->t->backend));
  FAILS(CO_ERR_OUT_OF_MEMORY,
        LAUNCH(ramp, ITEMS(KIB), CO_BLOCKING, TENSOR(new_tensor(BLOCK), CO_DISCARD), VALUE(uint32_t, 0)));
  CHECK_EQ(self->calls, 0);
}

TEST(shortage_callback_outlives_a_selected_backend) {
  neighbour *self = new_neighbour(t, NULL);
  co_backend selected;
  OK(co_backend_select(self->t->backend, 0, &selected));
  OK(co_backend_free(selected));
  new_mem(self->t->backend, 4 * BLOCK);
  refuse_a_block(self);
  CHECK_EQ(self->calls, 1);
}

typedef struct slow_callback {
  co_backend backend;
  atomic_bool has_begun, has_ended;
} slow_callback;

static void take_a_while(size_t needed, void *user) {
  (void)needed;
  slow_callback *self = user;
  self->has_begun = true;
  pause_for(0.1);
  self->has_ended = true;
}

static void run_short_or_remove(size_t index, void *argument) {
  slow_callback *self = argument;
  if (index == 0) {
    FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(self->backend, BLOCK, &(co_mem){0}));
    return;
  }
  while (!self->has_begun) pause_for(0.001);
  OK(co_backend_on_shortage(self->backend, NULL, NULL));
  CHECK(self->has_ended);
}

TEST(shortage_callback_is_over_when_its_removal_returns) {
  slow_callback self = {.backend = limited(t, BLOCK)->backend};
  new_mem(self.backend, BLOCK);
  OK(co_backend_on_shortage(self.backend, take_a_while, &self));
  run_threads(2, run_short_or_remove, &self);
}

typedef struct two_callbacks {
  slow_callback slow;
  co_backend remover;
  atomic_bool ended_before_removal;
} two_callbacks;

static void remove_the_other(size_t needed, void *user) {
  (void)needed;
  two_callbacks *self = user;
  while (!self->slow.has_begun) pause_for(0.001);
  co_backend_on_shortage(self->slow.backend, NULL, NULL);
  self->ended_before_removal = self->slow.has_ended;
}

static void run_short(size_t index, void *argument) {
  const two_callbacks *self = argument;
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(index == 0 ? self->slow.backend : self->remover, MIB, &(co_mem){0}));
}

TEST(removal_from_another_callback_waits_for_other_threads) {
  two_callbacks self = {.slow.backend = limited(t, MIB)->backend, .remover = limited(t, MIB)->backend};
  new_mem(self.slow.backend, MIB);
  new_mem(self.remover, MIB);
  OK(co_backend_on_shortage(self.slow.backend, take_a_while, &self.slow));
  OK(co_backend_on_shortage(self.remover, remove_the_other, &self));
  run_threads(2, run_short, &self);
  CHECK(self.ended_before_removal);
}
