/* Controls of the fake libcuda.so.1 (CMake target fake_cuda; put its folder in LD_LIBRARY_PATH).
 *
 * It has two devices that are peers. Queued work runs only when something waits for it, and then
 * only that work and what it depends on, so a missing wait gives wrong bytes. A query of unfinished
 * work says "not ready" twice, then runs it. Device pointers fault on the host, and new memory holds
 * garbage. Like the real driver it refuses all calls once its own atexit handler has run, and in the
 * child of a fork. With CUDA_DISABLE_PTX_JIT=1 no module loads.
 *
 * A full device. Each has 1 GiB, or $FAKE_CUDA_GIB. Like the real driver, this one needs device memory for
 * itself, and gives CUDA_ERROR_OUT_OF_MEMORY unless 2 MiB are free: for every fourth live stream, every 256th
 * live event, each module, and a function's first launch. That launch also needs room for the module's first
 * ".local" array in every thread that the device can run. None of this memory stays taken.
 *
 * Whole-device waits. cuMemFree, cuMemFreeHost, cuMemHostUnregister, loading or unloading a module,
 * cuCtxSynchronize and the end of a context first run all of the context's earlier work, and block while
 * some of it is stalled. Other threads' calls go on meanwhile, though a real driver holds many of them
 * up. Freeing memory that work queued from libcoaster.so has yet to use is misuse.
 *
 * Graph capture. These calls fail and invalidate a capture, which cuStreamEndCapture then reports (901).
 * They are no misuse, so tests may make them.
 *   900  A query or synchronize of the capturing stream, and cuCtxSynchronize, in any mode.
 *   900  A "potentially unsafe" call: allocating, freeing, registering or unregistering memory, loading or
 *        unloading a module, a query or synchronize of any stream or event, a copy that waits. A thread in
 *        relaxed mode may make them. Otherwise they harm its own captures that were not begun relaxed,
 *        and from global mode also other threads' global captures.
 *   902  A wait for an event of another capture.
 *   905  The capturing stream's wait for an event from outside the capture.
 *   906  Any use of the legacy stream while a blocking stream captures. cuStreamIsCapturing of the legacy
 *        stream gives 906 too, but harms nothing.
 *   907  A query or synchronize of an event that was recorded in the capture. Once the capture has ended,
 *        those and a stream's wait give 1, until the event is recorded again.
 * A stream that waits for a captured event joins the capture, and must be joined back (904). Capturing a
 * copy of pageable memory is misuse. Memsets and device-to-device copies take pinned addresses too.
 *
 * Graphs. A replay queues the nodes in the order of their capture. It is misuse if one then meets freed
 * memory or an unloaded module. cuGraphGetNodes only counts. A user object's destructor runs on a thread
 * of the driver's, once its graphs and executables are destroyed and their replays have run; a driver call
 * from it is misuse.
 *
 * Resets. cuDevicePrimaryCtxReset, or the last release, destroys all of the context's objects, and any
 * later use of one is misuse. The context gives 709 until a retain starts it again, with the same handle
 * and a new cuCtxGetId. A reset leaves the count of retains as it was. */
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
  uint64_t queued_operations;                         /* not yet run */
  uint64_t launches, copies, peer_copies;             /* accepted so far */
  uint64_t graphs, primary_retains;                   /* live; executables count as graphs */
  uint64_t device_waits, device_waits_of_this_thread; /* whole-device waits so far, idle or not */
  uint64_t allocations_made;                          /* so far, pinned ranges included */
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
  /* Of each device; call it before the devices are first listed. */
  void (*set_memory_bytes)(uint64_t bytes);
  void (*set_peer_access)(bool possible); /* the default is true */
  fake_cuda_counts (*counts)(void);
  /* Returns when the destructor of every user object that has lost its last reference has run. */
  void (*wait_for_destructors)(void);
} fake_cuda;

/* Null where libcuda.so.1 is absent or real. */
static inline const fake_cuda *fake_cuda_find(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW);
  return driver ? (const fake_cuda *)dlsym(driver, "fake_cuda_controls") : NULL;
}

#endif
