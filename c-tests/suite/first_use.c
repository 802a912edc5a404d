/* New memory is zeroed at its first use, which must not make the caller wait for a stream. */
#include "suite.h"

typedef enum first_use { FILL, COPY_TO, COPY_FROM, LAUNCH_ON_VIEW, RAW_POINTER } first_use;
enum { PART_OFFSET = 4096, PART = 1024 };

/* The block's earlier owner still has a write queued on the stream, which the zeroing must follow. */
static void check_first_use_passes(const target *t, first_use use, size_t size, uint32_t flags) {
  const target *pool = limited(t, 0);
  co_kernel axpy = new_kernels(pool).axpy;
  co_mem other = new_mem_holding(pool->backend, noise(PART, 1), PART);
  /* A driver may wait for the whole device when it first runs a kernel. */
  OK(LAUNCH(axpy, ITEMS(PART), CO_BLOCKING, MEM(other, CO_READ_WRITE), MEM(other, CO_READ),
            VALUE(uint32_t, 0)));
  co_mem earlier = new_mem_with(pool->backend, size, flags);
  OK(co_sync_in(earlier, 0, noise(size, 2), size));
  co_stream stream = new_stream(pool->backend);
  uint8_t *expected = new_bytes(size, 0);
  stall *held = begin_stall(pool, stream);
  OK(co_copy(earlier, 0, other, 0, PART, stream));
  OK(co_free(earlier));

  co_mem mem = new_mem_with(pool->backend, size, flags), part = new_view(mem, PART_OFFSET, PART);
  switch (use) {
  case FILL:
    OK(co_fill(mem, PART_OFFSET, PART, "f", 1, stream));
    memset(expected + PART_OFFSET, 'f', PART);
    break;
  case COPY_TO:
    OK(co_copy(mem, PART_OFFSET, other, 0, PART, stream));
    memcpy(expected + PART_OFFSET, noise(PART, 1), PART);
    break;
  case COPY_FROM:
    OK(co_copy(other, 0, mem, PART_OFFSET, PART, stream));
    break;
  case LAUNCH_ON_VIEW:
    OK(LAUNCH(axpy, ITEMS(PART), stream, MEM(part, CO_READ_WRITE), MEM(other, CO_READ), VALUE(uint32_t, 3)));
    apply_axpy(expected + PART_OFFSET, noise(PART, 1), 3, PART);
    break;
  case RAW_POINTER:
    raw_memory(pool, part, CO_READ_WRITE, stream);
  }
  END_STALL(held);
  CHECK_MEM(mem, 0, expected, size);
  if (use == COPY_FROM) CHECK_MEM_FILLED(other, 0, 0, PART);
}

#define TEST_FIRST_USE(frameworks, what, use, flags)                                                         \
  TEST_ON(frameworks, first_##what##_of_part_of_new_memory_passes_its_stream) {                              \
    foreach (size_t, size, 16 * KIB, scaled(8 * MIB, 256 * KIB))                                             \
      check_first_use_passes(t, use, size, flags);                                                           \
  }

TEST_FIRST_USE(ON_ALL, fill, FILL, 0)
TEST_FIRST_USE(ON_ALL, write, COPY_TO, 0)
TEST_FIRST_USE(ON_ALL, read, COPY_FROM, 0)
TEST_FIRST_USE(ON_ALL, launch, LAUNCH_ON_VIEW, 0)
TEST_FIRST_USE(ON_DRIVERS, raw_use, RAW_POINTER, 0)
TEST_FIRST_USE(ON_DRIVERS, pinned_write, COPY_TO, CO_MEM_PINNED)
TEST_FIRST_USE(ON_DRIVERS, pinned_read, COPY_FROM, CO_MEM_PINNED)
