// Ordinary host memory for the benchmarks: made, poisoned and checked on all cores.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

using std::byte;

// The first size bytes of two regions that last as long as the process, with their pages present.
const byte *random_bytes(size_t size);
byte *scratch_bytes(size_t size);

// Equal pieces at a fixed distance.
struct Rows {
  size_t width, count = 1, pitch = 0;
  size_t payload() const { return width * count; }
  size_t extent() const { return (count - 1) * pitch + width; }
};

// Offsets of successive windows in a span larger than the caches, so that no copy finds its bytes there.
class Windows {
public:
  Windows(size_t window, size_t at_least_span);
  size_t span() const { return span_; }
  size_t next();

private:
  size_t stride_, span_;
};

size_t usable_cores();
// Calls work(begin, end) on ranges that cover count items of item_size bytes.
void in_parallel(size_t count, size_t item_size, const std::function<void(size_t, size_t)> &work);

void copy_bytes(void *destination, const void *source, size_t size);
void poison(void *data, size_t size);

// These throw, naming the first place that is wrong.
void expect_same(const void *actual, const void *expected, const Rows &rows);
void expect_words(const void *actual, size_t size, const std::function<uint32_t(size_t index)> &expected);
void expect_incremented(const void *actual, const void *original, size_t size, uint32_t times);
