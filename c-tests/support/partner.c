#include "partner.h"

#include "check.h"
#include "data.h"
#include "foreign.h"
#include "owned.h"
#include "process.h"
#include "stall.h"

#include <string.h>

/* The bytes before and after the shared ones. */
enum { MARGIN = 4096 };

static void count_deletion(DLManagedTensorVersioned *managed) {
  producer *self = (producer *)managed;
  self->deleting_thread = pthread_self();
  self->deletions++;
}

producer *new_producer(void *data, size_t size) {
  producer *self = new_bytes(sizeof *self, 0);
  self->shape[0] = size;
  self->managed = (DLManagedTensorVersioned){
      .version = {1, 0},
      .deleter = count_deletion,
      .dl_tensor = {
          .data = data, .device = {kDLCPU, 0}, .ndim = 1, .dtype = {kDLUInt, 8, 1}, .shape = self->shape}};
  return self;
}

int32_t dlpack_device_of(const target *t) {
  return (int32_t[]){0, kDLCPU, kDLOpenCL, kDLCUDA}[t->info.framework];
}

/* A late deleter fails the test, and must not then write to a producer that is gone. */
static void await_deletion(void *source) {
  const producer *self = source;
  for (int poll = 0; poll < 4000 && self->deletions == 0; poll++) pause_for(0.001);
  CHECK_EQ(self->deletions, 1);
}

co_tensor new_import(DLManagedTensorVersioned *managed, const target *t, co_stream stream) {
  co_tensor tensor;
  OK(co_tensor_from_dlpack(managed, t->backend, stream, &tensor));
  if (managed->deleter == count_deletion) defer(await_deletion, managed);
  return own_tensor(tensor);
}

void delete_if_held(void *slot) {
  DLManagedTensorVersioned **held = slot;
  if (*held) (*held)->deleter(*held);
  *held = NULL;
}

DLManagedTensorVersioned **new_export(co_tensor tensor, const target *t, co_access access, co_stream stream) {
  DLManagedTensorVersioned **slot = new_bytes(sizeof *slot, 0);
  OK(co_tensor_to_dlpack(tensor, t->backend, access, stream, slot));
  defer(delete_if_held, slot);
  return slot;
}

static bool is_on_host(sharing how) {
  return how.t->info.framework == CO_NATIVE || how.origin == IMPORTED_HOST || how.origin == IMPORTED_PINNED;
}

bool is_possible(sharing how) {
  if (how.origin == IMPORTED_PINNED && how.t->info.framework != CO_CUDA) return false;
  if (how.origin == IMPORTED_HOST && how.t->info.framework == CO_NATIVE) return false;
  return !is_on_host(how) || how.handover == LIBRARY_STREAM || how.handover == NO_STREAM;
}

bool is_in_place(sharing how) { return how.origin != IMPORTED_HOST; }

const char *sharing_name(sharing how) {
  static const char *const origins[] = {"export", "import", "host import", "pinned import"};
  static const char *const handovers[] = {"its own stream", "a library stream", "no stream",
                                          "a freed stream"};
  return new_text("%s on %s with %s", origins[how.origin], how.t->name, handovers[how.handover]);
}

static partner *begin_handover(sharing how) {
  const target *t = how.t;
  partner *self = new_copy(&(partner){.how = how, .is_on_host = is_on_host(how)}, sizeof *self);
  if (how.handover == LIBRARY_STREAM) self->named = new_stream(t->backend);
  if (self->is_on_host) return self;
  bool uses_legacy_stream = how.handover == NO_STREAM && t->info.framework == CO_CUDA;
  if (how.handover == LIBRARY_STREAM)
    self->stream = raw_stream(self->named);
  else if (!uses_legacy_stream)
    self->stream = new_foreign_stream(t);
  if (how.handover == OWN_STREAM || how.handover == FREED_STREAM) self->named = adopt_stream(t, self->stream);
  return self;
}

static partner *finish_handover(partner *self, co_tensor tensor, const DLTensor *view) {
  self->tensor = tensor;
  self->view = *view;
  self->size = view->shape[0];
  if (self->how.handover == FREED_STREAM) {
    OK(co_stream_free(self->named));
    self->named = CO_BLOCKING;
    /* OpenCL has no way to wait for every queue, so there the owner keeps to the one that it named. */
    if (self->how.t->info.framework == CO_CUDA) move_partner(self, new_foreign_stream(self->how.t));
  }
  return self;
}

partner *new_consumer(sharing how, co_tensor tensor, co_access access) {
  partner *self = begin_handover(how);
  self->exported = new_export(tensor, how.t, access, self->named);
  return finish_handover(self, tensor, &(*self->exported)->dl_tensor);
}

static partner *new_consumer_holding(sharing how, const void *bytes, size_t size) {
  uint8_t *padded = new_bytes(size + 2 * MARGIN, 0);
  memcpy(padded + MARGIN, bytes, size);
  co_tensor whole = new_tensor(size + 2 * MARGIN), middle = new_slice(whole, MARGIN, MARGIN + size);
  write_tensor(whole, how.t->backend, padded);
  OK(co_tensor_free(whole));
  return new_consumer(how, middle, CO_READ_WRITE);
}

partner *new_partner(sharing how, const void *bytes, size_t size) {
  if (how.origin == EXPORTED) return new_consumer_holding(how, bytes, size);
  const target *t = how.t;
  partner *self = begin_handover(how);
  self->source = new_producer(NULL, size);
  DLTensor *view = &self->source->managed.dl_tensor;
  view->byte_offset = MARGIN;
  if (self->is_on_host) {
    bool is_pinned = how.origin == IMPORTED_PINNED;
    view->data = is_pinned ? new_foreign_pinned(t, size + 2 * MARGIN) : new_bytes(size + 2 * MARGIN, 0);
    view->device.device_type = is_pinned ? kDLCUDAHost : kDLCPU;
    memcpy((uint8_t *)view->data + MARGIN, bytes, size);
  } else {
    view->data = new_foreign_buffer(t, size + 2 * MARGIN);
    view->device.device_type = dlpack_device_of(t);
    view->device.device_id = t->info.ordinal;
    foreign_write(t, self->stream, view->data, MARGIN, bytes, size);
  }
  return finish_handover(self, new_import(&self->source->managed, t, self->named), view);
}

co_tensor import_again(const partner *self, size_t offset, size_t size) {
  producer *source = new_producer(self->view.data, size);
  source->managed.dl_tensor.device = self->view.device;
  source->managed.dl_tensor.byte_offset = self->view.byte_offset + offset;
  return new_import(&source->managed, self->how.t, self->named);
}

void end_sharing(partner *self) {
  if (self->exported)
    delete_if_held(self->exported);
  else
    OK(co_tensor_free(self->tensor));
}

/* OpenCL has no way to wait for a queue that the library does not know. */
static void finish_if_required(const partner *self) {
  if (self->how.t->info.framework == CO_OPENCL && !self->named.id) foreign_finish(self->how.t, self->stream);
}

void delay_partner(const partner *self) {
  if (!self->is_on_host) delay_foreign_stream(self->how.t, self->stream);
}

void move_partner(partner *self, void *stream) {
  foreign_join(self->how.t, stream, self->stream);
  self->stream = stream;
}

static uint8_t *host_bytes(const partner *self) {
  return (uint8_t *)self->view.data + self->view.byte_offset;
}

void partner_fill(const partner *self, size_t offset, uint8_t byte, size_t size) {
  if (self->is_on_host) {
    memset(host_bytes(self) + offset, byte, size);
    return;
  }
  foreign_queue_fill_at(self->how.t, self->stream, self->view.data, self->view.byte_offset + offset, byte,
                        size);
  finish_if_required(self);
}

struct snapshot {
  const target *t;
  void *stream, *buffer; /* the buffer is null for host memory */
  uint8_t *bytes;
  size_t size;
};

snapshot *partner_read(const partner *self, size_t offset, size_t size) {
  const target *t = self->how.t;
  snapshot *taken = new_copy(&(snapshot){t, self->stream, NULL, new_bytes(size, 0), size}, sizeof *taken);
  if (self->is_on_host) {
    memcpy(taken->bytes, host_bytes(self) + offset, size);
    return taken;
  }
  taken->buffer = new_foreign_buffer(t, size);
  foreign_queue_copy(t, self->stream, taken->buffer, self->view.data, self->view.byte_offset + offset, size);
  finish_if_required(self);
  return taken;
}

const uint8_t *seen_in(snapshot *taken) {
  if (taken->buffer) foreign_read(taken->t, taken->stream, taken->buffer, 0, taken->bytes, taken->size);
  return taken->bytes;
}

const uint8_t *seen_by(const partner *self) { return seen_in(partner_read(self, 0, self->size)); }
