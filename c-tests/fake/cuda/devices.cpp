// The devices' properties.
#include "driver.hpp"
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {
// By CUdevice_attribute. Any other known attribute is 0: the feature is absent.
const std::pair<int, int> ATTRIBUTES[] = {
    {1, MAX_BLOCK_THREADS},
    {2, MAX_BLOCK[0]},
    {3, MAX_BLOCK[1]},
    {4, MAX_BLOCK[2]},
    {5, MAX_GRID[0]},
    {6, MAX_GRID[1]},
    {7, MAX_GRID[2]},
    {8, DEFAULT_SHARED_BYTES},
    {10, 32}, // WARP_SIZE
    {11, MAX_PITCH},
    {16, MULTIPROCESSORS},
    {19, 1}, // CAN_MAP_HOST_MEMORY
    {39, THREADS_PER_MULTIPROCESSOR},
    {40, 2}, // ASYNC_ENGINE_COUNT
    {41, 1}, // UNIFIED_ADDRESSING
    {75, 9}, // COMPUTE_CAPABILITY_MAJOR
    {91, 1}, // CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM
    {97, MAX_SHARED_BYTES},
    {99, 1}, // HOST_REGISTER_SUPPORTED
};
constexpr int LAST_ATTRIBUTE = 143;
} // namespace

uint64_t initial_memory_bytes() {
  const char *gibibytes = std::getenv("FAKE_CUDA_GIB");
  return (gibibytes ? std::stoull(gibibytes) : 1) << 30;
}

void require_device(int device) { require(device >= 0 && device < DEVICE_COUNT, INVALID_DEVICE); }

extern "C" {
Result cuDeviceGetCount(int *count) {
  DRIVER_CALL(Query, { *count = DEVICE_COUNT; });
}

Result cuDeviceGet(int *device, int ordinal) {
  DRIVER_CALL(Query, {
    require_device(ordinal);
    *device = ordinal;
  });
}

Result cuDeviceGetName(char *name, int capacity, int device) {
  DRIVER_CALL(Query, {
    require_device(device);
    std::snprintf(name, capacity, "Fake CUDA device %d", device);
  });
}

Result cuDeviceGetUuid(char uuid[16], int device) {
  DRIVER_CALL(Query, {
    require_device(device);
    std::memset(uuid, 0xf0 + device, 16);
  });
}

Result cuDeviceTotalMem_v2(size_t *bytes, int device) {
  DRIVER_CALL(Query, {
    require_device(device);
    *bytes = driver().memory_bytes;
  });
}

Result cuDeviceGetAttribute(int *value, int attribute, int device) {
  DRIVER_CALL(Query, {
    require_device(device);
    require(attribute > 0 && attribute <= LAST_ATTRIBUTE, INVALID_VALUE);
    *value = 0;
    for (auto [known, known_value] : ATTRIBUTES)
      if (known == attribute) *value = known_value;
  });
}

Result cuDeviceCanAccessPeer(int *possible, int device, int peer) {
  DRIVER_CALL(Query, {
    require_device(device);
    require_device(peer);
    *possible = device != peer && driver().peers_possible;
  });
}
}
