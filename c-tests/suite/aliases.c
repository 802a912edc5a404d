/* Two adoptions or imports of overlapping bytes, or an export and an import of it, are ordered. */
#include "partner.h"
#include "suite.h"

enum { SIZE = 16 * 1024, SHIFT = 4096 };

static co_mem adopt(const target *t, co_framework framework, void *data, size_t size) {
  co_mem mem;
  OK(co_mem_from_raw(t->backend, &(co_raw){.framework = framework, .data = data, .size = size}, CO_BLOCKING,
                     &mem));
  return own_mem(mem);
}

typedef struct alias {
  const target *t;
  co_mem mem;
  size_t offset; /* of the SHIFT bytes that both hold */
} alias;

static void check_second_follows_first(alias first, alias second) {
  const target *t = first.t;
  OK(co_fill(first.mem, first.offset, SHIFT, "a", 1, new_delayed_stream(t)));
  CHECK_MEM_FILLED(second.mem, second.offset, 'a', SHIFT);

  co_mem copy = new_mem_holding(t->backend, noise(SHIFT, 1), SHIFT);
  OK(co_copy(copy, 0, first.mem, first.offset, SHIFT, new_delayed_stream(t)));
  OK(co_sync_in(second.mem, second.offset, noise(SHIFT, 2), SHIFT));
  CHECK_MEM_FILLED(copy, 0, 'a', SHIFT);

  co_stream early = new_delayed_stream(t), late = new_stream(second.t->backend);
  OK(co_fill(first.mem, first.offset, SHIFT, "b", 1, early));
  OK(co_fill(second.mem, second.offset, SHIFT, "c", 1, late));
  OK(co_stream_synchronize(late));
  OK(co_stream_synchronize(early));
  CHECK_MEM_FILLED(first.mem, first.offset, 'c', SHIFT);
}

static void check_ordered(alias first, alias second) {
  check_second_follows_first(first, second);
  check_second_follows_first(second, first);
}

TEST_PAIR(adoptions_of_the_same_host_bytes_are_ordered) {
  foreach (size_t, shift, 0, SIZE - SHIFT) {
    note("shift %zu", shift);
    uint8_t *bytes = new_bytes(2 * SIZE, 0);
    check_ordered((alias){t, adopt(t, CO_NATIVE, bytes, SIZE), shift},
                  (alias){u, adopt(u, CO_NATIVE, bytes + shift, SIZE), 0});
  }
}

TEST_ON(ON_DRIVERS, adoptions_of_the_same_device_bytes_are_ordered) {
  co_framework framework = t->info.framework;
  foreach (const target *, second, t, limited(t, 0)) {
    char *buffer = new_foreign_buffer(t, 2 * SIZE);
    size_t shift = framework == CO_CUDA ? SIZE - SHIFT : 0;
    check_ordered((alias){t, adopt(t, framework, buffer, SIZE), shift},
                  (alias){second, adopt(second, framework, buffer + shift, SIZE / 2), 0});
  }
}

static void release_sub_buffer(void *buffer) { CHECK_EQ(CL(clReleaseMemObject)(buffer), CL_SUCCESS); }

TEST_ON(ON_OPENCL, adoptions_of_a_buffer_and_its_sub_buffer_are_ordered) {
  cl_mem buffer = new_foreign_buffer(t, SIZE);
  cl_mem part =
      CL(clCreateSubBuffer)(buffer, 0, CL_BUFFER_CREATE_TYPE_REGION, &(cl_buffer_region){SHIFT, SHIFT}, NULL);
  CHECK(part);
  defer(release_sub_buffer, part);
  check_ordered((alias){t, adopt(t, CO_OPENCL, buffer, SIZE), SHIFT},
                (alias){t, adopt(t, CO_OPENCL, part, SHIFT), 0});
}

TEST(adoption_follows_work_queued_before_it_and_may_span_two_others) {
  uint8_t *bytes = new_bytes(2 * SIZE, 0);
  co_mem left = adopt(t, CO_NATIVE, bytes, SIZE), right = adopt(t, CO_NATIVE, bytes + SIZE, SIZE);
  OK(co_fill(left, 0, SIZE, "l", 1, new_delayed_stream(t)));
  OK(co_fill(right, 0, SIZE, "r", 1, new_delayed_stream(t)));
  co_mem middle = adopt(t, CO_NATIVE, bytes + SIZE - SHIFT, 2 * SHIFT);
  CHECK_MEM_FILLED(middle, SHIFT, 'r', SHIFT);
  CHECK_MEM_FILLED(middle, 0, 'l', SHIFT);
  OK(co_free(left));
  check_ordered((alias){t, middle, SHIFT}, (alias){t, right, 0});
}

TEST(adoptions_of_neighbouring_bytes_do_not_wait_for_each_other) {
  uint8_t *bytes = new_bytes(2 * SIZE, 0);
  const target *host = new_host();
  co_mem left = adopt(t, CO_NATIVE, bytes, SIZE), right = adopt(t, CO_NATIVE, bytes + SIZE, SIZE);
  co_stream stream = new_stream(host->backend);
  stall *held = begin_stall(host, stream);
  OK(co_copy(left, 0, new_mem_holding(host->backend, noise(SIZE, 1), SIZE), 0, SIZE, stream));
  OK(co_sync_in(right, 0, noise(SIZE, 2), SIZE));
  OK(co_free(right));
  END_STALL(held);
  CHECK_MEM(left, 0, noise(SIZE, 1), SIZE);
}

TEST(adoption_and_import_of_the_same_bytes_are_ordered) {
  const target *host = new_host();
  uint8_t *bytes = new_bytes(SIZE, 0);
  co_mem adopted = adopt(host, CO_NATIVE, bytes, SIZE);
  co_tensor tensor = new_import(&new_producer(bytes, SIZE)->managed, t, CO_BLOCKING);
  for (uint8_t round = 1; round <= 2; round++) {
    OK(co_fill(adopted, 0, SIZE, &round, 1, new_delayed_stream(host)));
    CHECK_TENSOR(tensor, t->backend, new_bytes(SIZE, round));
  }
  OK(co_fill(adopted, 0, SIZE, "a", 1, new_delayed_stream(host)));
  write_tensor(tensor, t->backend, noise(SIZE, 1));
  CHECK_MEM(adopted, 0, noise(SIZE, 1), SIZE);
}

typedef struct increments {
  sharing how;
  const target *second;
  co_kernel axpy[2];
} increments;

/* The second tensor is the upper half of the first. */
static void increment_both(void *argument) {
  const increments *self = argument;
  note("%s", sharing_name(self->how));
  partner *other = new_partner(self->how, new_bytes(SIZE, 0), SIZE);
  co_tensor tensors[] = {other->tensor, import_again(other, SIZE / 2, SIZE / 2)};
  const target *places[] = {self->how.t, self->second};
  for (size_t turn = 0; turn < 4; turn++) {
    size_t side = turn % 2, size = side ? SIZE / 2 : SIZE;
    co_mem ones = new_mem_holding(places[side]->backend, new_bytes(size, 1), size);
    co_stream stream = turn % 3 ? new_stream(places[side]->backend) : new_delayed_stream(places[side]);
    OK(LAUNCH(self->axpy[side], ITEMS(size), stream, TENSOR(tensors[side], CO_READ_WRITE), MEM(ones, CO_READ),
              VALUE(uint32_t, 1)));
  }
  const uint8_t *expected = memset(new_bytes(SIZE, 4), 2, SIZE / 2);
  CHECK_TENSOR(tensors[0], self->how.t->backend, expected);
  OK(co_tensor_free(tensors[1]));
  CHECK_BYTES(seen_by(other), expected, SIZE);
}

TEST_PAIR(kernels_on_two_tensors_of_one_array_both_count) {
  co_kernel first = new_kernels(t).axpy, second = new_kernels(u).axpy;
  foreach (origin, from, EXPORTED, ANY_IMPORT)
    foreach (handover, by, OWN_STREAM, NO_STREAM) {
      sharing how = {t, from, by};
      if (!is_possible(how)) continue;
      run_scoped(increment_both, &(increments){how, u, {first, second}});
      if (t->device.id == u->device.id) run_scoped(increment_both, &(increments){how, t, {first, first}});
    }
}

TEST(export_and_its_import_on_another_stream_are_ordered) {
  co_tensor tensor = new_tensor_holding(t->backend, noise(SIZE, 1), SIZE);
  DLManagedTensorVersioned **slot =
      new_export(new_slice(tensor, SHIFT, SIZE), t, CO_READ_WRITE, new_stream(t->backend));
  co_tensor again = new_import(*slot, t, new_stream(t->backend));
  *slot = NULL;
  check_ordered((alias){t, new_loan(tensor, t->backend, CO_READ_WRITE), SHIFT},
                (alias){t, new_loan(again, t->backend, CO_READ_WRITE), 0});
}
