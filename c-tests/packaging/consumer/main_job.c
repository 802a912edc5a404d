/* Allocates, syncs in, syncs out and frees on every device: what any way of getting Coaster must allow. */
#include <coaster.h>
#include <stdio.h>
#include <string.h>

static bool round_trip(co_device device) {
  static unsigned char sent[3 << 20], received[sizeof sent];
  for (size_t i = 0; i < sizeof sent; i++) sent[i] = (unsigned char)(1 + i % 251);
  memset(received, 0, sizeof received);

  const co_backend_config config = {.devices = &device, .device_count = 1};
  co_backend backend;
  co_mem memory;
  return co_backend_new(&config, &backend) == CO_OK && co_alloc(backend, sizeof sent, &memory) == CO_OK &&
         co_sync_in(memory, 0, sent, sizeof sent) == CO_OK &&
         co_sync_out(memory, 0, received, sizeof received) == CO_OK && co_free(memory) == CO_OK &&
         co_backend_free(backend) == CO_OK && memcmp(sent, received, sizeof sent) == 0;
}

int main(void) {
  enum { CAPACITY = 64 };
  co_device devices[CAPACITY];
  size_t count = 0;
  bool right = co_devices(CO_AUTO, devices, CAPACITY, &count) == CO_OK && count > 0;
  for (size_t i = 0; right && i < count && i < CAPACITY; i++) right = round_trip(devices[i]);
  if (!right) fprintf(stderr, "The round trip failed. The last error was: %s\n", co_last_error());
  return right ? 0 : 1;
}
