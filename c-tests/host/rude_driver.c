#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 120
#include "rude_driver.h"

#include <CL/cl.h>
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>

static void drivers_handler(int number) { _Exit(number); }
static void take_over(int number) { signal(number, drivers_handler); }

rude_driver rude_driver_controls = {.take_over = take_over};

static void *enter(const char *name) {
  if (rude_driver_controls.during_call) rude_driver_controls.during_call(name);
  return dlsym(RTLD_NEXT, name);
}
#define REAL(name) ((__typeof__(&name))enter(#name))

cl_int clGetPlatformIDs(cl_uint capacity, cl_platform_id *out, cl_uint *count) {
  return REAL(clGetPlatformIDs)(capacity, out, count);
}

cl_context clCreateContext(const cl_context_properties *properties, cl_uint count,
                           const cl_device_id *devices,
                           void (*notify)(const char *, const void *, size_t, void *), void *data,
                           cl_int *code) {
  return REAL(clCreateContext)(properties, count, devices, notify, data, code);
}

cl_int clBuildProgram(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                      void (*notify)(cl_program, void *), void *data) {
  return REAL(clBuildProgram)(program, count, devices, options, notify, data);
}
