// What the entries of the library's own PTX do.
#include "driver.hpp"
#include <bit>
#include <cstring>

namespace {
struct Box {
  uint64_t to, from, words, rows, slices, to_row_pitch, to_slice_pitch, from_row_pitch, from_slice_pitch;
};
struct Piece {
  uint64_t to, from, size;
};
constexpr size_t BOX_PARAMETERS = sizeof(Box) / sizeof(uint64_t);

size_t rect_word_size(const std::string &name) {
  for (size_t size : {1, 2, 4, 8, 16})
    if (name == "coaster_copy_rect_" + std::to_string(size)) return size;
  return 0;
}

Work copy_rect(const Context &context, size_t word, const Box &box) {
  if (box.words == 0 || box.rows == 0 || box.slices == 0) return {[] {}};
  size_t width = box.words * word;
  auto resolve = [&](Address start, uint64_t row_pitch, uint64_t slice_pitch) {
    uint64_t steps = (box.rows > 1 ? row_pitch : 0) | (box.slices > 1 ? slice_pitch : 0);
    demand((start | steps) % word == 0, INVALID_VALUE, "a box is not aligned to its word");
    return reachable_span(context, start,
                          (box.slices - 1) * slice_pitch + (box.rows - 1) * row_pitch + width);
  };
  Span to = resolve(box.to, box.to_row_pitch, box.to_slice_pitch);
  Span from = resolve(box.from, box.from_row_pitch, box.from_slice_pitch);
  auto run = [=] {
    // Backwards, because a kernel's items have no order.
    for (uint64_t slice = box.slices; slice-- > 0;)
      for (uint64_t row = box.rows; row-- > 0;)
        std::memmove(to.bytes + slice * box.to_slice_pitch + row * box.to_row_pitch,
                     from.bytes + slice * box.from_slice_pitch + row * box.from_row_pitch, width);
  };
  return {run, {to.block, from.block}};
}

// The table may itself be the result of queued work, so it is read only when the kernel runs.
Work copy_list(const std::shared_ptr<Context> &context, Address address, size_t count) {
  demand(address % alignof(Piece) == 0, INVALID_VALUE, "the table is not aligned");
  Span table = reachable_span(*context, address, count * sizeof(Piece));
  auto run = [=] {
    for (size_t i = count; i-- > 0;) {
      Piece piece = reinterpret_cast<const Piece *>(table.bytes)[i];
      if (piece.size == 0) continue;
      std::memmove(reachable_span(*context, piece.to, piece.size).bytes,
                   reachable_span(*context, piece.from, piece.size).bytes, piece.size);
    }
  };
  return {run, {table.block}};
}
} // namespace

size_t builtin_parameter_count(const std::string &name) {
  if (name == "coaster_copy_list") return 1;
  return rect_word_size(name) ? BOX_PARAMETERS : 0;
}

Work builtin_work(const std::string &name, const std::shared_ptr<Context> &context, unsigned blocks,
                  void **parameters) {
  uint64_t values[BOX_PARAMETERS] = {};
  for (size_t i = 0; i < builtin_parameter_count(name); i++)
    std::memcpy(&values[i], parameters[i], sizeof *values);
  size_t word = rect_word_size(name);
  return word ? copy_rect(*context, word, std::bit_cast<Box>(values)) : copy_list(context, values[0], blocks);
}
