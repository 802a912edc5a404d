// The same jobs done by hand with a framework's own calls. Each Driver has a stream of its own.
#pragma once

#include "harness/data.hpp"
#include "peers/kernels.hpp"

#include <coaster.h>
#include <memory>
#include <span>
#include <string>
#include <vector>

// Owns a host pointer, a device pointer or a cl_mem.
using Buffer = std::shared_ptr<void>;

enum class Direction { Up, Down };

struct Piece {
  void *buffer;
  size_t offset;
  byte *host;
  size_t size;
};

// One side of a strided copy: a buffer's handle, or a pointer to ordinary memory.
struct Pitched {
  void *data;
  size_t pitch;
  bool is_host;
};

struct CallNames {
  std::string allocate, pin, transfer, batch, rows, copy, fill, launch;
};

class Driver {
public:
  virtual ~Driver() = default;
  virtual CallNames names() const = 0;
  // Lets the calling thread use this driver.
  virtual void attach_thread() {}

  virtual Buffer allocate(size_t size) = 0;
  virtual Buffer pin(size_t size) = 0;

  virtual void queue_transfer(Direction direction, const Piece &piece) = 0;
  virtual void queue_batch(Direction direction, std::span<const Piece> pieces) {
    for (const Piece &piece : pieces) queue_transfer(direction, piece);
  }
  virtual void queue_rows(const Pitched &destination, const Pitched &source, size_t width, size_t count) = 0;
  virtual void queue_copy(void *destination, void *source, size_t size) = 0;
  virtual void queue_fill(void *destination, size_t size, uint32_t word) = 0;
  virtual void queue_launch(Operation operation, size_t items, std::span<void *> buffers) = 0;
  virtual void flush() {}
  virtual void finish() = 0;

  // Returns when the bytes have arrived.
  virtual void transfer(Direction direction, const Piece &piece) {
    queue_transfer(direction, piece);
    finish();
  }
  void upload(const Buffer &buffer, const byte *host, size_t size) {
    transfer(Direction::Up, {buffer.get(), 0, const_cast<byte *>(host), size});
  }
  void download(const Buffer &buffer, byte *host, size_t size) {
    transfer(Direction::Down, {buffer.get(), 0, host, size});
  }

  // Drivers and the kernel commit memory at its first use, which no timed run should pay for.
  virtual Buffer allocate_touched(size_t size) {
    const size_t whole_words = (size + 3) / 4 * 4;
    Buffer buffer = allocate(whole_words);
    queue_fill(buffer.get(), whole_words, 0x5A17C3E9);
    finish();
    return buffer;
  }
};

std::unique_ptr<Driver> open_native_driver();
std::unique_ptr<Driver> open_opencl_driver(void *device_id);
std::unique_ptr<Driver> open_cuda_driver(int ordinal);

inline std::unique_ptr<Driver> open_driver(const co_device_info &device) {
  if (device.framework == CO_CUDA) return open_cuda_driver(static_cast<int>(device.ordinal));
  return device.framework == CO_OPENCL ? open_opencl_driver(device.raw) : open_native_driver();
}
