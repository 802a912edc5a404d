#include "harness/data.hpp"

#include "harness/row.hpp"
#include "harness/team.hpp"

#include <algorithm>
#include <cstring>
#include <sched.h>
#include <sys/mman.h>

namespace {

constexpr size_t page = 4 * KiB;

size_t whole_pages(size_t size) { return (size + page - 1) / page * page; }

// Address space, as malloc gets it for a large block, that is filled only as far as it is asked for.
class Region {
public:
  using Filler = void (*)(byte *base, size_t begin, size_t end);
  explicit Region(Filler fill) : fill_(fill) {
    void *mapped =
        mmap(nullptr, capacity, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::runtime_error("no address space for the host data");
    base_ = static_cast<byte *>(mapped);
  }

  byte *first(size_t size) {
    if (size > capacity) throw std::runtime_error(size_text(size) + " is more than the host data holds");
    if (size > filled_) {
      const size_t pages = whole_pages(size - filled_) / page;
      in_parallel(pages, page, [&](size_t begin, size_t end) {
        fill_(base_, filled_ + begin * page, filled_ + end * page);
      });
      filled_ += pages * page;
    }
    return base_;
  }

private:
  static constexpr size_t capacity = 5 * GiB;
  Filler fill_;
  byte *base_;
  size_t filled_ = 0;
};

// Each word is a hash of its place, so any range can be filled on its own.
void fill_random(byte *base, size_t begin, size_t end) {
  auto *words = reinterpret_cast<uint64_t *>(base);
  for (size_t index = begin / 8; index < end / 8; index++) {
    uint64_t hash = (index + 1) * 0x9E3779B97F4A7C15;
    hash = (hash ^ hash >> 30) * 0xBF58476D1CE4E5B9;
    words[index] = hash ^ hash >> 27;
  }
}

void fill_poison(byte *base, size_t begin, size_t end) { std::memset(base + begin, 0xA5, end - begin); }

[[noreturn]] void throw_wrong(size_t offset) {
  throw std::runtime_error("wrong data at byte " + std::to_string(offset));
}

void compare_range(const byte *actual, const byte *expected, size_t begin, size_t end) {
  if (std::memcmp(actual + begin, expected + begin, end - begin) != 0)
    throw_wrong(std::mismatch(actual + begin, actual + end, expected + begin).first - actual);
}

template <class Expected> void compare_words(const void *actual, size_t size, const Expected &expected) {
  const auto *words = static_cast<const uint32_t *>(actual);
  in_parallel(size / 4, 4, [&](size_t begin, size_t end) {
    for (size_t index = begin; index < end; index++)
      if (words[index] != expected(index)) throw_wrong(4 * index);
  });
}

} // namespace

const byte *random_bytes(size_t size) {
  static Region region(fill_random);
  return region.first(size);
}

byte *scratch_bytes(size_t size) {
  static Region region(fill_poison);
  return region.first(size);
}

Windows::Windows(size_t window, size_t at_least_span)
    : stride_(whole_pages(window)), span_(std::max(stride_, at_least_span)) {}

size_t Windows::next() {
  // One position for all rows, so that a new row does not start on the bytes that the last one used.
  static size_t position = 0;
  if (position + stride_ > span_) position = 0;
  return std::exchange(position, position + stride_);
}

size_t usable_cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

void in_parallel(size_t count, size_t item_size, const std::function<void(size_t, size_t)> &work) {
  const size_t threads = std::clamp<size_t>(count * item_size / (4 * MiB), 1, usable_cores());
  Team(threads).run([&](size_t member) { work(count * member / threads, count * (member + 1) / threads); });
}

void copy_bytes(void *destination, const void *source, size_t size) {
  in_parallel(size, 1, [&](size_t begin, size_t end) {
    std::memcpy(static_cast<byte *>(destination) + begin, static_cast<const byte *>(source) + begin,
                end - begin);
  });
}

void poison(void *data, size_t size) {
  in_parallel(size, 1, [&](size_t begin, size_t end) { fill_poison(static_cast<byte *>(data), begin, end); });
}

void expect_same(const void *actual, const void *expected, const Rows &rows) {
  const auto *left = static_cast<const byte *>(actual), *right = static_cast<const byte *>(expected);
  if (rows.count == 1)
    return in_parallel(rows.width, 1,
                       [&](size_t begin, size_t end) { compare_range(left, right, begin, end); });
  in_parallel(rows.count, rows.width, [&](size_t begin, size_t end) {
    for (size_t row = begin; row < end; row++)
      compare_range(left, right, row * rows.pitch, row * rows.pitch + rows.width);
  });
}

void expect_words(const void *actual, size_t size, const std::function<uint32_t(size_t)> &expected) {
  compare_words(actual, size, expected);
}

void expect_incremented(const void *actual, const void *original, size_t size, uint32_t times) {
  const auto *words = static_cast<const uint32_t *>(original);
  compare_words(actual, size, [&](size_t index) { return words[index] + times; });
}
