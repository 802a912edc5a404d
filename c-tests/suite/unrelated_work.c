/* Calls whose driver functions wait for the whole device must not make their caller wait for a stranger. */
#include "suite.h"

enum { SIZE = 64 * 1024 };

/* A context of its own is one in which the library has loaded no kernel yet. */
TEST_ON(ON_CUDA, first_strided_copy_does_not_wait_for_unrelated_work) {
  const target *fresh = adopt_context(t, new_foreign_context(t));
  co_mem src = new_mem_holding(fresh->backend, noise(SIZE, 1), SIZE);
  uint8_t *expected = new_bytes(SIZE, 0);
  co_mem dst = new_mem_holding(fresh->backend, expected, SIZE);
  co_stream stream = new_stream(fresh->backend);
  const co_region narrow = {.extent = {16, 64, 1}, .src_pitch = {64, 0}};
  stall *held = begin_foreign_stall(fresh, new_foreign_stream(fresh));
  OK(co_copy_strided(dst, src, &narrow, stream));
  END_STALL(held);
  apply_region(expected, noise(SIZE, 1), &narrow);
  CHECK_MEM(dst, 0, expected, SIZE);
}

TEST_ON(ON_DRIVERS, freeing_a_program_does_not_wait_for_unrelated_work) {
  co_program program = new_program(t, language_of(t), source_of(t), strlen(source_of(t)), NULL);
  co_kernel ramp = new_kernel(program, "ramp");
  OK(LAUNCH(ramp, ITEMS(SIZE), CO_BLOCKING, MEM(new_mem(t->backend, SIZE), CO_DISCARD), VALUE(uint32_t, 1)));
  stall *held = begin_foreign_stall(t, new_foreign_stream(t));
  OK(co_kernel_free(ramp));
  OK(co_program_free(program));
  END_STALL(held);
}

TEST_ON(ON_DRIVERS, allocation_beside_idle_buffers_does_not_wait_for_unrelated_work) {
  if (options.light) SKIP("the pool sheds only large buffers");
  /* Releases that earlier tests have put off would fill the fake device, or fall due during the stall. */
  for (size_t i = 0; i < chosen_target_count(); i++) OK(co_backend_trim(chosen_targets()[i].backend));
  foreach (size_t, size, 200 * MIB, 300 * MIB)
    OK(co_free(new_mem_with(t->backend, size, CO_MEM_UNINITIALIZED)));
  stall *held = begin_foreign_stall(t, new_foreign_stream(t));
  new_mem_with(t->backend, 310 * MIB, CO_MEM_UNINITIALIZED);
  END_STALL(held);
}
