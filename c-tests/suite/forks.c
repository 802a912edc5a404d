/* A fork after the driver has pinned memory. Pages that are pinned, private and inherited make it slow, and
 * on some kernels part the parent from its device. */
#include "suite.h"

#include <inttypes.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

static bool is_pinned(const target *t, uintptr_t address) {
  enum { CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2, CU_MEMORYTYPE_HOST = 1 };
  unsigned type = 0;
  enter_cuda(t);
  int result = CU(cuPointerGetAttribute)(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (void *)address);
  leave_cuda(__FILE__, __LINE__, "cuPointerGetAttribute", 0);
  return result == 0 && type == CU_MEMORYTYPE_HOST;
}

typedef struct mapping {
  uintptr_t begin, end;
  char permissions[5];
  unsigned long inode;
} mapping;

/* Larger mappings are reservations, such as a sanitizer's. Those of files are the driver's own. */
static bool is_copied_on_write(const mapping *self, const char *flags) {
  return strcmp(self->permissions, "rw-p") == 0 && self->inode == 0 && !strstr(flags, " dc") &&
         self->end - self->begin <= 16 * GIB;
}

static void close_file(void *file) { fclose(file); }

static void check_no_pinned_page_is_copied_on_write(const target *t) {
  FILE *maps = fopen("/proc/self/smaps", "re");
  CHECK(maps);
  defer(close_file, maps);
  mapping current = {0}, next;
  size_t examined = 0;
  for (char line[4096]; fgets(line, sizeof line, maps);) {
    if (sscanf(line, "%" SCNxPTR "-%" SCNxPTR " %4s %*s %*s %lu", &next.begin, &next.end, next.permissions,
               &next.inode) == 4)
      current = next;
    if (strncmp(line, "VmFlags:", 8) != 0 || !is_copied_on_write(&current, line)) continue;
    examined++;
    /* Neighbouring mappings merge, so a pinned range may start anywhere in one. */
    for (uintptr_t address = current.begin; address < current.end; address += 64 * KIB)
      if (is_pinned(t, address)) FAIL("pinned memory at %#" PRIxPTR " is private and inherited", address);
  }
  CHECK(examined > 0);
}

typedef struct host_array {
  co_mem mem;
  uint8_t *bytes;
  size_t size;
} host_array;

static host_array point_at(co_mem mem, co_access access) {
  void *bytes;
  OK(co_mem_as_native(mem, access, &bytes));
  return (host_array){mem, bytes, info_of(mem).size};
}

enum { SMALL_PLAIN, LARGE_PLAIN, OPEN_DURING_UPLOAD, BACK_FROM_THE_DEVICE, EVICTED, PINNED_ARRAY, ARRAYS };

typedef struct scene {
  host_array arrays[ARRAYS]; /* each holds the noise of its index */
  co_tensor returned;
} scene;

static scene cross_the_bus(const target *t, size_t size) {
  co_backend host = new_host()->backend, device = t->backend;
  scene self;
  self.arrays[SMALL_PLAIN] =
      point_at(new_mem_holding(host, noise(size / 16, SMALL_PLAIN), size / 16), CO_READ_WRITE);
  co_tensor uploaded = new_tensor_holding(host, noise(size / 16, OPEN_DURING_UPLOAD), size / 16);
  self.arrays[OPEN_DURING_UPLOAD] = point_at(new_loan(uploaded, host, CO_READ), CO_READ);
  OK(co_tensor_prefetch(uploaded, device));

  co_tensor passing = new_tensor_holding(host, noise(size, 9), size);
  self.returned = new_tensor_holding(host, noise(size, BACK_FROM_THE_DEVICE), size);
  foreach (co_tensor, tensor, passing, self.returned) {
    OK(co_tensor_prefetch(tensor, device));
    foreach (co_backend, place, device, host, device, host)
      OK(co_free(new_loan(tensor, place, CO_READ_WRITE)));
  }
  self.arrays[BACK_FROM_THE_DEVICE] = point_at(new_loan(self.returned, host, CO_READ_WRITE), CO_READ_WRITE);
  /* This may get the memory that the tensor had. */
  OK(co_tensor_free(passing));
  self.arrays[LARGE_PLAIN] = point_at(new_mem_holding(host, noise(size, LARGE_PLAIN), size), CO_READ_WRITE);

  co_tensor evicted = new_tensor_holding(device, noise(size, EVICTED), size);
  OK(co_tensor_evict(evicted, device));
  OK(co_backend_synchronize(device));
  self.arrays[EVICTED] = point_at(new_loan(evicted, host, CO_READ), CO_READ);
  self.arrays[PINNED_ARRAY] = point_at(new_placed(t, PINNED, noise(size, PINNED_ARRAY), size), CO_READ_WRITE);
  return self;
}

TEST_ON(ON_CUDA, no_pinned_memory_is_private_and_inherited) {
  foreach (size_t, size, MIB, scaled(24 * MIB, 2 * MIB)) {
    scene self = cross_the_bus(t, size);
    CHECK(is_pinned(t, (uintptr_t)self.arrays[PINNED_ARRAY].bytes));
    check_no_pinned_page_is_copied_on_write(t);
  }
}

/* Reads, spoils its own plain memory, and then lives until the parent closes its end. */
static int run_forked_child(const scene *self, const uint8_t *const *expected, int socket) {
  int first_wrong = 0;
  for (int i = ARRAYS; i-- > 0;)
    if (memcmp(self->arrays[i].bytes, expected[i], self->arrays[i].size) != 0) first_wrong = 1 + i;
  foreach (int, i, SMALL_PLAIN, LARGE_PLAIN) memset(self->arrays[i].bytes, 0, self->arrays[i].size);
  char signal = 0;
  return write(socket, &signal, 1) == 1 && read(socket, &signal, 1) == 0 ? first_wrong : 100;
}

static void check_parent_and_device_agree(const target *t, const scene *self) {
  host_array pinned = self->arrays[PINNED_ARRAY], lent = self->arrays[BACK_FROM_THE_DEVICE];
  co_mem device = new_mem(t->backend, pinned.size);
  memcpy(pinned.bytes, noise(pinned.size, 10), pinned.size);
  OK(co_copy(device, 0, pinned.mem, 0, pinned.size, CO_BLOCKING));
  CHECK_MEM(device, 0, noise(pinned.size, 10), pinned.size);
  OK(co_sync_in(device, 0, noise(pinned.size, 11), pinned.size));
  OK(co_copy(pinned.mem, 0, device, 0, pinned.size, CO_BLOCKING));
  CHECK_BYTES(pinned.bytes, noise(pinned.size, 11), pinned.size);

  memcpy(lent.bytes, noise(lent.size, 12), lent.size);
  OK(co_free(lent.mem));
  CHECK_TENSOR(self->returned, t->backend, noise(lent.size, 12));
  foreach (int, i, SMALL_PLAIN, LARGE_PLAIN)
    CHECK_BYTES(self->arrays[i].bytes, noise(self->arrays[i].size, i), self->arrays[i].size);
}

TEST_ON(ON_DRIVERS, forked_child_reads_host_memory_and_the_parent_keeps_its_device) {
  foreach (size_t, size, MIB, scaled(24 * MIB, 2 * MIB)) {
    scene self = cross_the_bus(t, size);
    const uint8_t *expected[ARRAYS];
    for (size_t i = 0; i < ARRAYS; i++) expected[i] = noise(size, i);
    int sockets[2], status;
    CHECK_EQ(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets), 0);
    own_fd(sockets[0]);
    pid_t child = fork();
    if (child == 0) close(sockets[0]);
    if (child == 0) _exit(run_forked_child(&self, expected, sockets[1]));
    close(sockets[1]);
    CHECK(child > 0);
    if (read(sockets[0], &(char){0}, 1) == 1) check_parent_and_device_agree(t, &self);
    CHECK_EQ(shutdown(sockets[0], SHUT_WR), 0);
    CHECK_EQ(waitpid(child, &status, 0), child);
    CHECK_EQ(exit_status(status), 0);
  }
}
