/* COASTER_POOL, in child processes. robustness/sanitize runs the checkers themselves. */
#include "pressure.h"

#include <malloc.h>
#include <stdio.h>

/* The size of the driver's allocation that starts at the address, or 0 if none does. */
static size_t device_allocation_at(const target *t, void *address) {
  void *base = NULL;
  size_t size = 0;
  enter_cuda(t);
  int result = CU(cuMemGetAddressRange_v2)(&base, &size, address);
  CHECK_EQ(CU(cuCtxPopCurrent_v2)(&(void *){NULL}), 0);
  return result == 0 && base == address ? size : 0;
}

static void check_is_alone(const target *t, void *raw, size_t size) {
  if (t->info.framework == CO_CUDA) {
    CHECK_EQ(device_allocation_at(t, raw), size);
  } else if (t->info.framework == CO_OPENCL) {
    size_t actual;
    CHECK_EQ(CL(clGetMemObjectInfo)(raw, CL_MEM_SIZE, sizeof actual, &actual, NULL), CL_SUCCESS);
    CHECK_EQ(actual, size);
  } else {
    CHECK(malloc_usable_size(raw) >= size && malloc_usable_size(raw) <= size + 8 * KIB);
    CHECK_EQ((uintptr_t)raw % 256, 0);
  }
}

static void check_unpooled(const target *t) {
  foreach (size_t, size, 1, 1000, 1000, 64 * KIB + 1, 5 * MIB + 3) {
    note("%zu bytes", size);
    uint64_t before = stats_of(t->backend).driver_allocations;
    co_mem mem = new_mem(t->backend, size);
    CHECK_MEM_FILLED(mem, 0, 0, size);
    void *raw = raw_memory(t, mem, CO_READ, CO_BLOCKING);
    check_is_alone(t, raw, size);
    CHECK_EQ(stats_of(t->backend).driver_allocations, before + 1);
    OK(co_free(mem));
    CHECK_EQ(stats_of(t->backend).reserved_bytes, 0);
    if (t->info.framework == CO_CUDA) CHECK_EQ(device_allocation_at(t, raw), 0);
  }
  dirty_pool(t, 1000, CO_MEM_PINNED);
  CHECK_EQ(stats_of(t->backend).reserved_bytes, 0);
  co_mem loan = new_loan(new_tensor(1000), t->backend, CO_READ);
  check_is_alone(t, raw_memory(t, loan, CO_READ, CO_BLOCKING), 1000);
}

static void check_queued_work_and_limits(const target *t) {
  co_mem source = new_mem_holding(t->backend, noise(MIB, 1), MIB), copy = new_mem(t->backend, MIB);
  OK(co_copy(copy, 0, source, 0, MIB, is_oclgrind(t) ? CO_BLOCKING : new_delayed_stream(t)));
  OK(co_free(source));
  dirty_pool(t, MIB, 0);
  CHECK_MEM(copy, 0, noise(MIB, 1), MIB);

  const target *small = limited(t, 4 * MIB);
  co_tensor tensors[6];
  for (size_t i = 0; i < COUNT(tensors); i++)
    tensors[i] = new_tensor_holding(small->backend, noise(MIB, i), MIB);
  for (size_t i = 0; i < COUNT(tensors); i++) CHECK_TENSOR(tensors[i], small->backend, noise(MIB, i));
  CHECK_LE(settled_stats(small).reserved_bytes, 4 * MIB);
}

static void check_pool_is_off(const target *t) {
  check_unpooled(t);
  check_queued_work_and_limits(t);
}

CHILD(pool_is_off) { return run_as_test(check_pool_is_off, device); }

TEST(pool_off_gives_each_allocation_to_the_driver) { require_child("pool_is_off", t, "COASTER_POOL=off"); }

CHILD(print_pool_setting) {
  target native = {0};
  co_status status = co_backend_new(&(co_backend_config){.framework = CO_NATIVE}, &native.backend);
  if (status != CO_OK) {
    printf("%s: %s", co_status_name(status), co_last_error());
    return 0;
  }
  co_mem mem;
  OK(co_alloc(native.backend, 1000, &mem));
  OK(co_free(mem));
  printf("%s", stats_of(native.backend).reserved_bytes > 0 ? "on" : "off");
  return 0;
}

static const char *pool_setting(const char *value) {
  note("COASTER_POOL=\"%s\"", value);
  return run_child("print_pool_setting", NULL, (const char *[]){new_text("COASTER_POOL=%s", value), NULL})
      .out;
}

TEST_ONCE(pool_setting_ignores_letter_case_and_blanks) {
  foreach (const char *, value, "off", "OFF", " Off\t") CHECK(strcmp(pool_setting(value), "off") == 0);
  foreach (const char *, value, "on", " ON ", "") CHECK(strcmp(pool_setting(value), "on") == 0);
}

TEST_ONCE(pool_setting_that_is_unknown_is_refused_by_name) {
  foreach (const char *, value, "of", "off,on", "sometimes", "\xff") {
    const char *answer = pool_setting(value);
    CHECK_CONTAINS(answer, "CO_ERR_INVALID_ARGUMENT");
    CHECK_CONTAINS(answer, "COASTER_POOL");
  }
}
