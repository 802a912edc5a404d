#include "stuck.h"

#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { FAULT_LIMIT_MILLISECONDS = 4000, TOUCH_LIMIT_MILLISECONDS = 60000 };
/* UFFD_USER_MODE_ONLY, which needs no privilege. Older headers lack the name. */
enum { USER_MODE_FAULTS = 1 };

struct side_call {
  pthread_t thread;
  void (*body)(void *);
  void *argument;
  atomic_bool started;
  bool joined;
  outcome result;
};

static void *run_side_call(void *argument) {
  side_call *self = argument;
  self->started = true;
  self->result = run_guarded(self->body, self->argument);
  return NULL;
}

static void join_side_call(void *argument) {
  side_call *self = argument;
  if (self->joined) return;
  pthread_join(self->thread, NULL);
  self->joined = true;
  CHECK(self->result == PASSED && "the call on the other thread passed");
}

side_call *start_side_call(void (*body)(void *), void *argument) {
  side_call *self = new_copy(&(side_call){.body = body, .argument = argument}, sizeof *self);
  CHECK_EQ(pthread_create(&self->thread, NULL, run_side_call, self), 0);
  defer(join_side_call, self);
  while (!self->started) pause_for(0.001);
  pause_for(0.03);
  return self;
}

void finish_side_call(side_call *call) { join_side_call(call); }

struct slow_page {
  uint8_t *memory, *page;
  const uint8_t *contents;
  size_t size;
  int faults, release_request;
  atomic_bool faulted, released;
  pthread_t server;
};

static size_t page_size(void) { return sysconf(_SC_PAGESIZE); }

static void *serve_fault(void *argument) {
  slow_page *self = argument;
  struct pollfd sources[] = {{.fd = self->release_request, .events = POLLIN},
                             {.fd = self->faults, .events = POLLIN}};
  poll(sources, 2, TOUCH_LIMIT_MILLISECONDS);
  self->faulted = sources[1].revents & POLLIN;
  if (self->faulted) poll(sources, 1, FAULT_LIMIT_MILLISECONDS);
  self->released = true;
  struct uffdio_copy supply = {
      .dst = (uintptr_t)self->page, .src = (uintptr_t)self->contents, .len = page_size()};
  CHECK_EQ(ioctl(self->faults, UFFDIO_COPY, &supply), 0);
  return NULL;
}

static void unmap_memory(void *argument) {
  slow_page *self = argument;
  munmap(self->memory, self->size);
}

static void stop_server(void *argument) {
  slow_page *self = argument;
  release_page(self);
  pthread_join(self->server, NULL);
}

static int open_userfaultfd(void) {
  int fd = syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | USER_MODE_FAULTS);
  if (fd < 0) SKIP("this system does not allow userfaultfd");
  CHECK_EQ(ioctl(own_fd(fd), UFFDIO_API, &(struct uffdio_api){.api = UFFD_API}), 0);
  return fd;
}

slow_page *new_slow_page(const void *bytes, size_t size) {
  slow_page *self = new_bytes(sizeof *self, 0);
  self->faults = open_userfaultfd();
  self->release_request = own_fd(eventfd(0, EFD_CLOEXEC));
  self->size = size;
  self->memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(self->memory != MAP_FAILED);
  defer(unmap_memory, self);
  memcpy(self->memory, bytes, size);

  self->page = self->memory + size / 2 / page_size() * page_size();
  self->contents = new_copy(self->page, page_size());
  struct uffdio_register watch = {.range = {(uintptr_t)self->page, page_size()},
                                  .mode = UFFDIO_REGISTER_MODE_MISSING};
  CHECK_EQ(ioctl(self->faults, UFFDIO_REGISTER, &watch), 0);
  CHECK_EQ(madvise(self->page, page_size(), MADV_DONTNEED), 0);
  CHECK_EQ(pthread_create(&self->server, NULL, serve_fault, self), 0);
  defer(stop_server, self);
  return self;
}

uint8_t *memory_around(const slow_page *page) { return page->memory; }

void await_fault(slow_page *page) {
  while (!page->faulted && !page->released) pause_for(0.001);
  CHECK(page->faulted && "some thread touched the page");
}

bool is_released(const slow_page *page) { return page->released; }

void release_page(slow_page *page) { CHECK_EQ(eventfd_write(page->release_request, 1), 0); }
