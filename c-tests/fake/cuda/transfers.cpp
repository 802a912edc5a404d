// Copies and memsets.
#include "driver.hpp"
#include <cstring>

namespace {
enum MemoryType : unsigned { HOST = 1, DEVICE = 2 };

// One side of a CUDA_MEMCPY2D.
struct Side {
  size_t x = 0, y = 0;
  MemoryType type;
  const char *host = nullptr;
  Address device = 0;
  Handle array = 0;
  size_t pitch = 0;
};
struct Copy {
  Side from, to;
  size_t width, height;
};

Side on_host(const void *pointer) { return {.type = HOST, .host = static_cast<const char *>(pointer)}; }
Side on_device(Address address) { return {.type = DEVICE, .device = address}; }

Span resolve(const Side &side, const Copy &copy) {
  demand(side.type == HOST || side.type == DEVICE, INVALID_VALUE, "the fake driver lacks this memory type");
  size_t start = side.y * side.pitch + side.x, size = (copy.height - 1) * side.pitch + copy.width;
  return side.type == HOST ? host_span(side.host + start, size) : device_span(side.device + start, size);
}

void copy_rows(char *to, size_t to_pitch, const char *from, size_t from_pitch, const Copy &copy) {
  for (size_t row = 0; row < copy.height; row++)
    std::memmove(to + row * to_pitch, from + row * from_pitch, copy.width);
}

// A pageable source is read before the call returns, and a pageable destination makes it wait.
void queue_copy(Copy copy, Handle stream_handle) {
  auto stream = find_stream(stream_handle);
  if (copy.width == 0 || copy.height == 0) return;
  Span from = resolve(copy.from, copy), to = resolve(copy.to, copy);
  demand(copy.height > 1 || from.bytes + copy.width <= to.bytes || to.bytes + copy.width <= from.bytes,
         INVALID_VALUE, "the source and the destination overlap");
  if (!from.block || !to.block) {
    if (stream->capture) note_violation("a graph would keep the address of pageable memory");
    refuse_under_capture(*stream);
  }
  if (!to.block) refuse_unsafe_call();
  std::shared_ptr<char[]> staged;
  if (!from.block) {
    staged.reset(new char[copy.width * copy.height]);
    copy_rows(staged.get(), copy.width, from.bytes, copy.from.pitch, copy);
    from.bytes = staged.get();
    copy.from.pitch = copy.width;
  }
  auto run = [copy, from, to, staged] {
    copy_rows(to.bytes, copy.to.pitch, from.bytes, copy.from.pitch, copy);
  };
  enqueue_work(*stream, {run, {from.block, to.block}});
  driver().counts.copies++;
  if (from.block && to.block && from.block->on_device && to.block->on_device)
    driver().counts.peer_copies += from.block->context->device != to.block->context->device;
  if (to.block) return;
  wait_for(stream->end());
  require_healthy(*stream->context);
}

void queue_linear(Side to, Side from, size_t size, Handle stream) { queue_copy({from, to, size, 1}, stream); }

// The calls without a stream wait only if the host's memory would otherwise still be in use.
void copy_on_legacy_stream(Side to, Side from, size_t size) {
  refuse_unsafe_call();
  queue_linear(to, from, size, 0);
  if (to.type == HOST || (from.type == HOST && host_span(from.host, size).block))
    wait_for(find_stream(0)->end());
  healthy_context();
}

template <class Word> void queue_memset(Address address, Word value, size_t count, Handle stream_handle) {
  auto stream = find_stream(stream_handle);
  if (count == 0) return;
  demand(address % sizeof(Word) == 0, INVALID_VALUE, "the address is not aligned to the pattern");
  Span to = reachable_span(*stream->context, address, count * sizeof(Word));
  enqueue_work(*stream, {[=] { std::fill_n(reinterpret_cast<Word *>(to.bytes), count, value); }, {to.block}});
}

void check_pitch(const Side &side, size_t width) {
  demand(side.pitch >= side.x + width, INVALID_VALUE, "a pitch is less than the row");
  demand(side.pitch <= MAX_PITCH, INVALID_VALUE, "a pitch is beyond CU_DEVICE_ATTRIBUTE_MAX_PITCH");
}

void check_owner(Address address, Handle context) {
  demand(device_span(address, 0).block->context->handle == context, INVALID_CONTEXT,
         "the memory is not of the context named");
}
} // namespace

extern "C" {
Result cuMemcpyHtoDAsync_v2(Address to, const void *from, size_t size, Handle stream) {
  DRIVER_CALL(Queue, { queue_linear(on_device(to), on_host(from), size, stream); });
}
Result cuMemcpyDtoHAsync_v2(void *to, Address from, size_t size, Handle stream) {
  DRIVER_CALL(Queue, { queue_linear(on_host(to), on_device(from), size, stream); });
}
Result cuMemcpyDtoDAsync_v2(Address to, Address from, size_t size, Handle stream) {
  DRIVER_CALL(Queue, { queue_linear(on_device(to), on_device(from), size, stream); });
}
Result cuMemcpyHtoD_v2(Address to, const void *from, size_t size) {
  DRIVER_CALL(Queue, { copy_on_legacy_stream(on_device(to), on_host(from), size); });
}
Result cuMemcpyDtoH_v2(void *to, Address from, size_t size) {
  DRIVER_CALL(Queue, { copy_on_legacy_stream(on_host(to), on_device(from), size); });
}
Result cuMemcpyDtoD_v2(Address to, Address from, size_t size) {
  DRIVER_CALL(Queue, { copy_on_legacy_stream(on_device(to), on_device(from), size); });
}

Result cuMemcpyPeerAsync(Address to, Handle to_context, Address from, Handle from_context, size_t size,
                         Handle stream) {
  DRIVER_CALL(Queue, {
    if (size == 0) return;
    check_owner(to, to_context);
    check_owner(from, from_context);
    queue_linear(on_device(to), on_device(from), size, stream);
  });
}

Result cuMemcpy2DAsync_v2(const void *description, Handle stream) {
  DRIVER_CALL(Queue, {
    Copy copy{};
    std::memcpy(&copy, description, sizeof copy);
    check_pitch(copy.from, copy.width);
    check_pitch(copy.to, copy.width);
    queue_copy(copy, stream);
  });
}

Result cuMemsetD8Async(Address to, uint8_t value, size_t count, Handle stream) {
  DRIVER_CALL(Queue, { queue_memset(to, value, count, stream); });
}
Result cuMemsetD16Async(Address to, uint16_t value, size_t count, Handle stream) {
  DRIVER_CALL(Queue, { queue_memset(to, value, count, stream); });
}
Result cuMemsetD32Async(Address to, uint32_t value, size_t count, Handle stream) {
  DRIVER_CALL(Queue, { queue_memset(to, value, count, stream); });
}
Result cuMemsetD8_v2(Address to, uint8_t value, size_t count) { return cuMemsetD8Async(to, value, count, 0); }
}
