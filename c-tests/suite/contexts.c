/* Contexts that belong to the caller, who may destroy one once its handles are freed. */
#include "dlpack_abi.h"
#include "suite.h"

enum { SIZE = 32 * 1024 };

TEST_ON(ON_CUDA, backend_uses_the_primary_context) {
  int device;
  void *primary;
  CHECK_EQ(CU(cuDeviceGet)(&device, t->info.ordinal), 0);
  CHECK_EQ(CU(cuDevicePrimaryCtxRetain)(&primary, device), 0);
  void *used = raw_context(t);
  CHECK_EQ(CU(cuDevicePrimaryCtxRelease_v2)(device), 0);
  CHECK(used == primary);
}

TEST_ON(ON_DRIVERS, adopted_context_runs_everything_and_stays_the_callers) {
  void *context = new_foreign_context(t);
  const target *inside = adopt_context(t, context);
  CHECK(raw_context(inside) == context);
  size_t size = scaled(3 * MIB, SIZE);
  co_mem mem = new_mem_holding(inside->backend, noise(size, 1), size), outside = new_mem(t->backend, size);
  CHECK_EQ(info_of(mem).device.id, t->device.id);
  OK(co_copy(outside, 0, mem, 0, size, new_stream(t->backend)));
  OK(LAUNCH(new_kernels(inside).ramp, ITEMS(SIZE), new_stream(inside->backend), MEM(mem, CO_READ_WRITE),
            VALUE(uint32_t, 3)));
  uint8_t *expected = new_bytes(SIZE, 0), *seen = new_bytes(SIZE, 0);
  apply_ramp(expected, 3, SIZE);
  foreign_read(inside, new_foreign_stream(inside), raw_memory(inside, mem, CO_READ, CO_BLOCKING), 0, seen,
               SIZE);
  CHECK_BYTES(seen, expected, SIZE);
  CHECK_MEM(outside, 0, noise(size, 1), size);
}

typedef enum last_user { A_LOAN, AN_EXPORT, A_KERNEL } last_user;
typedef struct late_write {
  const target *t;
  co_tensor tensor;
  last_user user;
} late_write;

/* The context is destroyed on return. */
static void write_after_the_backend_is_freed(void *argument) {
  const late_write *self = argument;
  const target *inside = adopt_context(self->t, new_foreign_context(self->t));
  co_kernel ramp = new_kernels(inside).ramp;
  co_mem loan = self->user == A_LOAN ? new_loan(self->tensor, inside->backend, CO_READ_WRITE) : (co_mem){0};
  DLManagedTensorVersioned *exported = NULL;
  if (self->user == AN_EXPORT)
    OK(co_tensor_to_dlpack(self->tensor, inside->backend, CO_READ_WRITE, CO_BLOCKING, &exported));
  OK(co_backend_free(inside->backend));
  OK(LAUNCH(ramp, ITEMS(SIZE), CO_BLOCKING, TENSOR(self->tensor, CO_DISCARD), VALUE(uint32_t, 5)));
  OK(co_free(loan));
  if (exported) exported->deleter(exported);
}

TEST_ON(ON_DRIVERS, tensor_leaves_an_adopted_context_with_its_last_user) {
  uint8_t *expected = new_bytes(SIZE, 0);
  apply_ramp(expected, 5, SIZE);
  foreach (last_user, user, A_LOAN, AN_EXPORT, A_KERNEL) {
    note("user %d", user);
    co_tensor tensor = new_tensor(SIZE);
    run_scoped(write_after_the_backend_is_freed, &(late_write){t, tensor, user});
    CHECK_TENSOR(tensor, t->backend, expected);
  }
}

static void destroy_own_context(DLManagedTensorVersioned *self) {
  void *context = self->manager_ctx;
  bool failed = CU(cuCtxPushCurrent_v2)(context) || CU(cuMemFree_v2)(self->dl_tensor.data) ||
                CU(cuCtxPopCurrent_v2)(&context) || CU(cuCtxDestroy_v2)(context);
  if (!failed) self->manager_ctx = NULL;
}

/* The fake driver fails the test if the library calls into the context afterwards. */
TEST_ON(ON_CUDA, dlpack_deleter_may_destroy_the_adopted_context) {
  int device;
  void *context, *buffer;
  CHECK_EQ(CU(cuDeviceGet)(&device, t->info.ordinal), 0);
  CHECK_EQ(CU(cuCtxCreate_v2)(&context, 0, device), 0);
  CHECK_EQ(CU(cuMemAlloc_v2)(&buffer, SIZE), 0);
  CHECK_EQ(CU(cuCtxPopCurrent_v2)(&context), 0);
  const target *inside = adopt_context(t, context);
  DLManagedTensorVersioned managed = {
      .version = {1, 0},
      .manager_ctx = context,
      .deleter = destroy_own_context,
      .dl_tensor = {buffer, {kDLCUDA, t->info.ordinal}, 1, {kDLUInt, 8, 1}, &(int64_t){SIZE}, NULL, 0}};
  co_tensor tensor;
  OK(co_tensor_from_dlpack(&managed, inside->backend, CO_BLOCKING, &tensor));
  write_tensor(tensor, new_host()->backend, noise(SIZE, 1));
  OK(co_backend_free(inside->backend));
  OK(co_tensor_free(tensor));
  CHECK(!managed.manager_ctx);
}
