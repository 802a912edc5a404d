/* Each way in which the library reads or writes memory, for tests that must hold for all of them. */
#ifndef SUITE_ROUTES_H
#define SUITE_ROUTES_H
#include "suite.h"

typedef enum route {
  BY_SYNC,
  BY_BATCH,
  BY_FILE,
  BY_DEVICE_COPY,
  BY_PINNED_COPY,
  BY_HOST_COPY,
  BY_STRIDED_COPY,
  BY_KERNEL,
  READING_ROUTES,
  BY_ASYNC_UPLOAD = READING_ROUTES,
  BY_FILL,
  WRITING_ROUTES
} route;

/* One call. The memory at its other end is new, on `t`, and lasts until the test ends. */
typedef struct operation {
  route route;
  const target *t;
  co_kernel axpy;
  co_stream stream;
} operation;

const char *route_name(route way);
bool takes_stream(route way);
/* Starts to copy the memory, or all but a short tail, into the result. */
co_mem library_read(operation op, co_mem src);
/* Starts to write the memory, or all but a short tail, and does the same to the plain array `expected`. */
void library_write(operation op, co_mem dst, uint8_t *expected, uint64_t seed);

#define CHECK_RESULT(result, expected) CHECK_MEM(result, 0, expected, info_of(result).size)
#endif
