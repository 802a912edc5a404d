#include "crowd.h"

const crowd *new_crowd(const target *t, size_t room, size_t size, size_t plain_every) {
  size_t most = room / size + 2;
  crowd *self = new_copy(&(crowd){t, 0, size, new_bytes(most * sizeof(co_tensor), 0)}, sizeof *self);
  while (stats_of(t->backend).evicted_bytes == 0) {
    CHECK(self->count < most);
    if (plain_every && self->count % plain_every == 0) new_mem_with(t->backend, size, CO_MEM_UNINITIALIZED);
    self->tensors[self->count] = new_tensor_holding(t->backend, noise(size, self->count), size);
    self->count++;
    OK(co_backend_synchronize(t->backend));
  }
  rng random = {options.seed};
  for (size_t i = 0; i < 4 * self->count; i++)
    use_tensor(self->tensors[random_below(&random, self->count)], t, CO_READ_WRITE);
  return self;
}

void check_crowd(const crowd *self) {
  co_backend host = new_host()->backend;
  for (size_t i = 0; i < self->count; i++) CHECK_TENSOR(self->tensors[i], host, noise(self->size, i));
}

void check_modest_eviction(const crowd *self, size_t request) {
  co_stats before = settled_stats(self->t);
  co_mem mem = new_mem_with(self->t->backend, request, CO_MEM_UNINITIALIZED);
  co_stats after = settled_stats(self->t);
  CHECK_LE(after.evicted_bytes - before.evicted_bytes, 2 * request + self->size);
  CHECK_LE(before.live_bytes + request, after.live_bytes + 2 * request + self->size);
  /* Should a tensor still think that it lies here, this spoils it. */
  OK(co_fill(mem, 0, request, "\xee", 1, CO_BLOCKING));
}

void check_hopeless_request(const crowd *self, size_t request) {
  co_stats before = settled_stats(self->t);
  co_mem refused;
  FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc(self->t->backend, request, &refused));
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(new_tensor(request), self->t->backend, CO_DISCARD, &refused));
  co_stats after = settled_stats(self->t);
  CHECK_EQ(after.evicted_bytes, before.evicted_bytes);
  CHECK_EQ(after.live_bytes, before.live_bytes);
}
