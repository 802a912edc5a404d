#include "owned.h"

#include "check.h"

#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define DEFINE_OWNER(kind, free_handle)                                                                      \
  static void release_##kind(void *id) {                                                                     \
    co_status status = free_handle((co_##kind){(uintptr_t)id});                                              \
    if (status != CO_ERR_STALE_HANDLE) check_status(__FILE__, __LINE__, #free_handle, status, CO_OK);        \
  }                                                                                                          \
  co_##kind own_##kind(co_##kind handle) {                                                                   \
    defer(release_##kind, (void *)(uintptr_t)handle.id);                                                     \
    return handle;                                                                                           \
  }

DEFINE_OWNER(backend, co_backend_free)
DEFINE_OWNER(mem, co_free)
DEFINE_OWNER(stream, co_stream_free)
DEFINE_OWNER(event, co_event_free)
DEFINE_OWNER(tensor, co_tensor_free)
DEFINE_OWNER(program, co_program_free)
DEFINE_OWNER(kernel, co_kernel_free)

co_backend new_backend(co_backend_config config) {
  co_backend backend;
  OK(co_backend_new(&config, &backend));
  return own_backend(backend);
}

co_mem new_mem(co_backend backend, size_t size) {
  co_mem mem;
  OK(co_alloc(backend, size, &mem));
  return own_mem(mem);
}

co_mem new_mem_with(co_backend backend, size_t size, uint32_t flags) {
  co_mem mem;
  OK(co_alloc_with(backend, size, flags, &mem));
  return own_mem(mem);
}

co_mem new_mem_holding(co_backend backend, const void *bytes, size_t size) {
  co_mem mem = new_mem(backend, size);
  OK(co_sync_in(mem, 0, bytes, size));
  return mem;
}

co_mem new_view(co_mem mem, size_t offset, size_t size) {
  co_mem view;
  OK(co_mem_view(mem, offset, size, &view));
  return own_mem(view);
}

co_mem new_adopted(co_backend backend, void *bytes, size_t size, uint32_t flags) {
  co_raw raw = {.framework = CO_NATIVE, .flags = flags, .data = bytes, .size = size};
  co_mem mem;
  OK(co_mem_from_raw(backend, &raw, CO_BLOCKING, &mem));
  return own_mem(mem);
}

co_stream new_stream(co_backend backend) {
  co_stream stream;
  OK(co_stream_new(backend, &stream));
  return own_stream(stream);
}

co_event new_event(co_stream stream) {
  co_event event;
  OK(co_event_record(stream, &event));
  return own_event(event);
}

co_tensor new_tensor(size_t size) {
  co_tensor tensor;
  OK(co_tensor_new(CO_U8, &size, 1, &tensor));
  return own_tensor(tensor);
}

co_tensor new_slice(co_tensor tensor, size_t begin, size_t end) {
  co_tensor slice;
  OK(co_tensor_slice(tensor, begin, end, &slice));
  return own_tensor(slice);
}

co_mem new_loan(co_tensor tensor, co_backend backend, co_access access) {
  co_mem loan;
  OK(co_tensor_acquire(tensor, backend, access, &loan));
  return own_mem(loan);
}

void *new_bytes(size_t size, uint8_t byte) {
  void *bytes = malloc(MAX(size, 1));
  CHECK(bytes);
  defer(free, bytes);
  return memset(bytes, byte, size);
}

void *new_copy(const void *bytes, size_t size) { return memcpy(new_bytes(size, 0), bytes, size); }

char *new_text(const char *format, ...) {
  char *text;
  va_list values;
  va_start(values, format);
  int length = vasprintf(&text, format, values);
  va_end(values);
  CHECK(length >= 0);
  defer(free, text);
  return text;
}

static void close_fd(void *fd) { close((int)(intptr_t)fd); }
static void remove_path(void *path) { unlink(path); }

int own_fd(int fd) {
  CHECK(fd >= 0);
  defer(close_fd, (void *)(intptr_t)fd);
  return fd;
}

temp_file new_temp_file(void) { return new_temp_file_ending(""); }

temp_file new_temp_file_ending(const char *suffix) {
  const char *folder = getenv("TMPDIR");
  char *path = new_text("%s/coaster-test-XXXXXX%s", folder ? folder : P_tmpdir, suffix);
  int fd = own_fd(mkostemps(path, strlen(suffix), O_CLOEXEC));
  defer(remove_path, path);
  return (temp_file){fd, path};
}

char *read_text(const char *path) {
  int fd = own_fd(open(path, O_RDONLY | O_CLOEXEC));
  struct stat status;
  CHECK_EQ(fstat(fd, &status), 0);
  char *text = new_bytes(status.st_size + 1, 0);
  CHECK_EQ(read(fd, text, status.st_size), status.st_size);
  return text;
}
