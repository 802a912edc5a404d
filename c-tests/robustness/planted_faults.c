/* Deliberate faults. They run under the suite's own harness, and `sanitize` requires each to be caught. */
#include "foreign.h"
#include "harness.h"
#include "kernels.h"

/* The overrun stays within malloc's padding, so only a checker notices it. */
TEST_ON(ON_NATIVE | ON_CUDA, host_overrun) {
  OK(co_sync_out(new_mem(t->backend, 100), 0, new_bytes(99, 0), 100));
}

static void lose_raw_memory(size_t index, void *argument) {
  (void)index;
  co_raw forgotten;
  OK(co_mem_into_raw(new_mem(((const target *)argument)->backend, 100), &forgotten));
}

/* On a thread, so that no stale pointer stays on a stack. */
TEST_ON(ON_NATIVE, leak) { run_threads(1, lose_raw_memory, (void *)t); }

/* A checker sees a pool as one allocation, so it catches the rest only with COASTER_POOL=off. */
static volatile char *new_host_block(const target *t, co_mem *mem) {
  *mem = new_mem(t->backend, 1000);
  return raw_memory(t, *mem, CO_READ_WRITE, CO_BLOCKING);
}

TEST_ON(ON_NATIVE, block_overrun) { new_host_block(t, &(co_mem){0})[1000] = 1; }

TEST_ON(ON_NATIVE, block_use_after_free) {
  co_mem mem;
  volatile char *bytes = new_host_block(t, &mem);
  OK(co_free(mem));
  bytes[500] = 1;
}

TEST_ON(ON_CUDA, kernel_overrun) {
  OK(LAUNCH(new_kernels(t).ramp, ITEMS(1024), CO_BLOCKING, MEM(new_mem(t->backend, 1000), CO_READ_WRITE),
            VALUE(uint32_t, 0)));
}

TEST_ON(ON_CUDA, kernel_use_after_free) {
  co_kernel ramp = new_kernels(t).ramp;
  co_mem freed = new_mem(t->backend, 1024), alias;
  co_raw raw = {.framework = CO_CUDA, .data = raw_memory(t, freed, CO_READ_WRITE, CO_BLOCKING), .size = 1024};
  OK(co_mem_from_raw(t->backend, &raw, CO_BLOCKING, &alias));
  own_mem(alias);
  OK(co_free(freed));
  OK(LAUNCH(ramp, ITEMS(1024), CO_BLOCKING, MEM(alias, CO_READ_WRITE), VALUE(uint32_t, 0)));
}
