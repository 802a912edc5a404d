#include "routes.h"

#include "model.h"

#include <unistd.h>

const char *route_name(route way) {
  static const char *const names[] = {"sync",      "batch",        "file",   "device copy",  "pinned copy",
                                      "host copy", "strided copy", "kernel", "async upload", "fill"};
  return names[way];
}

bool takes_stream(route way) { return way >= BY_DEVICE_COPY; }

static place far_end(route way) {
  if (way == BY_PINNED_COPY) return PINNED;
  return way == BY_HOST_COPY ? ADOPTED : ON_DEVICE;
}

static size_t covered_size(route way, co_mem mem) {
  size_t size = info_of(mem).size;
  return way == BY_KERNEL ? grid_within(size).global[0] : size;
}

/* Copies the even bytes and then the odd ones, so that neither box is dense. */
static void copy_interleaved(co_mem dst, co_mem src, size_t size, co_stream stream) {
  for (size_t first = 0; first < 2; first++) {
    co_region region = {{1, (size + 1 - first) / 2, 1}, first, {2, 0}, first, {2, 0}};
    OK(co_copy_strided(dst, src, &region, stream));
  }
}

static void copy_on_stream(operation op, co_mem dst, co_mem src, size_t size) {
  co_grid grid = grid_within(size);
  if (op.route == BY_KERNEL)
    OK(LAUNCH(op.axpy, &grid, op.stream, MEM(dst, CO_READ_WRITE), MEM(src, CO_READ), VALUE(uint32_t, 0)));
  else if (op.route == BY_STRIDED_COPY)
    copy_interleaved(dst, src, size, op.stream);
  else
    OK(co_copy(dst, 0, src, 0, size, op.stream));
}

co_mem library_read(operation op, co_mem src) {
  size_t size = covered_size(op.route, src), half = size / 2;
  uint8_t *bytes = new_bytes(size, 0xa5);
  if (takes_stream(op.route)) {
    co_mem result = new_placed(op.t, far_end(op.route), bytes, size);
    copy_on_stream(op, result, src, size);
    return result;
  }
  if (op.route == BY_SYNC) {
    OK(co_sync_out(src, 0, bytes, size));
  } else if (op.route == BY_BATCH) {
    OK(co_sync_out_batch((co_segment[]){{src, half, bytes + half, size - half}, {src, 0, bytes, half}}, 2));
  } else {
    int fd = new_temp_file().fd;
    OK(co_sync_out_file(src, 0, fd, 0, size));
    CHECK_EQ(pread(fd, bytes, size, 0), size);
  }
  return new_adopted(op.t->backend, bytes, size, 0);
}

void library_write(operation op, co_mem dst, uint8_t *expected, uint64_t seed) {
  size_t size = covered_size(op.route, dst), half = size / 2;
  uint8_t *bytes = memcpy(expected, noise(size, seed), size);
  if (op.route == BY_SYNC) {
    OK(co_sync_in(dst, 0, bytes, size));
  } else if (op.route == BY_BATCH) {
    OK(co_sync_in_batch((co_segment[]){{dst, half, bytes + half, size - half}, {dst, 0, bytes, half}}, 2));
  } else if (op.route == BY_FILE) {
    int fd = new_temp_file().fd;
    CHECK_EQ(write(fd, bytes, size), size);
    OK(co_sync_in_file(dst, 0, fd, 0, size));
  } else if (op.route == BY_ASYNC_UPLOAD) {
    OK(co_sync_in_async(dst, 0, bytes, size, op.stream));
  } else if (op.route == BY_FILL) {
    OK(co_fill(dst, 0, size, memset(bytes, bytes[0], size), 1, op.stream));
  } else {
    copy_on_stream(op, dst, new_placed(op.t, far_end(op.route), bytes, size), size);
  }
}
