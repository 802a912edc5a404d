/* Operations that make, lend and free objects. */
#include "machine.h"

#include <fake_cuda.h>
#include <stdlib.h>
#include <string.h>

/* For bytes that the library leaves undefined. */
static void overwrite(machine *m, shadowed *mem) {
  const uint8_t *bytes = noise(mem->size, take_byte(m));
  if (WRITE(co_sync_in(AS_MEM(mem), 0, bytes, mem->size)))
    memcpy(mem->bytes, bytes, mem->size);
  else
    CHECK(m->write_failed);
}

/* Sizes just past LARGEST would succeed, and the shadows have no room for them. */
static size_t take_object_size(machine *m) {
  size_t size = take_size(m, take_byte(m) < 240 ? 16 * KIB : LARGEST);
  return size < GIB ? MIN(size, LARGEST) : size;
}

OPERATION(allocate) {
  static const uint32_t choices[] = {0, 0, 0, CO_MEM_PINNED, CO_MEM_UNINITIALIZED, CO_MEM_READ_ONLY};
  shadowed *slot = TAKE_SLOT(m->mems);
  uint32_t flags = *TAKE_SLOT(choices);
  size_t size = take_object_size(m);
  co_mem mem;
  if (!CALL(co_alloc_with(take_backend(m), size, flags, &mem))) return;
  *slot = (shadowed){own_mem(mem).id, new_bytes(size, 0), size};
  if (flags & CO_MEM_UNINITIALIZED) overwrite(m, slot);
}

OPERATION(view) {
  shadowed *slot = TAKE_SLOT(m->mems), parent = *TAKE_SLOT(m->mems);
  size_t offset = take_size(m, parent.size), size = take_size(m, parent.size - MIN(offset, parent.size));
  co_mem mem;
  if (!CALL(co_mem_view(AS_MEM(&parent), offset, size, &mem))) return;
  *slot = (shadowed){keep_mem(mem), shadow_of(&parent, offset, size), size};
  m->borrowed[m->borrowed_count++] = *slot;
}

OPERATION(pass_through_raw) {
  shadowed *slot = TAKE_SLOT(m->mems);
  co_raw raw;
  co_mem mem;
  if (!CALL(co_mem_into_raw(AS_MEM(slot), &raw))) return;
  if (CALL(co_mem_from_raw(take_backend(m), &raw, CO_BLOCKING, &mem)))
    slot->id = keep_mem(mem);
  else if (raw.release)
    raw.release(raw.owner);
}

OPERATION(take_pointer) {
  shadowed *slot = TAKE_SLOT(m->mems);
  void *pointer;
  if (CALL(co_mem_as_native(AS_MEM(slot), CO_READ, &pointer)))
    compare(m, pointer, slot->bytes, slot->size);
  else
    CALL(co_mem_as_cuda(AS_MEM(slot), take_byte(m) & 1 ? CO_READ : CO_READ_WRITE, take_stream(m), &pointer));
}

OPERATION(make_tensor) {
  shadowed *slot = TAKE_SLOT(m->tensors);
  size_t size = take_object_size(m);
  co_tensor tensor;
  if (!CALL(co_tensor_new(CO_U8, &size, 1, &tensor))) return;
  own_tensor(tensor);
  if (size <= LARGEST)
    *slot = (shadowed){tensor.id, new_bytes(size, 0), size};
  else
    CHECK(!CALL(co_tensor_acquire(tensor, take_backend(m), CO_READ, &(co_mem){0})));
}

OPERATION(slice) {
  shadowed *slot = TAKE_SLOT(m->tensors), parent = *TAKE_SLOT(m->tensors);
  size_t begin = take_size(m, parent.size), end = begin + take_size(m, parent.size - MIN(begin, parent.size));
  co_tensor tensor;
  if (CALL(co_tensor_slice(AS_TENSOR(&parent), begin, end, &tensor)))
    *slot = (shadowed){keep_tensor(tensor), shadow_of(&parent, begin, end - begin), end - begin};
}

OPERATION(acquire) {
  shadowed *slot = TAKE_SLOT(m->mems), *tensor = TAKE_SLOT(m->tensors);
  co_access access = take_access(m);
  co_mem loan;
  if (!CALL(co_tensor_acquire(AS_TENSOR(tensor), take_backend(m), access, &loan))) return;
  *slot = (shadowed){keep_mem(loan), tensor->bytes, tensor->size};
  m->borrowed[m->borrowed_count++] = *slot;
  if (access == CO_DISCARD) overwrite(m, slot);
}

OPERATION(move_tensor) {
  const shadowed *tensor = TAKE_SLOT(m->tensors);
  if (take_byte(m) & 1) {
    CALL(co_tensor_prefetch(AS_TENSOR(tensor), take_backend(m)));
  } else {
    CALL(co_tensor_evict(AS_TENSOR(tensor), take_backend(m)));
  }
}

OPERATION(make_stream) {
  co_stream *slot = &m->streams[1 + take_byte(m) % (SLOTS - 1)]; /* the first stays CO_BLOCKING */
  if (CALL(co_stream_new(take_backend(m), slot))) own_stream(*slot);
}

OPERATION(record_event) {
  co_event *slot = TAKE_SLOT(m->events);
  if (CALL(co_event_record(take_stream(m), slot))) own_event(*slot);
}

OPERATION(wait) {
  co_event event = *TAKE_SLOT(m->events);
  switch (take_byte(m) % 5) {
  case 0:
    CALL(co_event_synchronize(event));
    break;
  case 1:
    CALL(co_event_is_done(event, &(bool){false}));
    break;
  case 2:
    CALL(co_event_elapsed(event, *TAKE_SLOT(m->events), &(double){0}));
    break;
  case 3:
    CALL(co_stream_synchronize(take_stream(m)));
    break;
  default:
    CALL(co_backend_synchronize(take_backend(m)));
  }
}

/* These run in the middle of another call, whose backend may have lost its handle. */
static void trim_on_shortage(size_t needed, void *backend) {
  (void)needed;
  if (co_backend_trim((co_backend){(uintptr_t)backend}) == CO_ERR_INTERNAL) abort();
}

static void allocate_on_shortage(size_t needed, void *backend) {
  co_mem mem = {0};
  if (co_alloc((co_backend){(uintptr_t)backend}, needed / 2, &mem) == CO_ERR_INTERNAL) abort();
  if (co_free(mem) != CO_OK) abort();
}

OPERATION(watch_for_shortages) {
  static void (*const callbacks[])(size_t, void *) = {NULL, trim_on_shortage, allocate_on_shortage};
  co_backend backend = take_backend(m);
  CALL(co_backend_on_shortage(backend, *TAKE_SLOT(callbacks), (void *)(uintptr_t)backend.id));
}

OPERATION(manage_backend) {
  co_backend backend = take_backend(m);
  char report[256];
  switch (take_byte(m) % 4) {
  case 0:
    CALL(co_backend_trim(backend));
    break;
  case 1:
    CALL(co_backend_report(backend, report, take_byte(m), &(size_t){0}));
    break;
  case 2:
    CALL(co_stream_as_raw(take_stream(m), &(void *){NULL}));
    break;
  default:
    for (size_t i = 0; i < 4; i++) report[i] = (char)take_byte(m);
    report[4] = '\0';
    CALL(co_mem_set_label(AS_MEM(TAKE_SLOT(m->mems)), report));
  }
}

/* The end of an import's loan writes to the producer's memory. */
OPERATION(free_mem) { WRITE(co_free(AS_MEM(TAKE_SLOT(m->mems)))); }

OPERATION(free_other) {
  uint8_t choice = take_byte(m);
  if (choice < 80)
    WRITE(co_tensor_free(AS_TENSOR(TAKE_SLOT(m->tensors))));
  else if (choice < 160)
    CALL(co_stream_free(take_stream(m)));
  else if (choice < 220)
    CALL(co_event_free(*TAKE_SLOT(m->events)));
  else if (choice < 240)
    CALL(co_backend_free(take_backend(m)));
  else
    CHECK(!CALL(co_free((co_mem){take_backend(m).id})));
}

OPERATION(inject_fault) {
  const fake_faults *faults = &fake_cuda_find()->faults;
  uint8_t choice = take_byte(m);
  if (choice < 160 || faults->failed_call()) return;
  /* Copies to and from the host are the ones that can fail in the background. */
  const char *call = choice >= 224 ? "" : choice >= 192 ? "cuMemcpyHtoD" : "cuMemcpyDtoH";
  m->fault_lasts = choice >= 240;
  faults->fail(call, 1 + choice % (choice >= 224 ? 16 : 3), m->fault_lasts);
}

operation *const object_operations[] = {
    allocate,   allocate,       view,         pass_through_raw,    take_pointer, make_tensor, slice,
    acquire,    acquire,        move_tensor,  make_stream,         record_event, wait,        free_mem,
    free_other, manage_backend, inject_fault, watch_for_shortages, NULL};
