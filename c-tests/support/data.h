/* Seeded test data, and checks of what the library holds. */
#ifndef TEST_DATA_H
#define TEST_DATA_H
#include <coaster.h>

typedef struct rng {
  uint64_t state;
} rng;
uint64_t random_bits(rng *source);
/* From 0 to bound - 1. */
size_t random_below(rng *source, size_t bound);
/* From 1 to most, with each order of magnitude about as likely as any other. */
size_t random_size(rng *source, size_t most);

/* Up to 256 MiB of random bytes that last for the process and must not be written. Each seed gives another
 * window on one pool, at another alignment, so asking costs nothing after the first time. */
const uint8_t *noise(size_t size, uint64_t seed);

co_stats stats_of(co_backend backend);
co_mem_info info_of(co_mem mem);
void write_tensor(co_tensor tensor, co_backend backend, const void *bytes);

#define CHECK_MEM(mem, offset, expected, size)                                                               \
  check_mem(__FILE__, __LINE__, #mem, mem, offset, expected, 0, size)
#define CHECK_MEM_FILLED(mem, offset, byte, size)                                                            \
  check_mem(__FILE__, __LINE__, #mem, mem, offset, NULL, byte, size)
/* Reads the whole tensor through a loan on that backend. */
#define CHECK_TENSOR(tensor, backend, expected)                                                              \
  check_tensor(__FILE__, __LINE__, #tensor, tensor, backend, expected)

void check_mem(const char *file, int line, const char *what, co_mem mem, size_t offset, const void *expected,
               uint8_t byte, size_t size);
void check_tensor(const char *file, int line, const char *what, co_tensor tensor, co_backend backend,
                  const void *expected);
#endif
