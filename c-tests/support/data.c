#include "data.h"

#include "check.h"
#include "owned.h"

#include <pthread.h>

/* SplitMix64 */
uint64_t random_bits(rng *source) {
  uint64_t bits = source->state += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

size_t random_below(rng *source, size_t bound) { return random_bits(source) % bound; }

size_t random_size(rng *source, size_t most) {
  size_t magnitudes = 64 - __builtin_clzll(most);
  size_t bound = most >> random_below(source, magnitudes);
  return bound - random_below(source, (bound + 1) / 2);
}

const uint8_t *noise(size_t size, uint64_t seed) {
  enum { WINDOWS = 65521 };
  static uint64_t pool[(256 * MIB + WINDOWS) / sizeof(uint64_t) + 1];
  static size_t generated;
  static rng source;
  static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
  CHECK_LE(size, 256 * MIB);
  pthread_mutex_lock(&lock);
  while (generated * sizeof *pool < size + WINDOWS) pool[generated++] = random_bits(&source);
  pthread_mutex_unlock(&lock);
  return (const uint8_t *)pool + seed % WINDOWS * 4099 % WINDOWS;
}

co_stats stats_of(co_backend backend) {
  co_stats stats;
  OK(co_backend_get_stats(backend, &stats));
  return stats;
}

co_mem_info info_of(co_mem mem) {
  co_mem_info info;
  OK(co_mem_get_info(mem, &info));
  return info;
}

void write_tensor(co_tensor tensor, co_backend backend, const void *bytes) {
  co_mem loan = new_loan(tensor, backend, CO_DISCARD);
  OK(co_sync_in(loan, 0, bytes, info_of(loan).size));
  OK(co_free(loan));
}

typedef struct expectation {
  const char *file, *what;
  int line;
  co_mem mem;
  size_t offset, size;
  const uint8_t *bytes;
  uint8_t byte;
} expectation;

static void compare_mem(void *argument) {
  const expectation *e = argument;
  uint8_t *actual = new_bytes(e->size, e->byte ^ 0xa5);
  check_status(e->file, e->line, "co_sync_out", co_sync_out(e->mem, e->offset, actual, e->size), CO_OK);
  if (e->bytes)
    check_bytes(e->file, e->line, e->what, actual, e->bytes, e->size);
  else
    check_filled(e->file, e->line, e->what, actual, e->byte, e->size);
}

void check_mem(const char *file, int line, const char *what, co_mem mem, size_t offset, const void *expected,
               uint8_t byte, size_t size) {
  run_scoped(compare_mem, &(expectation){file, what, line, mem, offset, size, expected, byte});
}

void check_tensor(const char *file, int line, const char *what, co_tensor tensor, co_backend backend,
                  const void *expected) {
  co_mem loan;
  check_status(file, line, "co_tensor_acquire", co_tensor_acquire(tensor, backend, CO_READ, &loan), CO_OK);
  check_mem(file, line, what, own_mem(loan), 0, expected, 0, info_of(loan).size);
  OK(co_free(loan));
}
