/* DLPack import and export. */
#include "partner.h"
#include "suite.h"

#include <sys/mman.h>

enum { SIZE = 16 * 1024 };

static void check_export(const target *t, const DLTensor *view, co_stream stream, const void *expected,
                         size_t size) {
  CHECK_EQ(view->device.device_type, dlpack_device_of(t));
  if (t->info.framework != CO_OPENCL) CHECK_EQ(view->byte_offset, 0);
  if (t->info.framework == CO_CUDA) CHECK_EQ(view->device.device_id, t->info.ordinal);
  uint8_t *seen = t->info.framework == CO_NATIVE ? view->data : new_bytes(size, 0);
  if (t->info.framework != CO_NATIVE)
    foreign_read(t, stream.id ? raw_stream(stream) : new_foreign_stream(t), view->data, view->byte_offset,
                 seen, size);
  CHECK_BYTES(seen, expected, size);
}

TEST_ONCE(dlpack_types_map_both_ways) {
  const DLDataType types[] = {{kDLUInt, 8, 1},          {kDLUInt, 16, 1},      {kDLUInt, 32, 1},
                              {kDLUInt, 64, 1},         {kDLInt, 8, 1},        {kDLInt, 16, 1},
                              {kDLInt, 32, 1},          {kDLInt, 64, 1},       {kDLFloat, 16, 1},
                              {kDLBfloat, 16, 1},       {kDLFloat, 32, 1},     {kDLFloat, 64, 1},
                              {kDLComplex, 64, 1},      {kDLComplex, 128, 1},  {kDLBool, 8, 1},
                              {kDLFloat8_e4m3fn, 8, 1}, {kDLFloat8_e5m2, 8, 1}};
  for (size_t i = 0; i < COUNT(types); i++) {
    producer *source = new_producer(new_bytes(64, 0), 4);
    source->managed.dl_tensor.dtype = types[i];
    co_tensor tensor = new_import(&source->managed, t, CO_BLOCKING);
    co_tensor_info info;
    OK(co_tensor_get_info(tensor, &info));
    CHECK_EQ(info.dtype, CO_U8 + i);
    const DLTensor *view = &(*new_export(tensor, t, CO_READ, CO_BLOCKING))->dl_tensor;
    CHECK_BYTES(&view->dtype, &types[i], sizeof(DLDataType));
    CHECK(view->data == source->managed.dl_tensor.data);
  }
}

TEST(dlpack_export_describes_a_slice_and_outlives_it) {
  co_tensor whole;
  OK(co_tensor_new(CO_F32, (size_t[]){7, 3, 5}, 3, &whole));
  write_tensor(own_tensor(whole), t->backend, noise(420, 1));
  co_tensor rows = new_slice(whole, 1, 5);
  const DLManagedTensorVersioned *managed = *new_export(rows, t, CO_READ, CO_BLOCKING);
  OK(co_tensor_free(rows));
  OK(co_tensor_free(whole));
  dirty_pool(t, 420, 0);
  CHECK(managed->version.major == 1 && managed->flags == DLPACK_FLAG_BITMASK_READ_ONLY &&
        managed->dl_tensor.ndim == 3);
  CHECK_BYTES(managed->dl_tensor.shape, ((int64_t[]){4, 3, 5}), 24);
  CHECK_BYTES(managed->dl_tensor.strides, ((int64_t[]){15, 5, 1}), 24);
  check_export(t, &managed->dl_tensor, CO_BLOCKING, noise(420, 1) + 60, 240);
  CHECK_EQ(settled_stats(t).bytes_in, 420);
}

TEST(dlpack_export_is_a_loan_ordered_on_the_consumers_stream) {
  const target *host = new_host();
  co_tensor tensor = new_tensor(SIZE);
  co_mem loan = new_loan(tensor, t->backend, CO_DISCARD), refused;
  co_stream consumer = new_stream(t->backend);
  OK(co_fill(loan, 0, SIZE, "p", 1, new_delayed_stream(t)));
  OK(co_free(loan));
  DLManagedTensorVersioned **slot = new_export(tensor, t, CO_READ_WRITE, consumer);
  const DLTensor *view = &(*slot)->dl_tensor;
  CHECK_EQ((*slot)->flags, 0);
  check_export(t, view, consumer, new_bytes(SIZE, 'p'), SIZE);
  FAILS(CO_ERR_BUSY, co_tensor_acquire(tensor, host->backend, CO_READ, &refused));
  delay_stream(t, consumer);
  if (t->info.framework == CO_NATIVE)
    memset(view->data, 'c', SIZE);
  else
    foreign_queue_fill(t, raw_stream(consumer), view->data, 'c', SIZE);
  delete_if_held(slot);
  CHECK_TENSOR(tensor, host->backend, new_bytes(SIZE, 'c'));
}

TEST(dlpack_export_imports_again_without_a_copy) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  DLManagedTensorVersioned **slot = new_export(new_slice(tensor, 3, 103), t, CO_READ_WRITE, CO_BLOCKING);
  co_tensor again = new_import(*slot, t, CO_BLOCKING);
  *slot = NULL;
  CHECK_TENSOR(again, t->backend, noise(SIZE, 1) + 3);
  CHECK_EQ(settled_stats(t).bytes_in, SIZE);
  write_tensor(again, t->backend, noise(100, 2));
  OK(co_tensor_free(again));
  CHECK_TENSOR(new_slice(tensor, 3, 103), new_host()->backend, noise(100, 2));
}

TEST(kernel_on_a_dlpack_import_starts_at_its_byte_offset) {
  co_kernel ramp = new_kernels(t).ramp;
  foreach (size_t, offset, 3, SIZE / 2) {
    note("offset %zu", offset);
    uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
    co_tensor tensor = new_tensor_holding(t->backend, expected, SIZE);
    DLManagedTensorVersioned **slot =
        new_export(new_slice(tensor, offset, offset + SIZE / 4), t, CO_READ_WRITE, CO_BLOCKING);
    co_tensor again = new_import(*slot, t, CO_BLOCKING);
    *slot = NULL;
    OK(LAUNCH(ramp, ITEMS(SIZE / 4), CO_BLOCKING, TENSOR(again, CO_READ_WRITE), VALUE(uint32_t, 9)));
    apply_ramp(expected + offset, 9, SIZE / 4);
    OK(co_tensor_free(again));
    CHECK_TENSOR(tensor, t->backend, expected);
  }
}

TEST_ON(ON_DRIVERS, dlpack_import_of_device_memory_follows_the_producers_stream) {
  void *buffer = new_foreign_buffer(t, SIZE);
  producer *source = new_producer(buffer, SIZE - 12);
  source->managed.dl_tensor.byte_offset = 12;
  source->managed.dl_tensor.device.device_type = dlpack_device_of(t);
  source->managed.dl_tensor.device.device_id = t->info.ordinal;
  const target *host = new_host();
  co_tensor refused;
  FAILS(CO_ERR_WRONG_BACKEND, co_tensor_from_dlpack(&source->managed, host->backend, CO_BLOCKING, &refused));
  co_stream stream = new_delayed_stream(t);
  foreign_queue_fill(t, raw_stream(stream), buffer, 'p', SIZE);
  co_tensor tensor = new_import(&source->managed, t, stream);
  CHECK_TENSOR(tensor, host->backend, new_bytes(SIZE, 'p'));
  CHECK_EQ(settled_stats(t).bytes_in, 0);
  write_tensor(tensor, host->backend, noise(SIZE, 1));
  OK(co_tensor_free(tensor));
  CHECK_EQ(source->deletions, 1);
  uint8_t *seen = new_bytes(SIZE, 0);
  foreign_read(t, new_foreign_stream(t), buffer, 0, seen, SIZE);
  CHECK_FILLED(seen, 'p', 12);
  CHECK_BYTES(seen + 12, noise(SIZE, 1), SIZE - 12);
}

TEST_ON(ON_CUDA, dlpack_import_of_pinned_memory_stays_in_place) {
  void *pinned = new_foreign_pinned(t, SIZE);
  memcpy(pinned, noise(SIZE, 1), SIZE);
  foreach (const target *, owner, t, new_host()) {
    producer *source = new_producer(pinned, SIZE);
    source->managed.dl_tensor.device.device_type = kDLCUDAHost;
    co_tensor tensor = new_import(&source->managed, owner, CO_BLOCKING);
    const DLTensor *view = &(*new_export(tensor, owner, CO_READ, CO_BLOCKING))->dl_tensor;
    CHECK(view->data == pinned);
    CHECK_EQ(view->device.device_type, owner == t ? kDLCUDAHost : kDLCPU);
    CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
  }
}

TEST(dlpack_import_accepts_every_dense_layout) {
  const struct {
    int32_t rank;
    int64_t shape[3], strides[3];
    size_t byte_offset, size;
  } layouts[] = {
      {2, {4, 6}, {0}, 0, 48},    {2, {4, 6}, {6, 1}, 10, 48},       {0, {0}, {0}, 2, 2},
      {2, {0, 6}, {99, 7}, 0, 0}, {3, {4, 1, 6}, {6, 77, 1}, 0, 48}, {2, {5, 1}, {1, -3}, 0, 10},
  };
  uint8_t *bytes = new_copy(noise(64, 1), 64);
  for (size_t i = 0; i < COUNT(layouts); i++) {
    note("layout %zu", i);
    producer *source = new_producer(layouts[i].size ? bytes : NULL, 0);
    DLTensor *view = &source->managed.dl_tensor;
    view->dtype.bits = 16;
    view->ndim = layouts[i].rank;
    view->shape = layouts[i].rank ? (int64_t *)layouts[i].shape : NULL;
    view->strides = layouts[i].strides[0] ? (int64_t *)layouts[i].strides : NULL;
    view->byte_offset = layouts[i].byte_offset;
    co_tensor tensor = new_import(&source->managed, t, CO_BLOCKING);
    co_mem loan = new_loan(tensor, t->backend, CO_READ);
    CHECK_EQ(info_of(loan).size, layouts[i].size);
    CHECK_MEM(loan, 0, bytes + layouts[i].byte_offset, layouts[i].size);
    CHECK_EQ((*new_export(tensor, t, CO_READ, CO_BLOCKING))->dl_tensor.ndim, layouts[i].rank);
  }
}

static void check_refused(const target *t, producer *source, co_status status) {
  co_tensor tensor = {7};
  FAILS(status, co_tensor_from_dlpack(&source->managed, t->backend, CO_BLOCKING, &tensor));
  CHECK(tensor.id == 7 && source->deletions == 0);
}

#define CHECK_REFUSED(status, ...)                                                                           \
  do {                                                                                                       \
    producer *p = new_producer(new_bytes(64, 0), 8);                                                         \
    __attribute__((unused)) DLTensor *view = &p->managed.dl_tensor;                                          \
    note("%s", #__VA_ARGS__);                                                                                \
    __VA_ARGS__;                                                                                             \
    check_refused(t, p, status);                                                                             \
  } while (0)

TEST(refused_dlpack_import_never_calls_the_deleter) {
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, p->managed.version.major = 2);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->strides = p->strides, p->strides[0] = 2);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->strides = p->strides, p->strides[0] = -1);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->strides = p->strides);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->dtype.lanes = 4);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->dtype.bits = 4);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->dtype.code = kDLOpaqueHandle);
  CHECK_REFUSED(CO_ERR_UNSUPPORTED, view->device.device_type = kDLVulkan);
  CHECK_REFUSED(CO_ERR_INVALID_ARGUMENT, view->ndim = -1);
  CHECK_REFUSED(CO_ERR_INVALID_ARGUMENT, view->ndim = CO_MAX_RANK + 1);
  CHECK_REFUSED(CO_ERR_INVALID_ARGUMENT, view->shape = NULL);
  CHECK_REFUSED(CO_ERR_INVALID_ARGUMENT, view->data = NULL);
  CHECK_REFUSED(CO_ERR_INVALID_ARGUMENT, p->shape[0] = -8);
  CHECK_REFUSED(CO_ERR_INVALID_ARGUMENT, view->ndim = 2, p->shape[1] = INT64_MAX);
  CHECK_REFUSED(CO_ERR_WRONG_BACKEND,
                view->device.device_type = t->info.framework == CO_CUDA ? kDLOpenCL : kDLCUDA);
}

static void check_bytes_then_call_library(DLManagedTensorVersioned *self) {
  const target *t = self->manager_ctx;
  const uint8_t *bytes = self->dl_tensor.data;
  co_tensor tensor = {0};
  co_mem loan = {0};
  bool worked = co_tensor_new(CO_U8, &(size_t){8}, 1, &tensor) == CO_OK &&
                co_tensor_acquire(tensor, t->backend, CO_READ_WRITE, &loan) == CO_OK &&
                co_free(loan) == CO_OK && co_tensor_free(tensor) == CO_OK &&
                co_backend_trim(t->backend) == CO_OK;
  ((producer *)self)->deletions += worked && bytes[0] == 'd' && bytes[SIZE - 1] == 'd' ? 1 : 100;
}

TEST(dlpack_deleter_runs_once_with_the_latest_bytes_home) {
  producer *source = new_producer(new_bytes(SIZE, 0), SIZE);
  source->managed.manager_ctx = (void *)t;
  source->managed.deleter = check_bytes_then_call_library;
  co_tensor tensor = new_import(&source->managed, t, CO_BLOCKING), slice = new_slice(tensor, 0, SIZE);
  OK(co_tensor_free(tensor));
  co_mem loan = new_loan(slice, t->backend, CO_READ_WRITE);
  OK(co_tensor_free(slice));
  OK(co_fill(loan, 0, SIZE, "d", 1, new_delayed_stream(t)));
  CHECK_EQ(source->deletions, 0);
  OK(co_free(loan));
  CHECK_EQ(source->deletions, 1);
}

TEST(dlpack_deleter_may_be_null) {
  uint8_t *bytes = new_bytes(SIZE, 0);
  producer *source = new_producer(bytes, SIZE);
  source->managed.deleter = NULL;
  co_tensor tensor = new_import(&source->managed, t, CO_BLOCKING);
  write_tensor(tensor, t->backend, noise(SIZE, 1));
  OK(co_tensor_free(tensor));
  CHECK_BYTES(bytes, noise(SIZE, 1), SIZE);
}

static void unmap(void *pages) { munmap(pages, SIZE); }

TEST(dlpack_read_only_import_is_never_written) {
  void *pages = mmap(NULL, SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED);
  defer(unmap, pages);
  CHECK_EQ(mprotect(memcpy(pages, noise(SIZE, 1), SIZE), SIZE, PROT_READ), 0);
  producer *source = new_producer(pages, SIZE);
  source->managed.flags = DLPACK_FLAG_BITMASK_READ_ONLY;
  co_tensor tensor = new_import(&source->managed, t, CO_BLOCKING);
  co_mem refused;
  DLManagedTensorVersioned *managed;
  foreach (co_access, access, CO_READ_WRITE, CO_DISCARD) {
    FAILS(CO_ERR_READ_ONLY, co_tensor_acquire(new_slice(tensor, 1, 9), t->backend, access, &refused));
    FAILS(CO_ERR_READ_ONLY, co_tensor_to_dlpack(tensor, t->backend, access, CO_BLOCKING, &managed));
  }
  CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
  FAILS(t->info.framework == CO_NATIVE ? CO_ERR_UNSUPPORTED : CO_OK, co_tensor_evict(tensor, t->backend));
  managed = *new_export(tensor, t, CO_READ, CO_BLOCKING);
  CHECK(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY);
  check_export(t, &managed->dl_tensor, CO_BLOCKING, noise(SIZE, 1), SIZE);
}
