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

/* The second import is the upper half of the first. Loans on `elsewhere` are copies. */
typedef struct two_imports {
  sharing how;
  const target *elsewhere;
  co_kernel axpy;
  void (*body)(const struct two_imports *, partner *first, co_tensor second);
} two_imports;

static void run_two_imports(void *argument) {
  const two_imports *self = argument;
  note("%s", sharing_name(self->how));
  partner *first = new_partner(self->how, new_bytes(SIZE, 1), SIZE);
  self->body(self, first, import_again(first, SIZE / 2, SIZE / 2));
}

static void try_two_imports(const target *t, const target *u,
                            void (*body)(const two_imports *, partner *, co_tensor)) {
  co_kernel axpy = new_kernels(u).axpy;
  foreach (origin, from, ANY_IMPORT)
    foreach (handover, by, OWN_STREAM, NO_STREAM) {
      sharing how = {t, from, by};
      if (is_possible(how)) run_scoped(run_two_imports, &(two_imports){how, u, axpy, body});
    }
}

#define TEST_TWO_IMPORTS(name)                                                                               \
  static void try_##name(const two_imports *self, partner *first, co_tensor second);                         \
  TEST_PAIR(name) { try_two_imports(t, u, try_##name); }                                                     \
  static void try_##name(const two_imports *self, partner *first, co_tensor second)

static co_mem new_filled_loan(co_tensor tensor, const target *t, uint8_t byte) {
  co_mem loan = new_loan(tensor, t->backend, CO_READ_WRITE);
  OK(co_fill(loan, 0, info_of(loan).size, &byte, 1, CO_BLOCKING));
  return loan;
}

static void check_halves(const partner *other, uint8_t lower, uint8_t upper) {
  CHECK_BYTES(seen_by(other), memset(new_bytes(SIZE, upper), lower, SIZE / 2), SIZE);
}

TEST_TWO_IMPORTS(second_import_is_not_lent_for_writing_until_the_first_is_written_back) {
  co_mem loan = new_filled_loan(first->tensor, self->elsewhere, 'a'), refused;
  foreach (const target *, where, self->elsewhere, self->how.t)
    foreach (co_access, access, CO_READ_WRITE, CO_DISCARD) {
      FAILS(CO_ERR_BUSY, co_tensor_acquire(second, where->backend, access, &refused));
      SAYS("another import");
    }
  OK(co_free(loan));
  check_halves(first, 'a', 'a');
  OK(co_free(new_filled_loan(second, self->elsewhere, 'b')));
  check_halves(first, 'a', 'b');
}

TEST_TWO_IMPORTS(second_import_is_not_written_elsewhere_while_the_first_is_written_in_place) {
  const target *home = self->how.t;
  bool is_in_place = !first->is_on_host || home->info.framework == CO_NATIVE;
  if (!is_in_place) return;
  co_mem loan = new_filled_loan(first->tensor, home, 'a'), refused;
  FAILS(CO_ERR_BUSY, co_tensor_acquire(second, self->elsewhere->backend, CO_READ_WRITE, &refused));
  OK(co_free(new_filled_loan(second, home, 'b')));
  OK(co_free(loan));
  check_halves(first, 'a', 'b');
}

TEST_TWO_IMPORTS(launch_elsewhere_may_write_only_one_of_two_imports) {
  foreach (co_access, access, CO_READ_WRITE, CO_READ) {
    FAILS(access == CO_READ ? CO_OK : CO_ERR_BUSY,
          LAUNCH(self->axpy, ITEMS(SIZE / 2), CO_BLOCKING, TENSOR(first->tensor, CO_READ_WRITE),
                 TENSOR(second, access), VALUE(uint32_t, 2)));
    check_halves(first, access == CO_READ ? 3 : 1, 1);
  }
}

TEST_TWO_IMPORTS(disjoint_parts_of_two_imports_are_written_at_once) {
  co_tensor halves[] = {new_slice(first->tensor, 0, SIZE / 2), second};
  for (uint8_t leader = 0; leader < 2; leader++) {
    co_mem earlier = new_filled_loan(halves[leader], self->elsewhere, 'a');
    co_mem later = new_filled_loan(halves[1 - leader], self->elsewhere, 'b');
    OK(co_free(earlier));
    OK(co_free(later));
    check_halves(first, 'a' + leader, 'b' - leader);
  }
}

TEST_TWO_IMPORTS(one_import_is_read_while_another_is_written) {
  co_mem earlier_read = new_loan(second, self->elsewhere->backend, CO_READ);
  co_mem write = new_filled_loan(first->tensor, self->elsewhere, 'a');
  CHECK_MEM_FILLED(earlier_read, 0, 1, SIZE / 2);
  OK(co_free(earlier_read));
  CHECK_TENSOR(second, self->elsewhere->backend, new_bytes(SIZE, 1));
  OK(co_free(write));
  CHECK_TENSOR(second, self->elsewhere->backend, new_bytes(SIZE, 'a'));
}

TEST_PAIR(import_of_an_export_is_written_elsewhere) {
  foreach (co_tensor, tensor, new_tensor(SIZE),
           new_partner((sharing){t, IMPORTED, NO_STREAM}, noise(SIZE, 1), SIZE)->tensor) {
    DLManagedTensorVersioned **slot = new_export(tensor, t, CO_READ_WRITE, CO_BLOCKING);
    co_tensor again = new_import(*slot, t, CO_BLOCKING);
    *slot = NULL;
    OK(co_free(new_filled_loan(again, u, 'a')));
    CHECK_TENSOR(tensor, t->backend, new_bytes(SIZE, 'a'));
  }
}
