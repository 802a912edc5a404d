/* Controls of the libOpenCL.so.1 shim (CMake target fake_opencl; put its folder in LD_LIBRARY_PATH),
 * which forwards to the system's loader. $FAKE_OPENCL changes what it presents:
 *   discrete        every device is a GPU with memory of its own, so transfers are staged
 *   no-platforms    the loader finds no driver
 *   empty-platform  a platform with no devices comes first */
#ifndef FAKE_OPENCL_H
#define FAKE_OPENCL_H
#include "fake_faults.h"
#include <dlfcn.h>
#include <stddef.h>

typedef struct fake_opencl {
  fake_faults faults;
  uint64_t (*peak_pinned_bytes)(void); /* in buffers made with CL_MEM_ALLOC_HOST_PTR or CL_MEM_USE_HOST_PTR */
} fake_opencl;

/* Null where libOpenCL.so.1 is absent or real. */
static inline const fake_opencl *fake_opencl_find(void) {
  void *driver = dlopen("libOpenCL.so.1", RTLD_NOW);
  return driver ? (const fake_opencl *)dlsym(driver, "fake_opencl_controls") : NULL;
}

#endif
