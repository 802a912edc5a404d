// Finds the system's loader, and changes what it says about platforms and devices.
#include "shim.hpp"
#include <CL/cl_ext.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <dlfcn.h>
#include <strings.h>

namespace {
char empty_platform_storage;
const auto EMPTY_PLATFORM = reinterpret_cast<cl_platform_id>(&empty_platform_storage);

bool presents(const char *mode) {
  const char *chosen = std::getenv("FAKE_OPENCL");
  return chosen && strcasecmp(chosen, mode) == 0;
}

cl_int answer(const void *value, size_t size, size_t capacity, void *out, size_t *size_out) {
  if (out && capacity < size) return CL_INVALID_VALUE;
  if (out) std::memcpy(out, value, size);
  if (size_out) *size_out = size;
  return CL_SUCCESS;
}
} // namespace

void *loader_symbol(const char *name) {
  static void *const loader = dlopen(SYSTEM_OPENCL_LOADER, RTLD_NOW | RTLD_LOCAL);
  if (void *symbol = loader ? dlsym(loader, name) : nullptr) return symbol;
  std::fprintf(stderr, "fake OpenCL: no %s in %s\n", name, SYSTEM_OPENCL_LOADER);
  std::abort();
}

cl_int clGetPlatformIDs(cl_uint capacity, cl_platform_id *out, cl_uint *count) {
  if (presents("no-platforms")) {
    if (count) *count = 0;
    return CL_PLATFORM_NOT_FOUND_KHR;
  }
  if (!presents("empty-platform")) return REAL(clGetPlatformIDs)(capacity, out, count);
  if (out && capacity == 0) return CL_INVALID_VALUE;
  if (out) *out = EMPTY_PLATFORM;
  bool has_room = out && capacity > 1;
  cl_uint others = 0;
  REAL(clGetPlatformIDs)(has_room ? capacity - 1 : 0, has_room ? out + 1 : nullptr, &others);
  if (count) *count = others + 1;
  return CL_SUCCESS;
}

cl_int clGetPlatformInfo(cl_platform_id platform, cl_platform_info what, size_t capacity, void *out,
                         size_t *size) {
  if (platform != EMPTY_PLATFORM) return REAL(clGetPlatformInfo)(platform, what, capacity, out, size);
  const char *text = what == CL_PLATFORM_VERSION      ? "OpenCL 1.2 "
                     : what == CL_PLATFORM_EXTENSIONS ? ""
                                                      : "Empty";
  return answer(text, std::strlen(text) + 1, capacity, out, size);
}

void *clGetExtensionFunctionAddressForPlatform(cl_platform_id platform, const char *name) {
  return platform == EMPTY_PLATFORM ? nullptr
                                    : REAL(clGetExtensionFunctionAddressForPlatform)(platform, name);
}

cl_int clGetDeviceIDs(cl_platform_id platform, cl_device_type type, cl_uint capacity, cl_device_id *out,
                      cl_uint *count) {
  bool discrete = presents("discrete");
  if (platform == EMPTY_PLATFORM || (discrete && !(type & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_DEFAULT))))
    return CL_DEVICE_NOT_FOUND;
  return REAL(clGetDeviceIDs)(platform, discrete ? CL_DEVICE_TYPE_ALL : type, capacity, out, count);
}

cl_int clGetDeviceInfo(cl_device_id device, cl_device_info what, size_t capacity, void *out, size_t *size) {
  const cl_device_type gpu = CL_DEVICE_TYPE_GPU;
  const cl_bool unified = CL_FALSE;
  if (what == CL_DEVICE_TYPE && presents("discrete")) return answer(&gpu, sizeof gpu, capacity, out, size);
  if (what == CL_DEVICE_HOST_UNIFIED_MEMORY && presents("discrete"))
    return answer(&unified, sizeof unified, capacity, out, size);
  return REAL(clGetDeviceInfo)(device, what, capacity, out, size);
}
