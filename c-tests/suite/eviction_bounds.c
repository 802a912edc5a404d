/* A request evicts only what it needs. */
#include "crowd.h"

#define ROOM (scaled(128 * MIB, 4 * MIB))

typedef struct mix {
  size_t tensor_size, plain_every;
} mix;

static void make_requests(const target *t, const void *argument) {
  const mix *chosen = argument;
  const crowd *tensors = new_crowd(limited(t, ROOM), ROOM, chosen->tensor_size, chosen->plain_every);
  foreach (size_t, request, ROOM / 8, 1000, ROOM / 40 + 1, ROOM / 5) {
    note("%zu bytes among tensors of %zu, with plain memory every %zu", request, chosen->tensor_size,
         chosen->plain_every);
    check_modest_eviction(tensors, request);
  }
  check_crowd(tensors);
}

TEST(request_evicts_at_most_twice_its_size) {
  foreach (size_t, size, ROOM / 32, ROOM / 128, ROOM / 440)
    run_on_new_backend(make_requests, t, &(mix){size, 0});
}

TEST(request_evicts_at_most_twice_its_size_among_plain_memory) {
  foreach (mix, chosen, {ROOM / 128, 50}, {ROOM / 440, 10}) run_on_new_backend(make_requests, t, &chosen);
}

TEST(request_beyond_the_limit_evicts_nothing) {
  const crowd *tensors = new_crowd(limited(t, ROOM / 4), ROOM / 4, ROOM / 128, 0);
  check_hopeless_request(tensors, ROOM / 4 + 1);
  check_crowd(tensors);
}

TEST(request_that_plain_memory_blocks_evicts_nothing) {
  const target *small = limited(t, ROOM / 4);
  new_mem(small->backend, ROOM / 8);
  const crowd *tensors = new_crowd(small, ROOM / 8, ROOM / 128, 0);
  check_hopeless_request(tensors, ROOM / 8 + 1);
  check_crowd(tensors);
}

TEST(request_that_loans_block_evicts_nothing) {
  const crowd *tensors = new_crowd(limited(t, ROOM / 4), ROOM / 4, ROOM / 128, 0);
  size_t lent = 0;
  for (size_t i = 0; i < tensors->count; i += 2, lent += tensors->size)
    new_loan(tensors->tensors[i], tensors->t->backend, CO_READ);
  check_hopeless_request(tensors, ROOM / 4 - lent + 1);
  check_crowd(tensors);
}

/* There are bytes enough, but a pool may find no way to put them side by side. */
TEST(request_among_scattered_loans_succeeds_or_evicts_nothing) {
  const crowd *tensors = new_crowd(limited(t, ROOM / 2), ROOM / 2, ROOM / 512, 0);
  const target *small = tensors->t;
  size_t lent = (tensors->count + 3) / 4;
  co_mem *loans = new_bytes(lent * sizeof *loans, 0), mem;
  void **addresses = new_bytes(lent * sizeof *addresses, 0);
  for (size_t i = 0; i < lent; i++) {
    loans[i] = new_loan(tensors->tensors[4 * i], small->backend, CO_READ);
    addresses[i] = raw_memory(small, loans[i], CO_READ, CO_BLOCKING);
  }
  uint64_t before = settled_stats(small).evicted_bytes, allowed = 0;
  co_status status = co_alloc(small->backend, ROOM / 16, &mem);
  if (status == CO_OK) {
    OK(co_fill(own_mem(mem), 0, ROOM / 16, "\xee", 1, CO_BLOCKING));
    allowed = ROOM / 8 + tensors->size;
  } else {
    FAILS(CO_ERR_OUT_OF_MEMORY, status);
  }
  CHECK_LE(settled_stats(small).evicted_bytes - before, allowed);
  for (size_t i = 0; i < lent; i++) CHECK(raw_memory(small, loans[i], CO_READ, CO_BLOCKING) == addresses[i]);
  check_crowd(tensors);
}

TEST(making_room_keeps_the_results_of_queued_work) {
  const crowd *tensors = new_crowd(limited(t, ROOM / 4), ROOM / 4, ROOM / 512, 0);
  const target *small = tensors->t;
  co_stream stream = new_stream(small->backend);
  for (size_t i = 0; i < tensors->count; i++) {
    if (i == tensors->count / 2) delay_stream(small, stream);
    co_mem loan = new_loan(tensors->tensors[i], small->backend, CO_READ_WRITE);
    OK(co_fill(loan, 0, tensors->size, &(uint8_t){i}, 1, stream));
    OK(co_free(loan));
  }
  OK(co_fill(new_mem(small->backend, ROOM / 16), 0, ROOM / 16, "\xee", 1, CO_BLOCKING));
  for (size_t i = 0; i < tensors->count; i++)
    CHECK_MEM_FILLED(new_loan(tensors->tensors[i], t->backend, CO_READ), 0, (uint8_t)i, tensors->size);
}
