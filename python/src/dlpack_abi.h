/* The layouts of DLPack: the versioned tensor of 1.x, and the unversioned one that came before it. */
#ifndef COASTER_PYTHON_DLPACK_ABI_H
#define COASTER_PYTHON_DLPACK_ABI_H

#include <stdint.h>

enum { DL_READ_ONLY = 1, DL_IS_COPIED = 2 };

typedef struct {
  void *data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint8_t type_code, type_bits;
  uint16_t type_lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} dl_tensor;

typedef struct DLManagedTensorVersioned {
  uint32_t major, minor;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  dl_tensor tensor;
} dl_versioned;

typedef struct dl_unversioned {
  dl_tensor tensor;
  void *manager_ctx;
  void (*deleter)(struct dl_unversioned *self);
} dl_unversioned;

#endif
