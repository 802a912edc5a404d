/* Operations that move or compute bytes. */
#include "machine.h"

#include <string.h>
#include <sys/mman.h>

static uint8_t scratch[LARGEST];

typedef struct range {
  shadowed *mem;
  size_t offset, size;
} range;

static range take_range(machine *m, size_t most) {
  range taken = {.mem = TAKE_SLOT(m->mems)};
  taken.offset = take_size(m, taken.mem->size);
  taken.size = take_size(m, MIN(most, taken.mem->size - MIN(taken.offset, taken.mem->size)));
  return taken;
}

static uint8_t *shadow(range accepted) { return shadow_of(accepted.mem, accepted.offset, accepted.size); }
static const uint8_t *take_bytes(machine *m) { return noise(LARGEST, take_byte(m)); }

OPERATION(upload) {
  range to = take_range(m, LARGEST);
  const uint8_t *bytes = take_bytes(m);
  if (WRITE(co_sync_in_async(AS_MEM(to.mem), to.offset, bytes, to.size, take_stream(m))))
    memcpy(shadow(to), bytes, to.size);
}

OPERATION(download) {
  range from = take_range(m, LARGEST);
  if (CALL(co_sync_out(AS_MEM(from.mem), from.offset, scratch, from.size)))
    compare(m, scratch, shadow(from), from.size);
}

OPERATION(copy_through_a_file) {
  range from = take_range(m, LARGEST), to = take_range(m, from.size);
  int fd = own_fd(memfd_create("fuzz", MFD_CLOEXEC));
  size_t place = take_byte(m);
  if (CALL(co_sync_out_file(AS_MEM(from.mem), from.offset, fd, place, from.size)) && to.size <= from.size &&
      WRITE(co_sync_in_file(AS_MEM(to.mem), to.offset, fd, place, to.size)))
    memmove(shadow(to), shadow(from), to.size);
}

OPERATION(copy) {
  range from = take_range(m, LARGEST), to = take_range(m, from.size);
  if (WRITE(co_copy(AS_MEM(to.mem), to.offset, AS_MEM(from.mem), from.offset, to.size, take_stream(m))))
    memmove(shadow(to), shadow_of(from.mem, from.offset, to.size), to.size);
}

OPERATION(fill) {
  range to = take_range(m, LARGEST);
  size_t pattern_size = take_byte(m) % 40;
  const uint8_t *pattern = take_bytes(m);
  if (pattern_size && take_byte(m) != 255) to.size -= to.size % pattern_size;
  if (!WRITE(co_fill(AS_MEM(to.mem), to.offset, to.size, pattern, pattern_size, take_stream(m)))) return;
  uint8_t *bytes = shadow(to);
  for (size_t i = 0; i < to.size; i++) bytes[i] = i < pattern_size ? pattern[i] : bytes[i - pattern_size];
}

OPERATION(batch) {
  enum { MOST = 8, PIECE = LARGEST / MOST };
  range ranges[MOST];
  co_segment segments[MOST];
  size_t count = take_byte(m) % (MOST + 1);
  bool inward = take_byte(m) & 1;
  uint8_t *host = inward ? (uint8_t *)take_bytes(m) : scratch;
  for (size_t i = 0; i < count; i++) {
    ranges[i] = take_range(m, PIECE - 8);
    segments[i] = (co_segment){AS_MEM(ranges[i].mem), ranges[i].offset, host + i * PIECE, ranges[i].size};
  }
  if (!(inward ? WRITE(co_sync_in_batch(segments, count)) : CALL(co_sync_out_batch(segments, count)))) return;
  for (size_t i = 0; i < count; i++)
    if (inward)
      memcpy(shadow(ranges[i]), segments[i].host, ranges[i].size);
    else
      compare(m, segments[i].host, shadow(ranges[i]), ranges[i].size);
}

static uint8_t *shadow_row(const shadowed *mem, const size_t extent[3], size_t offset, const size_t pitch[2],
                           size_t row) {
  __int128 row_pitch = pitch[0] ? pitch[0] : extent[0],
           slice_pitch = pitch[1] ? pitch[1] : row_pitch * extent[1];
  __int128 start = offset + row % extent[1] * row_pitch + row / extent[1] * slice_pitch;
  CHECK(start <= LARGEST);
  return shadow_of(mem, (size_t)start, extent[0]);
}

OPERATION(copy_strided) {
  shadowed *to = TAKE_SLOT(m->mems), *from = TAKE_SLOT(m->mems);
  co_region box = {0};
  box.extent[0] = take_size(m, 64);
  box.extent[1] = take_size(m, 16);
  box.extent[2] = take_size(m, 3);
  box.dst_offset = take_size(m, to->size / 2);
  box.src_offset = take_size(m, from->size / 2);
  foreach (size_t *, pitch, box.dst_pitch, box.src_pitch) {
    pitch[0] = take_size(m, 128);
    pitch[1] = take_size(m, 2048);
  }
  if (!WRITE(co_copy_strided(AS_MEM(to), AS_MEM(from), &box, take_stream(m)))) return;
  size_t width = box.extent[0], rows = width ? box.extent[1] * box.extent[2] : 0;
  for (size_t row = 0; row < rows; row++)
    memcpy(scratch + row * width, shadow_row(from, box.extent, box.src_offset, box.src_pitch, row), width);
  for (size_t row = 0; row < rows; row++)
    memcpy(shadow_row(to, box.extent, box.dst_offset, box.dst_pitch, row), scratch + row * width, width);
}

static shadowed *take_operand(machine *m, co_access access, co_arg *argument) {
  bool is_tensor = take_byte(m) & 1;
  shadowed *operand = is_tensor ? TAKE_SLOT(m->tensors) : TAKE_SLOT(m->mems);
  *argument = is_tensor ? TENSOR(AS_TENSOR(operand), access) : MEM(AS_MEM(operand), access);
  return operand;
}

OPERATION(launch_ramp) {
  co_kernel ramp = TAKE_SLOT(m->kernels)->ramp;
  co_arg out;
  shadowed *y = take_operand(m, take_byte(m) & 1 ? CO_DISCARD : CO_READ_WRITE, &out);
  uint32_t first = take_byte(m);
  size_t items = y->size >> (out.access == CO_DISCARD ? 0 : take_byte(m) % 3);
  if (WRITE(LAUNCH(ramp, ITEMS(items), take_stream(m), out, VALUE(uint32_t, first))))
    apply_ramp(shadow_of(y, 0, items), first, items);
}

OPERATION(launch_axpy) {
  co_kernel axpy = TAKE_SLOT(m->kernels)->axpy;
  co_arg out, in;
  shadowed *y = take_operand(m, CO_READ_WRITE, &out), *x = take_operand(m, CO_READ, &in);
  size_t items = MIN(x->size, y->size);
  bool would_race = x->bytes != y->bytes && x->bytes < y->bytes + items && y->bytes < x->bytes + items;
  if (!would_race && WRITE(LAUNCH(axpy, ITEMS(items), take_stream(m), out, in, VALUE(uint32_t, 3))))
    apply_axpy(shadow_of(y, 0, items), shadow_of(x, 0, items), 3, items);
}

operation *const transfer_operations[] = {
    upload, download, copy, fill, batch, copy_strided, launch_ramp, launch_axpy, copy_through_a_file, NULL};
