/* Measures blocking transfers between host memory and each device. */
#include "cli.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static const size_t default_sizes[] = {4 << 10, 1 << 20, 16 << 20, 256 << 20};
static const double seconds_per_rate = 0.2, seconds_per_redraw = 0.05;

typedef enum route { UP, DOWN, PINNED_UP, PINNED_DOWN, ROUTE_COUNT } route;

typedef struct buffers {
  size_t size;
  co_mem device, pinned;
  unsigned char *sent, *received;
} buffers;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return (double)time.tv_sec + 1e-9 * (double)time.tv_nsec;
}

static co_status transfer(const buffers *held, route way) {
  switch (way) {
  case UP:
    return co_sync_in(held->device, 0, held->sent, held->size);
  case DOWN:
    return co_sync_out(held->device, 0, held->received, held->size);
  case PINNED_UP:
    return co_copy(held->device, 0, held->pinned, 0, held->size, CO_BLOCKING);
  default:
    return co_copy(held->pinned, 0, held->device, 0, held->size, CO_BLOCKING);
  }
}

/* The first transfer is not timed: it touches the pages and starts the library's workers. */
static bool measure_route(const buffers *held, route way, double *bytes_per_second) {
  if (!succeeded(transfer(held, way))) return false;
  const double start = now();
  double elapsed = 0, next_redraw = 0, bytes = 0;
  while (elapsed < seconds_per_rate) {
    if (elapsed >= next_redraw) {
      show_progress(format_size(held->size).text, (way + elapsed / seconds_per_rate) / ROUTE_COUNT);
      next_redraw = elapsed + seconds_per_redraw;
    }
    if (!succeeded(transfer(held, way))) return false;
    bytes += (double)held->size;
    elapsed = now() - start;
  }
  *bytes_per_second = bytes / elapsed;
  return true;
}

static bool allocate(co_backend backend, buffers *held) {
  if (!succeeded(co_alloc(backend, held->size, &held->device)) ||
      !succeeded(co_alloc_with(backend, held->size, CO_MEM_PINNED, &held->pinned)))
    return false;
  held->sent = malloc(held->size);
  held->received = malloc(held->size);
  if (!held->sent || !held->received) {
    fprintf(stderr, "coaster: the host has no room for two buffers of %s\n", format_size(held->size).text);
    return false;
  }
  for (size_t i = 0; i < held->size; i++) held->sent[i] = (unsigned char)(1 + i % 251);
  return true;
}

static bool print_row(const buffers *held) {
  double rates[ROUTE_COUNT];
  for (route way = UP; way < ROUTE_COUNT; way++)
    if (!measure_route(held, way, &rates[way])) return false;
  clear_progress();
  if (memcmp(held->sent, held->received, held->size) != 0) {
    fputs("coaster: the bytes that came back differ from those that were sent\n", stderr);
    return false;
  }
  printf("  %10s", format_size(held->size).text);
  for (route way = UP; way < ROUTE_COUNT; way++) printf("  %11.2f", rates[way] / 1e9);
  putchar('\n');
  fflush(stdout);
  return true;
}

static bool measure_size(co_backend backend, size_t size) {
  buffers held = {.size = size};
  const bool measured = allocate(backend, &held) && print_row(&held);
  free(held.sent);
  free(held.received);
  co_free(held.device);
  co_free(held.pinned);
  return measured;
}

static bool measure_device(co_device device, const co_device_info *info, const void *requested_size) {
  const co_backend_config config = {.devices = &device, .device_count = 1};
  co_backend backend;
  if (!succeeded(co_backend_new(&config, &backend))) return false;
  printf("  %10s  %11s  %11s  %11s  %11s  (GB/s)\n", "size", "up", "down", "pinned up", "pinned down");

  const size_t size = *(const size_t *)requested_size;
  bool measured = true;
  if (size != 0) {
    measured = measure_size(backend, size);
  } else {
    for (size_t i = 0; measured && i < sizeof default_sizes / sizeof *default_sizes; i++) {
      /* Pinned memory may count against the device too. */
      if (default_sizes[i] <= info->max_alloc_bytes / 2) measured = measure_size(backend, default_sizes[i]);
    }
  }
  co_backend_free(backend);
  return measured;
}

bool measure_rates(co_framework framework, size_t size) {
  return visit_devices(framework, measure_device, &size);
}
