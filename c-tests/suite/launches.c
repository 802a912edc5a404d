/* Grids and arguments, on every framework. */
#include "launches.h"

enum { SIZE = 4096 };

static void check_grid(const target *t, co_kernel number_items, co_grid grid) {
  note("grid %zu x %zu x %zu, group %zu x %zu x %zu", grid.global[0], grid.global[1], grid.global[2],
       grid.local[0], grid.local[1], grid.local[2]);
  size_t rows = MAX(grid.global[1], 1), count = grid.global[0] * rows * MAX(grid.global[2], 1),
         room = count + 1024;
  uint32_t *expected = new_bytes(room * 4, 0);
  for (size_t n = 0; n < count; n++) expected[n] = n + 1;
  co_mem out = new_mem(t->backend, room * 4);
  OK(LAUNCH(number_items, &grid, CO_BLOCKING, MEM(out, CO_READ_WRITE), VALUE(uint32_t, grid.global[0]),
            VALUE(uint32_t, rows)));
  CHECK_MEM(out, 0, expected, room * 4);
}

static void check_axpy(co_kernel axpy, co_mem y, co_mem x, co_stream stream) {
  size_t size = info_of(y).size;
  uint8_t *expected = new_copy(noise(size, 1), size);
  OK(co_sync_in(y, 0, expected, size));
  OK(co_sync_in(x, 0, noise(size, 2), size));
  OK(LAUNCH(axpy, ITEMS(size), stream, MEM(y, CO_READ_WRITE), MEM(x, CO_READ), VALUE(uint32_t, 5)));
  apply_axpy(expected, noise(size, 2), 5, size);
  CHECK_MEM(y, 0, expected, size);
}

static void check_local_memory(const target *t, co_kernel mirror) {
  size_t size = scaled(MIB, SIZE);
  const uint8_t *input = noise(size, 1);
  uint8_t *expected = new_bytes(size, 0);
  for (size_t i = 0; i < size; i++) expected[i] = input[i ^ (MIRROR_GROUP - 1)];
  co_mem out = new_mem(t->backend, size), in = new_mem_holding(t->backend, input, size);
  co_grid grid = {.global = {size}, .local = {MIRROR_GROUP}};
  OK(LAUNCH(mirror, &grid, CO_BLOCKING, MEM(out, CO_DISCARD), MEM(in, CO_READ), {.size = MIRROR_GROUP}));
  CHECK_MEM(out, 0, expected, size);
}

/* The values sit at odd addresses and are wiped before the kernel can start. */
static void check_values(const target *t, co_kernel store_values) {
  const uint64_t expected[] = {0xa1, 0xb1b2, 0xc1c2c3c4, 0xd1d2d3d4d5d6d7d8, 0xe1, 0xf100000000000000};
  const size_t sizes[] = {1, 2, 4, 8, sizeof(word_pair)};
  uint8_t *packed = new_bytes(sizeof expected + 1, 0);
  memcpy(packed + 1, expected, sizeof expected);
  co_arg args[6] = {MEM(new_mem(t->backend, sizeof expected), CO_DISCARD)};
  for (size_t i = 0; i < COUNT(sizes); i++)
    args[i + 1] = (co_arg){.value = packed + 1 + 8 * i, .size = sizes[i]};
  OK(co_launch(store_values, ITEMS(1), args, COUNT(args), new_delayed_stream(t)));
  memset(packed, 0, sizeof expected + 1);
  CHECK_MEM(args[0].mem, 0, expected, sizeof expected);
}

void check_kernels(const target *t, kernels k) {
  check_axpy(k.axpy, new_mem(t->backend, SIZE), new_mem(t->backend, SIZE), new_stream(t->backend));
  check_local_memory(t, k.mirror);
  check_values(t, k.store_values);
  check_grid(t, k.number_items, (co_grid){.global = {12, 5, 3}});
}

TEST(kernels_take_memory_values_and_local_memory) { check_kernels(t, new_kernels(t)); }

TEST(every_item_of_a_grid_runs_exactly_once) {
  const co_grid grids[] = {
      {.global = {1}},
      {.global = {1009}},
      {.global = {scaled(1000003, 2053)}},
      {.global = {scaled(MIB, SIZE)}},
      {.global = {512}, .local = {128}},
      {.global = {33, 7}},
      {.global = {64, 16}, .local = {16, 4}},
      {.global = {1, 1, 301}},
      {.global = {2, scaled(70000, 700)}},
      {.global = {8, 6, 4}, .local = {4, 3, 2}},
      {.global = {5, 0, 3}},
  };
  co_kernel number_items = new_kernels(t).number_items;
  for (size_t i = 0; i < COUNT(grids); i++) check_grid(t, number_items, grids[i]);
}

TEST(any_view_or_slice_is_an_argument) {
  kernels k = new_kernels(t);
  co_stream stream = new_stream(t->backend);
  foreach (size_t, offset, 1, 4, 64, 512) {
    note("offset %zu", offset);
    co_mem root = new_mem(t->backend, 4 * SIZE), upper = new_view(root, 2 * SIZE + 1, 2 * SIZE - 1);
    check_axpy(k.axpy, new_view(root, offset, SIZE), new_view(upper, offset, SIZE), stream);
    CHECK_MEM_FILLED(root, 0, 0, offset);
    CHECK_MEM_FILLED(root, offset + SIZE, 0, SIZE);

    uint8_t *expected = new_copy(noise(2 * SIZE, 1), 2 * SIZE);
    co_tensor tensor = new_tensor_holding(t->backend, expected, 2 * SIZE),
              slice = new_slice(tensor, offset, offset + SIZE);
    OK(LAUNCH(k.axpy, ITEMS(SIZE), stream, TENSOR(slice, CO_READ_WRITE), TENSOR(slice, CO_READ),
              VALUE(uint32_t, 2)));
    apply_axpy(expected + offset, expected + offset, 2, SIZE);
    CHECK_TENSOR(tensor, t->backend, expected);
  }
}

TEST_ON(ON_OPENCL, unaligned_argument_may_not_overlap_another_that_is_written) {
  co_kernel axpy = new_kernels(t).axpy;
  uint8_t *expected = new_copy(noise(SIZE, 1), SIZE);
  co_tensor whole = new_tensor_holding(t->backend, expected, SIZE), part = new_slice(whole, 101, 201);
  FAILS(CO_ERR_UNSUPPORTED, LAUNCH(axpy, ITEMS(100), CO_BLOCKING, TENSOR(whole, CO_READ_WRITE),
                                   TENSOR(part, CO_READ_WRITE), VALUE(uint32_t, 3)));
  SAYS("overlap");
  CHECK_TENSOR(whole, t->backend, expected);
  OK(LAUNCH(axpy, ITEMS(100), CO_BLOCKING, TENSOR(whole, CO_READ_WRITE), TENSOR(part, CO_READ),
            VALUE(uint32_t, 3)));
  apply_axpy(expected, expected + 101, 3, 100);
  CHECK_TENSOR(whole, t->backend, expected);
}

TEST_PAIR(tensor_follows_kernels_between_backends) {
  co_kernel here = new_kernels(t).axpy, there = new_kernels(u).axpy;
  uint8_t *expected = new_bytes(SIZE, 0);
  co_tensor y = new_tensor(SIZE), x = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  co_stream streams[] = {new_delayed_stream(t), new_stream(u->backend)};
  for (uint32_t round = 0; round < 6; round++) {
    OK(LAUNCH(round % 2 ? there : here, ITEMS(SIZE), streams[round % 2], TENSOR(y, CO_READ_WRITE),
              TENSOR(x, CO_READ), VALUE(uint32_t, 2 * round + 1)));
    apply_axpy(expected, noise(SIZE, 1), 2 * round + 1, SIZE);
  }
  CHECK_TENSOR(y, u->backend, expected);
  CHECK_EQ(settled_stats(t).bytes_in, SIZE + 2 * SIZE);
  CHECK_EQ(settled_stats(u).bytes_in, SIZE + 3 * SIZE);

  co_mem elsewhere = new_mem(u->backend, SIZE);
  co_status expected_status = t->device.id == u->device.id ? CO_OK : CO_ERR_WRONG_BACKEND;
  FAILS(expected_status, LAUNCH(here, ITEMS(SIZE), CO_BLOCKING, MEM(elsewhere, CO_READ_WRITE),
                                TENSOR(x, CO_READ), VALUE(uint32_t, 1)));
  FAILS(expected_status, LAUNCH(here, ITEMS(SIZE), streams[1], TENSOR(y, CO_READ_WRITE), TENSOR(x, CO_READ),
                                VALUE(uint32_t, 1)));
  new_loan(x, u->backend, CO_READ_WRITE);
  FAILS(CO_ERR_BUSY, LAUNCH(here, ITEMS(SIZE), CO_BLOCKING, TENSOR(y, CO_READ_WRITE), TENSOR(x, CO_READ),
                            VALUE(uint32_t, 1)));
  OK(co_free(new_loan(y, u->backend, CO_READ_WRITE)));
}

typedef struct shared_kernel {
  const target *t;
  co_kernel ramp;
} shared_kernel;

static void launch_with_own_arguments(size_t index, void *argument) {
  const shared_kernel *shared = argument;
  enum { ROW = 512 };
  size_t rounds = scaled(100, 5);
  co_mem mem = new_mem(shared->t->backend, rounds * ROW);
  co_stream stream = index % 2 ? new_stream(shared->t->backend) : CO_BLOCKING;
  uint8_t *expected = new_bytes(rounds * ROW, 0);
  for (size_t round = 0; round < rounds; round++) {
    uint32_t first = round * 8 + index;
    OK(LAUNCH(shared->ramp, ITEMS(ROW), stream, MEM(new_view(mem, round * ROW, ROW), CO_DISCARD),
              VALUE(uint32_t, first)));
    apply_ramp(expected + round * ROW, first, ROW);
  }
  CHECK_MEM(mem, 0, expected, rounds * ROW);
}

TEST(threads_share_one_kernel) {
  run_threads(8, launch_with_own_arguments, &(shared_kernel){t, new_kernels(t).ramp});
}

TEST(grid_that_cannot_run_is_refused) {
  co_kernel ramp = new_kernels(t).ramp;
  co_tensor tensor = new_tensor_holding(new_host()->backend, noise(SIZE, 1), SIZE);
  const co_grid grids[] = {
      {.global = {100}, .local = {64}},   {.global = {64, 3}, .local = {8, 2}},
      {.global = {64}, .reserved[3] = 1}, {.global = {4 * GIB, 4 * GIB, 4 * GIB}},
      {.global = {MIB}, .local = {MIB}},
  };
  /* A C function has no limit on its groups. */
  for (size_t i = 0; i < COUNT(grids) - (t->info.framework == CO_NATIVE); i++) {
    note("grid %zu", i);
    FAILS(CO_ERR_INVALID_ARGUMENT,
          LAUNCH(ramp, &grids[i], CO_BLOCKING, TENSOR(tensor, CO_DISCARD), VALUE(uint32_t, 1)));
  }
  CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
}

TEST(malformed_arguments_are_refused) {
  co_kernel axpy = new_kernels(t).axpy;
  co_tensor y = new_tensor_holding(new_host()->backend, noise(SIZE, 1), SIZE),
            freed_tensor = new_tensor(SIZE);
  co_mem x = new_mem(t->backend, SIZE), freed = new_mem(t->backend, SIZE);
  OK(co_free(freed));
  OK(co_tensor_free(freed_tensor));
  const struct {
    co_status status;
    co_arg arg;
  } cases[] = {
      {CO_ERR_INVALID_ARGUMENT, {.mem = x, .tensor = y}},
      {CO_ERR_INVALID_ARGUMENT, {.mem = x, .value = "12345678", .size = 8}},
      {CO_ERR_INVALID_ARGUMENT, {.value = "x"}},
      {CO_ERR_INVALID_ARGUMENT, {.value = "x", .size = SIZE_MAX}},
      {CO_ERR_INVALID_ARGUMENT, {.mem = x, .access = 77}},
      {CO_ERR_INVALID_ARGUMENT, {.mem = x, .reserved = 1}},
      {CO_ERR_STALE_HANDLE, {.mem = freed}},
      {CO_ERR_STALE_HANDLE, {.tensor = freed_tensor}},
      {CO_ERR_INVALID_HANDLE, {.mem = {y.id}}},
      {CO_ERR_INVALID_HANDLE, {.tensor = {x.id}}},
      {CO_ERR_READ_ONLY, {.mem = new_loan(new_tensor(SIZE), t->backend, CO_READ)}},
  };
  for (size_t i = 0; i < COUNT(cases); i++) {
    note("case %zu", i);
    FAILS(cases[i].status,
          LAUNCH(axpy, ITEMS(SIZE), CO_BLOCKING, TENSOR(y, CO_DISCARD), cases[i].arg, VALUE(uint32_t, 1)));
  }
  CHECK_TENSOR(y, t->backend, noise(SIZE, 1));
}

TEST_ON(ON_DRIVERS, arguments_must_match_the_kernels_parameters) {
  kernels k = new_kernels(t);
  co_tensor tensor = new_tensor_holding(new_host()->backend, noise(SIZE, 1), SIZE);
  co_arg y = TENSOR(tensor, CO_DISCARD), x = MEM(new_mem(t->backend, SIZE), CO_READ),
         one = VALUE(uint32_t, 1);
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, y));
  SAYS("ramp");
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, y, one, one));
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, y, VALUE(uint64_t, 1)));
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, y, x));
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, one, one));
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, y, {.size = 4}));
  FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.mirror, ITEMS(SIZE), CO_BLOCKING, y, x, {.size = GIB}));
  if (t->info.framework == CO_OPENCL) {
    FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.ramp, ITEMS(SIZE), CO_BLOCKING, VALUE(uint64_t, 0x1234), one));
    FAILS(CO_ERR_INVALID_ARGUMENT, LAUNCH(k.mirror, ITEMS(SIZE), CO_BLOCKING, y, x, x));
  }
  CHECK_TENSOR(tensor, t->backend, noise(SIZE, 1));
}

enum { MOST_ARGUMENTS = 256 };

static void add_up_arguments(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end;
  for (size_t i = 1; i < MOST_ARGUMENTS; i++) *(uint64_t *)args[0] += *(uint64_t *)args[i];
}

TEST_ON(ON_NATIVE, launch_takes_256_arguments_and_no_more) {
  co_kernel kernel;
  OK(co_kernel_from_function(t->backend, add_up_arguments, &kernel));
  own_kernel(kernel);
  uint64_t values[MOST_ARGUMENTS + 1];
  co_arg args[MOST_ARGUMENTS + 1] = {{.mem = new_mem(t->backend, 8)}};
  for (size_t i = 1; i < COUNT(args); i++) {
    values[i] = i;
    args[i] = (co_arg){.value = &values[i], .size = 8};
  }
  FAILS(CO_ERR_INVALID_ARGUMENT, co_launch(kernel, ITEMS(1), args, MOST_ARGUMENTS + 1, CO_BLOCKING));
  SAYS_NUMBER(MOST_ARGUMENTS);
  OK(co_launch(kernel, ITEMS(1), args, MOST_ARGUMENTS, CO_BLOCKING));
  CHECK_MEM(args[0].mem, 0, &(uint64_t){255 * 256 / 2}, 8);
}
