/* Reads an input as a sequence of API calls, good and bad, on native and the fake CUDA driver. Plain arrays
 * shadow every memory and tensor: a call that succeeds must agree with them, and one that fails must leave
 * them true. That holds after a driver has failed in the background too, since spoiled bytes must refuse to
 * be read. */
#ifndef FUZZ_MACHINE_H
#define FUZZ_MACHINE_H
#include "dlpack_abi.h"
#include "harness.h"
#include "kernels.h"

#include <stdatomic.h>

enum { SLOTS = 6, BACKENDS = 4, LARGEST = 3 * MIB, MOST_OPERATIONS = 200 };

/* A freed handle stays in its slot, to be passed again. */
typedef struct shadowed {
  uint64_t id;
  uint8_t *bytes;
  size_t size;
} shadowed;

/* The caller's own memory. It outlives every handle, and must end with the latest bytes. */
typedef struct lent_memory {
  _Alignas(256) uint8_t bytes[2000];
  uint8_t shadow[2000];
  int64_t size;
  DLManagedTensorVersioned managed;
  atomic_int releases;
  bool is_live; /* an import that its producer may use whenever no loan is open */
} lent_memory;

typedef struct machine {
  const uint8_t *input, *input_end;
  target backends[BACKENDS];
  kernels kernels[BACKENDS];
  co_stream streams[SLOTS];
  co_event events[SLOTS];
  shadowed mems[SLOTS], tensors[SLOTS];
  DLManagedTensorVersioned **exported;
  shadowed exported_tensor;
  shadowed borrowed[MOST_OPERATIONS]; /* every loan and view so far, freed or not */
  size_t borrowed_count;
  lent_memory lent[4];
  size_t lent_count;
  bool fault_lasts;
  bool write_failed; /* an injected fault cut a write short, so the shadows no longer hold */
  size_t bytes_compared;
} machine;

typedef void operation(machine *m);
#define OPERATION(name) static void name(machine *m)
/* Each ends with a null. */
extern operation *const object_operations[], *const owner_operations[], *const transfer_operations[];

/* Runs one input, and aborts on a finding. Returns how many bytes it compared. */
size_t run_input(const uint8_t *input, size_t size);

/* The input gives zeros once it has run out. */
uint8_t take_byte(machine *m);
/* Usually up to `usual`, sometimes just past it, sometimes absurd. */
size_t take_size(machine *m, size_t usual);
co_access take_access(machine *m);
co_backend take_backend(machine *m);
co_stream take_stream(machine *m);
size_t take_index(machine *m, const char *array, size_t count);
#define TAKE_SLOT(array) (&(array)[take_index(m, #array, COUNT(array))])
#define AS_MEM(slot) ((co_mem){(slot)->id})
#define AS_TENSOR(slot) ((co_tensor){(slot)->id})

#define CALL(...) succeeded(m, #__VA_ARGS__, __VA_ARGS__, false)
/* For a call that may have written a part of its destination when the driver failed. */
#define WRITE(...) succeeded(m, #__VA_ARGS__, __VA_ARGS__, true)
bool succeeded(machine *m, const char *call, co_status status, bool writes);
/* As own_mem and own_tensor, but the free may report that an injected fault stopped its write-back. */
uint64_t keep_mem(co_mem loan);
uint64_t keep_tensor(co_tensor tensor);
/* If the tensor is an import, the library may hold its bytes from now on with no loan to show for it. */
void keep_producer_away(machine *m, const shadowed *tensor);
/* The shadow of a range that the library has accepted, which must lie within the object. */
uint8_t *shadow_of(const shadowed *object, size_t offset, size_t size);
void compare(machine *m, const void *actual, const void *expected, size_t size);
void compare_whole(machine *m, const shadowed *mem);
#endif
