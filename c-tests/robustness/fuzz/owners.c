/* Operations that share host memory with an owner outside the library, and those of that owner. */
#include "machine.h"

#include <string.h>

static void count_release(void *owner) { ((lent_memory *)owner)->releases++; }
static void count_deletion(DLManagedTensorVersioned *managed) { count_release(managed->manager_ctx); }

static lent_memory *next_lent_memory(machine *m) {
  if (m->lent_count == COUNT(m->lent)) return NULL;
  lent_memory *own = &m->lent[m->lent_count];
  own->size = 8 * (int64_t)take_index(m, "words", sizeof own->bytes / 8);
  memcpy(own->bytes, noise(sizeof own->bytes, m->lent_count), sizeof own->bytes);
  memcpy(own->shadow, own->bytes, sizeof own->bytes);
  return own;
}

static bool is_part_of(const shadowed *object, const lent_memory *own) {
  return (uintptr_t)object->bytes - (uintptr_t)own->shadow < sizeof own->shadow;
}

void keep_producer_away(machine *m, const shadowed *tensor) {
  for (size_t i = 0; i < m->lent_count; i++)
    if (is_part_of(tensor, &m->lent[i])) m->lent[i].is_live = false;
}

OPERATION(adopt) {
  lent_memory *own = next_lent_memory(m);
  if (!own) return;
  co_raw raw = {
      .framework = CO_NATIVE, .data = own->bytes, .size = own->size, .release = count_release, .owner = own};
  co_mem mem;
  if (!CALL(co_mem_from_raw(take_backend(m), &raw, take_stream(m), &mem))) return;
  *TAKE_SLOT(m->mems) = (shadowed){keep_mem(mem), own->shadow, own->size};
  m->lent_count++;
}

OPERATION(import) {
  lent_memory *own = next_lent_memory(m);
  if (!own) return;
  DLTensor bytes = {own->bytes, {kDLCPU, 0}, 1, {kDLUInt, 8, 1}, &own->size, NULL, 0};
  own->managed = (DLManagedTensorVersioned){{1, 0}, own, count_deletion, 0, bytes};
  co_tensor tensor;
  if (!CALL(co_tensor_from_dlpack(&own->managed, take_backend(m), take_stream(m), &tensor))) return;
  *TAKE_SLOT(m->tensors) = (shadowed){keep_tensor(tensor), own->shadow, own->size};
  own->is_live = true;
  m->lent_count++;
}

OPERATION(advise) {
  static const uint32_t choices[] = {0, CO_ADVICE_EXCLUSIVE, CO_ADVICE_KEEP,
                                     CO_ADVICE_EXCLUSIVE | CO_ADVICE_KEEP, UINT32_MAX};
  const shadowed *tensor = TAKE_SLOT(m->tensors);
  uint32_t advice = *TAKE_SLOT(choices);
  if (!CALL(co_tensor_advise(AS_TENSOR(tensor), advice))) return;
  CHECK(advice != UINT32_MAX);
  if (advice & CO_ADVICE_EXCLUSIVE) keep_producer_away(m, tensor);
}

static bool is_on_loan(const machine *m, const lent_memory *own) {
  for (const shadowed *each = m->borrowed; each < m->borrowed + m->borrowed_count; each++)
    if (is_part_of(each, own) && co_mem_get_info(AS_MEM(each), &(co_mem_info){0}) == CO_OK) return true;
  return false;
}

/* Changes some bytes behind the library's back. */
static void scribble(machine *m, uint8_t *bytes, uint8_t *shadow, size_t size) {
  size_t offset = size * take_byte(m) / 256, length = (size - offset) >> take_byte(m) % 4;
  const uint8_t *fresh = noise(length, take_byte(m));
  memcpy(bytes + offset, fresh, length);
  memcpy(shadow + offset, fresh, length);
}

OPERATION(act_as_producer) {
  for (lent_memory *own = m->lent; own < m->lent + m->lent_count; own++) {
    if (!own->is_live || is_on_loan(m, own)) continue;
    compare(m, own->bytes, own->shadow, own->size);
    scribble(m, own->bytes, own->shadow, own->size);
  }
}

OPERATION(export_or_end_export) {
  DLManagedTensorVersioned *managed = *m->exported;
  *m->exported = NULL;
  if (managed) return managed->deleter(managed);
  m->exported_tensor = *TAKE_SLOT(m->tensors);
  co_backend backend = take_backend(m);
  co_access access = take_byte(m) & 1 ? CO_READ : CO_READ_WRITE;
  if (CALL(co_tensor_to_dlpack(AS_TENSOR(&m->exported_tensor), backend, access, take_stream(m), m->exported)))
    keep_producer_away(m, &m->exported_tensor);
}

OPERATION(act_as_consumer) {
  const DLManagedTensorVersioned *managed = *m->exported;
  const shadowed *tensor = &m->exported_tensor;
  if (!managed || managed->dl_tensor.device.device_type != kDLCPU || tensor->size == 0) return;
  uint8_t *bytes = managed->dl_tensor.data;
  compare(m, bytes, tensor->bytes, tensor->size);
  if (!(managed->flags & DLPACK_FLAG_BITMASK_READ_ONLY)) scribble(m, bytes, tensor->bytes, tensor->size);
}

operation *const owner_operations[] = {
    adopt,           import,          import, advise, act_as_producer, act_as_producer, export_or_end_export,
    act_as_consumer, act_as_consumer, NULL};
