/* Other tests rely on the fake CUDA driver to expose these mistakes. */
#include "children.h"
#include "foreign.h"

enum { SIZE = 64 };

TEST_ON(ON_CUDA, fake_driver_runs_only_what_is_waited_for) {
  faults_of(t);
  void *writer = new_foreign_stream(t), *reader = new_foreign_stream(t),
       *buffer = new_foreign_buffer(t, SIZE);
  uint8_t found[SIZE];
  foreign_queue_fill(t, writer, buffer, 0, SIZE);
  foreign_read(t, reader, buffer, 0, found, SIZE);
  CHECK(found[0] != 0);
  foreign_finish(t, writer);
  foreign_read(t, reader, buffer, 0, found, SIZE);
  CHECK_FILLED(found, 0, SIZE);
}

SCOPED_CHILD(misuse_the_driver) {
  const target *t = own_target(device);
  void *buffer, *stream = new_foreign_stream(t);
  CHECK(CU(cuMemAlloc_v2)(&buffer, SIZE) != 0);
  CHECK_EQ(CU(cuCtxPushCurrent_v2)(raw_context(t)), 0);
  CHECK_EQ(CU(cuMemAlloc_v2)(&buffer, SIZE), 0);
  CHECK(CU(cuMemsetD8Async)(buffer, 0, SIZE + 1, stream) != 0);
  co_mem adopted;
  OK(co_mem_from_raw(t->backend, &(co_raw){.framework = CO_CUDA, .data = buffer, .size = SIZE}, CO_BLOCKING,
                     &adopted));
  OK(co_fill(own_mem(adopted), 0, SIZE, "x", 1, new_stream(t->backend)));
  CHECK_EQ(CU(cuMemFree_v2)(buffer), 0);
  CHECK(CU(cuMemsetD8Async)(buffer, 0, SIZE, stream) != 0);
  CHECK_EQ(faults_of(t)->violations(), 4);
}

TEST_ON(ON_CUDA, fake_driver_reports_misuse) {
  faults_of(t);
  child_result result = run_child("misuse_the_driver", t, NULL);
  CHECK_EQ(result.status, 0);
  foreach (const char *, report, "no current context", "passes the end", "still uses the memory", "is freed")
    CHECK_CONTAINS(result.err, report);
}
