/* Moves 256 MiB of ordinary memory to the best device and back, and prints the rates. */
#include "example.h"

#include <time.h>

enum { SIZE = 256 << 20, ROUNDS = 4 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

int main(void) {
  co_backend backend;
  co_mem memory;
  check(co_backend_new(NULL, &backend));
  check(co_alloc(backend, SIZE, &memory));
  print_device(backend);

  uint32_t *sent = malloc(SIZE), *received = malloc(SIZE);
  expect(sent && received, "the host has room for two buffers");
  for (uint32_t i = 0; i < SIZE / sizeof *sent; i++) sent[i] = i;

  /* The first round trip is not timed: it pays for touching every page. */
  check(co_sync_in(memory, 0, sent, SIZE));
  check(co_sync_out(memory, 0, received, SIZE));

  const double start = now();
  for (int round = 0; round < ROUNDS; round++) check(co_sync_in(memory, 0, sent, SIZE));
  const double uploaded = now();
  for (int round = 0; round < ROUNDS; round++) check(co_sync_out(memory, 0, received, SIZE));
  const double downloaded = now();

  expect(memcmp(sent, received, SIZE) == 0, "the same bytes come back");
  const double gigabytes = 1e-9 * SIZE * ROUNDS;
  printf("%d MiB to the device:   %6.1f GB/s\n", SIZE >> 20, gigabytes / (uploaded - start));
  printf("%d MiB from the device: %6.1f GB/s\n", SIZE >> 20, gigabytes / (downloaded - uploaded));

  free(sent);
  free(received);
  check(co_free(memory));
  check(co_backend_free(backend));
  return 0;
}
