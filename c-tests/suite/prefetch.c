/* Moves that start before their bytes are asked for. */
#include "suite.h"

enum { SIZE = 64 * 1024 };

TEST_PAIR(prefetch_moves_the_bytes_once_and_in_order) {
  size_t size = scaled(6 * MIB, SIZE);
  co_tensor tensor = new_tensor_holding(t->backend, noise(size, 1), size);
  co_mem writing = new_loan(tensor, t->backend, CO_READ_WRITE);
  FAILS(CO_ERR_BUSY, co_tensor_prefetch(tensor, u->backend));
  OK(co_free(writing));
  OK(co_tensor_prefetch(tensor, u->backend));
  OK(co_tensor_prefetch(tensor, u->backend));
  CHECK_EQ(settled_stats(u).bytes_in, size);
  CHECK_TENSOR(tensor, u->backend, noise(size, 1));
  CHECK_EQ(settled_stats(u).bytes_in, size);

  write_tensor(tensor, t->backend, noise(size, 2));
  OK(co_tensor_prefetch(tensor, u->backend));
  write_tensor(tensor, t->backend, noise(size, 3));
  CHECK_TENSOR(tensor, u->backend, noise(size, 3));
}

TEST(prefetch_does_not_wait_for_work_on_the_host) {
  const target *host = new_host();
  size_t size = scaled(MIB, SIZE);
  co_tensor tensor = new_tensor_holding(host->backend, noise(size, 1), size);
  co_stream stream = new_stream(host->backend);
  co_mem loan = new_loan(tensor, host->backend, CO_READ_WRITE);
  stall *held = begin_stall(host, stream);
  OK(co_fill(loan, 0, size, "h", 1, stream));
  OK(co_free(loan));
  OK(co_tensor_prefetch(tensor, t->backend));
  OK(co_tensor_prefetch(tensor, t->backend));
  END_STALL(held);
  CHECK_TENSOR(tensor, t->backend, new_bytes(size, 'h'));
}

typedef struct discard_race {
  const target *t;
  co_tensor tensor;
  co_kernel kernel;
  atomic_bool has_written, has_prefetched;
} discard_race;

/* Gives up after a while, since a library may as well make one call wait for the other. */
static void await(atomic_bool *flag) {
  for (int turn = 0; turn < 2000 && !*flag; turn++) pause_for(0.001);
}

static void write_and_linger(const size_t begin[3], const size_t end[3], void *const *args) {
  (void)begin, (void)end;
  discard_race *race = *(discard_race **)args[1];
  memset(args[0], 'k', SIZE);
  race->has_written = true;
  await(&race->has_prefetched);
}

static void launch_or_prefetch(size_t index, void *argument) {
  discard_race *race = argument;
  if (index == 0) {
    OK(LAUNCH(race->kernel, ITEMS(1), CO_BLOCKING, TENSOR(race->tensor, CO_DISCARD),
              VALUE(discard_race *, race)));
    return;
  }
  await(&race->has_written);
  OK(co_tensor_prefetch(race->tensor, race->t->backend));
  OK(co_backend_synchronize(race->t->backend));
  race->has_prefetched = true;
}

TEST_ON(ON_NATIVE, prefetch_during_a_discarding_launch_keeps_its_output) {
  foreach (co_tensor, tensor, new_tensor(SIZE),
           new_tensor_holding(new_host()->backend, noise(SIZE, 1), SIZE)) {
    discard_race race = {.t = t, .tensor = tensor};
    OK(co_kernel_from_function(t->backend, write_and_linger, &race.kernel));
    own_kernel(race.kernel);
    run_threads(2, launch_or_prefetch, &race);
    CHECK_TENSOR(tensor, t->backend, new_bytes(SIZE, 'k'));
  }
}
