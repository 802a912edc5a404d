/* Prints what the DLPack header named by HEADER says, and a real export as read through it. */
#include HEADER

#include <coaster.h>
#include <stddef.h>
#include <stdio.h>

#define SHOW(value) printf("%s = %lld\n", #value, (long long)(value))
#define SHOW_FIELD(type, field) (SHOW(offsetof(type, field)), SHOW(sizeof(((type *)0)->field)))

static void show_layouts(void) {
  SHOW(sizeof(DLTensor));
  SHOW_FIELD(DLTensor, data);
  SHOW_FIELD(DLTensor, device.device_type);
  SHOW_FIELD(DLTensor, device.device_id);
  SHOW_FIELD(DLTensor, ndim);
  SHOW_FIELD(DLTensor, dtype.code);
  SHOW_FIELD(DLTensor, dtype.bits);
  SHOW_FIELD(DLTensor, dtype.lanes);
  SHOW_FIELD(DLTensor, shape);
  SHOW_FIELD(DLTensor, strides);
  SHOW_FIELD(DLTensor, byte_offset);
  SHOW(sizeof(DLManagedTensorVersioned));
  SHOW_FIELD(DLManagedTensorVersioned, version.major);
  SHOW_FIELD(DLManagedTensorVersioned, version.minor);
  SHOW_FIELD(DLManagedTensorVersioned, manager_ctx);
  SHOW_FIELD(DLManagedTensorVersioned, deleter);
  SHOW_FIELD(DLManagedTensorVersioned, flags);
  SHOW_FIELD(DLManagedTensorVersioned, dl_tensor);
  SHOW(DLPACK_FLAG_BITMASK_READ_ONLY);
  SHOW(DLPACK_FLAG_BITMASK_IS_COPIED);
#ifdef WITH_UNVERSIONED
  SHOW(sizeof(DLManagedTensor));
  SHOW_FIELD(DLManagedTensor, dl_tensor);
  SHOW_FIELD(DLManagedTensor, manager_ctx);
  SHOW_FIELD(DLManagedTensor, deleter);
#endif
  CONSTANTS;
}

static bool show_export(void) {
  co_backend backend;
  co_tensor tensor;
  co_mem loan;
  void *bytes;
  DLManagedTensorVersioned *managed;
  if (co_backend_new(&(co_backend_config){.framework = CO_NATIVE}, &backend) ||
      co_tensor_new(CO_F64, (size_t[]){5, 6, 7}, 3, &tensor) ||
      co_tensor_acquire(tensor, backend, CO_READ, &loan) || co_mem_as_native(loan, CO_READ, &bytes) ||
      co_tensor_to_dlpack(tensor, backend, CO_READ, CO_BLOCKING, &managed))
    return false;
  DLTensor view = managed->dl_tensor;
  SHOW(managed->version.major);
  SHOW(managed->flags);
  SHOW((char *)view.data + view.byte_offset - (char *)bytes);
  SHOW(view.device.device_type);
  SHOW(view.device.device_id);
  SHOW(view.ndim);
  SHOW(view.dtype.code);
  SHOW(view.dtype.bits);
  SHOW(view.dtype.lanes);
  SHOW(view.shape[1]);
  SHOW(view.strides[1]);
  managed->deleter(managed);
  return !co_free(loan) && !co_tensor_free(tensor) && !co_backend_free(backend);
}

int main(void) {
  show_layouts();
  return !show_export();
}
