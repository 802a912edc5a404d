// Device allocations and pinned host ranges.
#include "driver.hpp"
#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <unistd.h>

namespace {
// Device addresses lie where Linux maps nothing, so the host faults on them.
constexpr Address FIRST_DEVICE_ADDRESS = 0x2000'0000'0000, END_DEVICE_ADDRESS = 0x4000'0000'0000;
constexpr size_t ALIGNMENT = 256, GARBAGE_BYTES = 2 << 20, WORKING_BYTES = 2 << 20, IPC_HANDLE_BYTES = 64;
constexpr unsigned REGISTER_FLAGS = 0xf;
enum PointerAttribute {
  CONTEXT = 1,
  MEMORY_TYPE = 2,
  DEVICE_POINTER = 3,
  HOST_POINTER = 4,
  IS_MANAGED = 8,
  DEVICE_ORDINAL = 9,
  RANGE_START_ADDR = 11,
  RANGE_SIZE = 12
};

int garbage_file() {
  static const int file = [] {
    std::vector<unsigned char> bytes(GARBAGE_BYTES, 0xdb);
    int created = memfd_create("fake-cuda-garbage", MFD_CLOEXEC);
    if (write(created, bytes.data(), bytes.size()) != ssize_t(bytes.size())) {
      std::perror("fake CUDA: cannot make its file of garbage");
      std::abort();
    }
    return created;
  }();
  return file;
}

// Private mappings of one small file read as garbage and cost nothing until they are written.
char *map_garbage(size_t size) {
  void *range = mmap(nullptr, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(range != MAP_FAILED, OUT_OF_MEMORY);
  char *bytes = static_cast<char *>(range);
  for (size_t done = 0; done < size; done += GARBAGE_BYTES) {
    if (mmap(bytes + done, std::min(GARBAGE_BYTES, size - done), PROT_READ | PROT_WRITE,
             MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, garbage_file(), 0) != MAP_FAILED)
      continue;
    munmap(range, size);
    throw OUT_OF_MEMORY;
  }
  return bytes;
}

// Leaves a gap after each allocation, and reuses no address until the range has gone round.
Address new_device_address(size_t size) {
  static Address next = FIRST_DEVICE_ADDRESS;
  if (next + size > END_DEVICE_ADDRESS) next = FIRST_DEVICE_ADDRESS;
  return std::exchange(next, next + (size / ALIGNMENT + 2) * ALIGNMENT);
}

std::shared_ptr<Block> block_overlapping(Address address, size_t size) {
  auto after = driver().blocks.lower_bound(address + size);
  if (after == driver().blocks.begin()) return nullptr;
  auto block = std::prev(after)->second;
  return block->address + block->size > address ? block : nullptr;
}

bool contains(const Block &block, Address address, size_t size) {
  return address >= block.address && size <= block.size && address - block.address <= block.size - size;
}

bool is_mapped(Address address, size_t size) {
  Address start = address - address % sysconf(_SC_PAGESIZE);
  return madvise(reinterpret_cast<void *>(start), address + size - start, MADV_NORMAL) == 0;
}

uint64_t free_bytes(const Context &context) {
  return driver().memory_bytes - driver().used_bytes[context.device];
}

uint64_t &usage(const Block &block) {
  return block.on_device ? driver().used_bytes[block.context->device] : driver().counts.pinned_bytes;
}

void add(Block *block) {
  driver().blocks[block->address].reset(block);
  usage(*block) += block->size;
  auto &counts = driver().counts;
  counts.allocations_made++;
  counts.peak_pinned_bytes = std::max(counts.peak_pinned_bytes, counts.pinned_bytes);
}

bool is_in_library(const void *code) {
  Dl_info found;
  return dladdr(code, &found) && std::strstr(found.dli_fname, "libcoaster");
}

// The code that queued each operation that has yet to use the block.
std::set<const void *> users_of(const std::shared_ptr<Resource> &block) {
  std::set<const void *> callers;
  for (auto &[handle, context] : driver().contexts) {
    if (context->error != SUCCESS) continue; // its work never runs
    for (auto &stream : context->streams)
      for (const Operation &operation : stream->queue)
        if (std::ranges::count(operation.uses, block)) callers.insert(operation.caller);
  }
  return callers;
}

void release(std::shared_ptr<Block> block) {
  if (std::exchange(block->released, true)) return;
  driver().blocks.erase(block->address);
  usage(*block) -= block->size;
}

// CUDA says only that a free "may" synchronize, so the library must not leave its own work to that.
void remove(Address address, bool on_device, bool owns_bytes, Result if_unknown) {
  auto context = current_context();
  refuse_unsafe_call();
  if (address == 0 && owns_bytes) return;
  auto found = driver().blocks.find(address);
  demand(found != driver().blocks.end() && found->second->on_device == on_device &&
             found->second->owns_bytes == owns_bytes,
         if_unknown, "no such block starts at the address");
  auto block = found->second;
  if (std::ranges::any_of(users_of(block), is_in_library))
    note_violation("the library's queued work still uses the memory");
  wait_for_device(*block->context);
  if (!users_of(block).empty()) run_unblocked_work(); // of other contexts
  release(block);
  if (!owns_bytes && !is_mapped(address, block->size)) note_violation("the range was unmapped while pinned");
  require_healthy(*context);
}

template <class Value> void store(void *out, Value value) { *static_cast<Value *>(out) = value; }

void get_attribute(void *out, int attribute, Address address, const Block *block) {
  switch (attribute) {
  case CONTEXT:
    return store<Handle>(out, block ? block->context->handle : 0);
  case MEMORY_TYPE:
    return store<unsigned>(out, block ? 1 + block->on_device : 0);
  case DEVICE_POINTER:
    return store<Address>(out, block ? address : 0);
  case HOST_POINTER:
    return store<Address>(out, block && block->on_device ? 0 : address);
  case IS_MANAGED:
    return store<unsigned>(out, 0);
  case DEVICE_ORDINAL:
    return store<int>(out, block ? block->context->device : -2);
  case RANGE_START_ADDR:
    return store<Address>(out, block ? block->address : 0);
  case RANGE_SIZE:
    return store<size_t>(out, block ? block->size : 0);
  default:
    demand(false, INVALID_VALUE, "the fake driver lacks this attribute");
  }
}
} // namespace

Block::~Block() {
  if (owns_bytes) munmap(bytes, size);
}

void release_blocks_of(const Context &context) {
  for (auto blocks = driver().blocks; auto &[address, block] : blocks)
    if (block->context.get() == &context) release(block);
}

void require_working_memory(const Context &context, size_t extra_bytes) {
  require(WORKING_BYTES + extra_bytes <= free_bytes(context), OUT_OF_MEMORY);
}

Span device_span(Address address, size_t size) {
  auto block = block_overlapping(address, 1);
  demand(block != nullptr, INVALID_VALUE, "the device address is freed, or was never allocated");
  demand(contains(*block, address, size), INVALID_VALUE, "the range passes the end of its allocation");
  return {block->bytes + (address - block->address), block};
}

Span host_span(const void *pointer, size_t size) {
  auto address = reinterpret_cast<Address>(pointer);
  demand(address != 0 && (address < FIRST_DEVICE_ADDRESS || address >= END_DEVICE_ADDRESS), INVALID_VALUE,
         "the host pointer is null or a device address");
  auto block = block_overlapping(address, size);
  require(!block || contains(*block, address, size), INVALID_VALUE); // partly registered
  return {reinterpret_cast<char *>(address), block};
}

Span reachable_span(const Context &context, Address address, size_t size) {
  Span span = device_span(address, size);
  Handle owner = span.block->context->handle;
  demand(!span.block->on_device || owner == context.handle || context.peers.contains(owner), INVALID_VALUE,
         "the memory is another context's, and peer access is off");
  return span;
}

extern "C" {
Result cuMemAlloc_v2(Address *address, size_t size) {
  DRIVER_CALL(Create, {
    auto context = healthy_context();
    refuse_unsafe_call();
    demand(size > 0, INVALID_VALUE, "the size is 0");
    require(size <= free_bytes(*context), OUT_OF_MEMORY);
    char *bytes = map_garbage(size);
    *address = new_device_address(size);
    add(new Block{{}, *address, size, context, bytes, true, true});
  });
}

Result cuMemHostAlloc(void **pointer, size_t size, unsigned) {
  DRIVER_CALL(Create, {
    auto context = healthy_context();
    refuse_unsafe_call();
    char *bytes = map_garbage(size);
    add(new Block{{}, reinterpret_cast<Address>(bytes), size, context, bytes, false, true});
    *pointer = bytes;
  });
}

Result cuMemHostRegister_v2(void *pointer, size_t size, unsigned flags) {
  DRIVER_CALL(Create, {
    auto context = healthy_context();
    refuse_unsafe_call();
    auto address = reinterpret_cast<Address>(pointer);
    demand(size > 0 && flags <= REGISTER_FLAGS, INVALID_VALUE, "the size is 0, or a flag is unknown");
    require(!block_overlapping(address, size), HOST_MEMORY_ALREADY_REGISTERED);
    demand(is_mapped(address, size), INVALID_VALUE, "the range is not mapped");
    add(new Block{{}, address, size, context, static_cast<char *>(pointer), false, false});
  });
}

Result cuMemAllocHost_v2(void **pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }
Result cuMemFree_v2(Address address) {
  DRIVER_CALL(Release, { remove(address, true, true, INVALID_VALUE); });
}
Result cuMemFreeHost(Address address) {
  DRIVER_CALL(Release, { remove(address, false, true, INVALID_VALUE); });
}
Result cuMemHostUnregister(Address address) {
  DRIVER_CALL(Release, { remove(address, false, false, HOST_MEMORY_NOT_REGISTERED); });
}

Result cuMemHostGetDevicePointer_v2(Address *out, Address address, unsigned flags) {
  DRIVER_CALL(Query, {
    current_context();
    auto block = block_overlapping(address, 1);
    require(flags == 0 && block && !block->on_device, INVALID_VALUE);
    *out = address;
  });
}

Result cuMemGetInfo_v2(size_t *free, size_t *total) {
  DRIVER_CALL(Query, {
    *free = free_bytes(*current_context());
    *total = driver().memory_bytes;
  });
}

Result cuMemGetAddressRange_v2(Address *base, size_t *size, Address address) {
  DRIVER_CALL(Query, {
    current_context();
    auto block = block_overlapping(address, 1);
    require(block != nullptr, NOT_FOUND);
    if (base) *base = block->address;
    if (size) *size = block->size;
  });
}

// The handle names the allocation, but no other process can open it.
Result cuIpcGetMemHandle(char handle[IPC_HANDLE_BYTES], Address address) {
  DRIVER_CALL(Query, {
    current_context();
    auto block = block_overlapping(address, 1);
    require(block && block->on_device, INVALID_VALUE);
    std::memset(handle, 0, IPC_HANDLE_BYTES);
    std::memcpy(handle, &block->address, sizeof block->address);
  });
}

// Unlike the call for one attribute, this one succeeds for an address that CUDA does not know.
Result cuPointerGetAttributes(unsigned count, const int *attributes, void **out, Address address) {
  DRIVER_CALL(Query, {
    auto block = block_overlapping(address, 1);
    for (unsigned i = 0; i < count; i++) get_attribute(out[i], attributes[i], address, block.get());
  });
}

Result cuPointerGetAttribute(void *out, int attribute, Address address) {
  DRIVER_CALL(Query, {
    auto block = block_overlapping(address, 1);
    require(block != nullptr, INVALID_VALUE);
    get_attribute(out, attribute, address, block.get());
  });
}
}
