/* Plays another library that exchanges DLPack tensors with this one, and goes on using their bytes. It never
 * synchronizes unless the rules of the exchange demand it. */
#ifndef TEST_PARTNER_H
#define TEST_PARTNER_H
#include "dlpack_abi.h"
#include "targets.h"

#include <pthread.h>
#include <stdatomic.h>

/* A tensor of some other library. */
typedef struct producer {
  DLManagedTensorVersioned managed;
  int64_t shape[CO_MAX_RANK + 1], strides[CO_MAX_RANK + 1];
  atomic_int deletions;
  pthread_t deleting_thread;
} producer;

/* A vector of bytes on the host, with null strides. */
producer *new_producer(void *data, size_t size);
int32_t dlpack_device_of(const target *t);
co_tensor new_import(DLManagedTensorVersioned *managed, const target *t, co_stream stream);
/* The slot's export is deleted when the test ends, or earlier by delete_if_held. */
DLManagedTensorVersioned **new_export(co_tensor tensor, const target *t, co_access access, co_stream stream);
void delete_if_held(void *slot);

/* What the partner gives as its stream at the hand-over. */
typedef enum handover {
  OWN_STREAM,
  LIBRARY_STREAM,
  NO_STREAM,
  FREED_STREAM /* it frees the handle at once, and works on a stream that it never named */
} handover;
#define ANY_HANDOVER OWN_STREAM, LIBRARY_STREAM, NO_STREAM, FREED_STREAM

/* Whose memory it is. On the native device, the target's own memory is host memory. */
typedef enum origin { EXPORTED, IMPORTED, IMPORTED_HOST, IMPORTED_PINNED } origin;
#define ANY_IMPORT IMPORTED, IMPORTED_HOST, IMPORTED_PINNED

typedef struct sharing {
  const target *t;
  origin origin;
  handover handover;
} sharing;

/* False for what the target lacks, or what would only repeat another case there. */
bool is_possible(sharing how);
/* Whether a loan on the target is the partner's memory itself. */
bool is_in_place(sharing how);
const char *sharing_name(sharing how);

typedef struct partner {
  sharing how;
  co_tensor tensor; /* the shared bytes */
  size_t size;
  DLTensor view;
  bool is_on_host;
  co_stream named;
  void *stream;                        /* where it works, unless it is on the host */
  DLManagedTensorVersioned **exported; /* for an export */
  producer *source;                    /* for an import */
} partner;

/* A partner that holds an export of the tensor. */
partner *new_consumer(sharing how, co_tensor tensor, co_access access);
/* A partner that shares a copy of `bytes` for reading and writing, as the middle of a larger array. */
partner *new_partner(sharing how, const void *bytes, size_t size);
/* Another import of some of a partner's bytes, with the same stream. */
co_tensor import_again(const partner *self, size_t offset, size_t size);
/* Drops the export, or frees the import's handle. */
void end_sharing(partner *self);

/* Holds its next work back for a moment, so that a missing wait gives wrong bytes. */
void delay_partner(const partner *self);
/* Its later work is on `stream`, behind its earlier work. */
void move_partner(partner *self, void *stream);
void partner_fill(const partner *self, size_t offset, uint8_t byte, size_t size);

/* The bytes as they are at this point of the partner's stream. Only seen_in() waits for them. */
typedef struct snapshot snapshot;
snapshot *partner_read(const partner *self, size_t offset, size_t size);
const uint8_t *seen_in(snapshot *taken);
/* Reads all of the bytes, and waits. */
const uint8_t *seen_by(const partner *self);
#endif
