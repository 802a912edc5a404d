/* What the library may take from its host: address space, pinned memory and idle CPU time. */
#include "children.h"
#include "process.h"
#include "scene.h"

#include <fake_cuda.h>
#include <fake_opencl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

enum { HEADROOM = 256 * MIB, BLOCK = 8 * MIB };

static void exhaust_address_space(void *argument) {
  const target *t = argument;
  co_mem mem, last = {0};
  co_status status;
  for (size_t count = 0; (status = co_alloc(t->backend, BLOCK, &mem)) == CO_OK; count++) {
    CHECK_LE(count * BLOCK, 4 * (size_t)HEADROOM);
    last = own_mem(mem);
  }
  FAILS(CO_ERR_OUT_OF_MEMORY, status);
  /* There may be no room left for a worker's stack or for staging. */
  status = co_sync_in(last, 0, noise(BLOCK, 1), BLOCK);
  if (status != CO_OK) FAILS(CO_ERR_OUT_OF_MEMORY, status);
}

SCOPED_CHILD(allocate_under_a_cap) {
  const target *t = own_target(device);
  noise(BLOCK, 1);
  rlim_t cap = mapped_bytes() + HEADROOM;
  CHECK_EQ(setrlimit(RLIMIT_AS, &(struct rlimit){cap, cap}), 0);
  co_mem mem = {0};
  foreach (uint32_t, flags, 0, CO_MEM_UNINITIALIZED, CO_MEM_PINNED)
    FAILS(CO_ERR_OUT_OF_MEMORY, co_alloc_with(t->backend, 2 * HEADROOM, flags, &mem));
  FAILS(CO_ERR_OUT_OF_MEMORY, co_tensor_acquire(new_tensor(2 * HEADROOM), t->backend, CO_READ, &mem));
  CHECK_EQ(stats_of(t->backend).live_count, 0);
  run_scoped(exhaust_address_space, (void *)t);
  OK(co_backend_trim(t->backend));
  CHECK_MEM(new_mem_holding(t->backend, noise(MIB, 1), MIB), 0, noise(MIB, 1), MIB);
}

/* Real drivers need address space of their own, and PoCL takes none until a buffer's first use. */
TEST_ON(ON_NATIVE | ON_CUDA, address_space_cap_gives_out_of_memory) {
  if (t->info.framework == CO_CUDA) faults_of(t);
  run_silent_child("allocate_under_a_cap", t, NULL);
}

enum { STAGING_BOUND = 128 * MIB, PAST_THE_BOUND = STAGING_BOUND + 16 * MIB };

static void stage_more_than_the_bound(size_t index, void *argument) {
  co_backend backend = limited(argument, 0)->backend;
  const uint8_t *bytes = noise(PAST_THE_BOUND, index);
  co_mem mem = new_mem(backend, PAST_THE_BOUND);
  co_stream stream = new_stream(backend);
  for (size_t done = 0, piece = index ? MIB : PAST_THE_BOUND; done < PAST_THE_BOUND; done += piece)
    OK(co_sync_in_async(mem, done, bytes + done, piece, stream));
  CHECK_MEM(mem, 0, bytes, PAST_THE_BOUND);
}

SCOPED_CHILD(stage_from_several_backends) {
  const target *t = own_target(device);
  run_threads(3, stage_more_than_the_bound, (void *)t);
  uint64_t peak = t->info.framework == CO_CUDA ? fake_cuda_find()->counts().peak_pinned_bytes
                                               : fake_opencl_find()->peak_pinned_bytes();
  CHECK(peak > 0 || t->info.type == CO_DEVICE_CPU);
  CHECK_LE(peak, STAGING_BOUND);
}

TEST_ON(ON_DRIVERS, staging_pins_at_most_128_mib_a_device) {
  faults_of(t);
  run_silent_child("stage_from_several_backends", t, NULL);
}

/* A thread that spins is awake, and one that polls keeps switching; either fails every attempt. */
TEST(idle_threads_all_sleep) {
  play_all(t, NULL);
  co_backend host = own_target("native")->backend;
  co_mem mem = new_mem(t->backend, BLOCK), on_host = new_mem(host, BLOCK);
  foreach (co_stream, stream, new_stream(t->backend), new_stream(host))
    OK(co_copy(on_host, 0, mem, 0, BLOCK, stream));
  CHECK_MEM_FILLED(on_host, 0, 0, BLOCK);
  CHECK(library_activity().threads > 0);
  for (int attempt = 0; attempt < 20; attempt++) {
    activity before = library_activity();
    pause_for(0.5);
    activity after = library_activity();
    if (before.awake + after.awake == 0 && before.context_switches == after.context_switches) return;
  }
  FAIL("%zu threads never all fell asleep", library_activity().threads);
}
