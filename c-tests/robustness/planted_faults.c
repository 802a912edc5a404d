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

/* In an allocation of its own, since a checker sees a pool as one. */
TEST_ON(ON_CUDA, kernel_overrun) {
  co_raw raw = {.framework = CO_CUDA, .data = new_foreign_buffer(t, 1000), .size = 1000};
  co_mem mem;
  OK(co_mem_from_raw(t->backend, &raw, CO_BLOCKING, &mem));
  OK(LAUNCH(new_kernels(t).ramp, ITEMS(1024), CO_BLOCKING, MEM(own_mem(mem), CO_READ_WRITE),
            VALUE(uint32_t, 0)));
}
