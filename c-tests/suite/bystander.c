#include "bystander.h"

/* Enough to press on a small limit. */
enum { OWN_TENSORS = 24 };

typedef struct company {
  bystander *bystander;
  void (*body)(void *);
  void *argument;
  atomic_bool has_started, is_over;
  rng random;
  co_tensor tensors[OWN_TENSORS];
} company;

static void evict_watched(company *self, co_backend backend) {
  for (size_t i = 0; i < WATCHED_TENSORS; i++) {
    co_tensor tensor = {self->bystander->watched[i]};
    if (!tensor.id) continue;
    co_status status = co_tensor_evict(tensor, backend);
    if (status != CO_ERR_BUSY && status != CO_ERR_UNSUPPORTED && status != CO_ERR_STALE_HANDLE) OK(status);
  }
}

static void take_a_turn(void *argument) {
  company *self = argument;
  const bystander *plan = self->bystander;
  co_backend backend = plan->targets[random_below(&self->random, plan->target_count)]->backend;
  size_t size = random_size(&self->random, plan->block_size),
         index = random_below(&self->random, OWN_TENSORS);
  co_mem mem = new_mem_holding(backend, noise(size, index), size);
  if (index % 4 == 0) evict_watched(self, backend);
  char report[256];
  for (int i = 0; i < 16; i++) OK(co_backend_report(backend, report, sizeof report, &(size_t){0}));
  CHECK_TENSOR(self->tensors[index], backend, noise(plan->block_size, index));
  CHECK_MEM(mem, 0, noise(size, index), size);
}

static void set_flag(void *flag) { *(atomic_bool *)flag = true; }

static void play_part(size_t index, void *argument) {
  company *self = argument;
  defer(set_flag, &self->is_over);
  if (index == 0) {
    while (!self->has_started && !self->is_over) pause_for(0.0001);
    self->body(self->argument);
    return;
  }
  note("the second thread");
  while (!self->is_over) {
    run_scoped(take_a_turn, self);
    self->has_started = true;
  }
}

void run_beside(bystander *self, void (*body)(void *), void *argument) {
  company both = {self, body, argument, .random = {options.seed}};
  co_backend host = new_host()->backend;
  for (size_t i = 0; i < OWN_TENSORS; i++)
    both.tensors[i] = new_tensor_holding(host, noise(self->block_size, i), self->block_size);
  run_threads(2, play_part, &both);
}
