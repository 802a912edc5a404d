#include "peers/driver.hpp"

#include <algorithm>
#include <cstring>

namespace {

class NativeDriver final : public Driver {
public:
  CallNames names() const override {
    return {"malloc", "malloc", "memcpy", "memcpy loop", "memcpy loop", "memcpy", "std::fill", "plain loop"};
  }

  Buffer allocate(size_t size) override {
    void *data = std::malloc(size);
    if (!data) throw std::bad_alloc();
    return Buffer(data, std::free);
  }
  Buffer pin(size_t size) override { return allocate(size); }
  Buffer allocate_touched(size_t size) override {
    Buffer buffer = allocate(size);
    poison(buffer.get(), size);
    return buffer;
  }

  void queue_transfer(Direction direction, const Piece &piece) override {
    byte *held = static_cast<byte *>(piece.buffer) + piece.offset;
    if (direction == Direction::Up)
      std::memcpy(held, piece.host, piece.size);
    else
      std::memcpy(piece.host, held, piece.size);
  }
  void queue_rows(const Pitched &destination, const Pitched &source, size_t width, size_t count) override {
    for (size_t row = 0; row < count; row++)
      std::memcpy(static_cast<byte *>(destination.data) + row * destination.pitch,
                  static_cast<byte *>(source.data) + row * source.pitch, width);
  }
  void queue_copy(void *destination, void *source, size_t size) override {
    std::memcpy(destination, source, size);
  }
  void queue_fill(void *destination, size_t size, uint32_t word) override {
    std::fill_n(static_cast<uint32_t *>(destination), size / 4, word);
  }
  void queue_launch(Operation operation, size_t items, std::span<void *> buffers) override {
    const size_t begin[3] = {}, end[3] = {items, 1, 1};
    (operation == Operation::Add ? add_range : increment_range)(begin, end, buffers.data());
  }
  void finish() override {}
};

} // namespace

std::unique_ptr<Driver> open_native_driver() { return std::make_unique<NativeDriver>(); }
