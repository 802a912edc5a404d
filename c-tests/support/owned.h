/* Objects that are freed when the innermost guarded scope ends, unless the test has freed the handle. */
#ifndef TEST_OWNED_H
#define TEST_OWNED_H
#include <coaster.h>

co_backend own_backend(co_backend backend);
co_mem own_mem(co_mem mem);
co_stream own_stream(co_stream stream);
co_event own_event(co_event event);
co_tensor own_tensor(co_tensor tensor);
co_program own_program(co_program program);
co_kernel own_kernel(co_kernel kernel);

co_backend new_backend(co_backend_config config);
co_mem new_mem(co_backend backend, size_t size);
co_mem new_mem_with(co_backend backend, size_t size, uint32_t flags);
co_mem new_mem_holding(co_backend backend, const void *bytes, size_t size);
co_mem new_view(co_mem mem, size_t offset, size_t size);
/* Adopts host memory with no release function. */
co_mem new_adopted(co_backend backend, void *bytes, size_t size, uint32_t flags);
co_stream new_stream(co_backend backend);
co_event new_event(co_stream stream);
/* A vector of `size` bytes. */
co_tensor new_tensor(size_t size);
co_tensor new_slice(co_tensor tensor, size_t begin, size_t end);
co_mem new_loan(co_tensor tensor, co_backend backend, co_access access);

/* Host memory from malloc, set to `byte`. */
void *new_bytes(size_t size, uint8_t byte);
void *new_copy(const void *bytes, size_t size);
__attribute__((format(printf, 1, 2))) char *new_text(const char *format, ...);

typedef struct temp_file {
  int fd;
  const char *path;
} temp_file;
temp_file new_temp_file(void);
temp_file new_temp_file_ending(const char *suffix);
int own_fd(int fd);
char *read_text(const char *path);
#endif
