/* Controls of the fake libcuda.so.1 (CMake target fake_cuda; put its folder in LD_LIBRARY_PATH).
 *
 * It has two devices that are peers. Queued work runs only when something waits for it, and then
 * only that work and what it depends on, so a missing wait gives wrong bytes. A query of unfinished
 * work says "not ready" twice, then runs it. Device pointers fault on the host, and new memory holds
 * garbage. Like the real driver it refuses all calls once its own atexit handler has run, and in the
 * child of a fork. */
#ifndef FAKE_CUDA_H
#define FAKE_CUDA_H
#include "fake_faults.h"
#include <dlfcn.h>
#include <stddef.h>

/* Called once a launch for the whole grid, like a co_native_fn. args[k] is the host's view of the
 * memory for a pointer parameter, else it points at the value; args[count] is the dynamic shared
 * memory. It must neither block nor call the driver: use stall() or cuLaunchHostFunc to hold work. */
typedef void (*fake_cuda_body)(const size_t begin[3], const size_t end[3], void *const *args);
enum { FAKE_CUDA_POINTER = 0 }; /* in place of a parameter's size */

typedef struct fake_cuda_counts {
  uint64_t allocations, registrations, streams, events, modules, contexts; /* live */
  uint64_t device_bytes, pinned_bytes, peak_pinned_bytes;
  uint64_t queued_operations;             /* not yet run */
  uint64_t launches, copies, peer_copies; /* accepted so far */
} fake_cuda_counts;

typedef struct fake_cuda {
  fake_faults faults;
  /* Gives a body to ".entry name" of any PTX text. A module loads if it has .version and .target and
   * its braces match; otherwise the JIT log says "ptxas ... error". Cubins and fatbins never load. */
  void (*define_kernel)(const char *name, fake_cuda_body body, const size_t *parameter_sizes, size_t count);
  /* When the next kernel launched comes to run, its context gets CUDA_ERROR_ILLEGAL_ADDRESS for good. */
  void (*fault_next_launch)(void);
  /* Work queued on the CUstream after stall() cannot run until release(); waits for it block. */
  void (*stall)(void *stream);
  void (*release)(void *stream);
  /* Of each device; call it before the devices are first listed. The default is 1 GiB. */
  void (*set_memory_bytes)(uint64_t bytes);
  void (*set_peer_access)(bool possible); /* the default is true */
  fake_cuda_counts (*counts)(void);
} fake_cuda;

/* Null where libcuda.so.1 is absent or real. */
static inline const fake_cuda *fake_cuda_find(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver ? (const fake_cuda *)dlsym(driver, "fake_cuda_controls") : NULL;
}

#endif
