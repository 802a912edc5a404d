/* Assertions. A failed one prints its place and co_last_error(), then leaves the innermost run_guarded();
 * outside any, it ends the process with status 1. */
#ifndef TEST_CHECK_H
#define TEST_CHECK_H
#include <coaster.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define GIB ((size_t)1 << 30)
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
/* Runs the next statement with `item` set to each of the listed values. */
#define foreach(type, item, ...)                                                                             \
  for (__typeof__(type) item##_list[] = {__VA_ARGS__}, *item##_at = item##_list, item;                       \
       item##_at < item##_list + COUNT(item##_list) && (item = *item##_at, true); item##_at++)

#define FAIL(...) fail_at(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(...) ((__VA_ARGS__) ? (void)0 : FAIL("%s is false", #__VA_ARGS__))
#define CHECK_EQ(a, b) check_equal(__FILE__, __LINE__, #a " == " #b, (uint64_t)(a), (uint64_t)(b))
#define CHECK_LE(a, b) check_at_most(__FILE__, __LINE__, #a " <= " #b, (uint64_t)(a), (uint64_t)(b))
#define CHECK_BYTES(actual, expected, size) check_bytes(__FILE__, __LINE__, #actual, actual, expected, size)
#define CHECK_FILLED(actual, byte, size) check_filled(__FILE__, __LINE__, #actual, actual, byte, size)
#define CHECK_CONTAINS(text, part) check_contains(__FILE__, __LINE__, text, part)
#define OK(...) check_status(__FILE__, __LINE__, #__VA_ARGS__, __VA_ARGS__, CO_OK)
/* The call must return `status` and leave a message, which SAYS can then examine. */
#define FAILS(status, ...) check_status(__FILE__, __LINE__, #__VA_ARGS__, __VA_ARGS__, status)
#define SAYS(part) CHECK_CONTAINS(co_last_error(), part)
#define SKIP(reason) skip_test(reason)

typedef enum outcome { PASSED, FAILED, SKIPPED } outcome;

/* Runs body, then what it deferred, newest first, however it ended. Calls may nest. */
outcome run_guarded(void (*body)(void *), void *argument);
void defer(void (*cleanup)(void *), void *argument);
/* As run_guarded, but a failure or skip also ends the caller. Releases a loop's resources on each turn. */
void run_scoped(void (*body)(void *), void *argument);
/* Runs body on `count` threads that start together. A failure on any of them fails the caller. */
void run_threads(size_t count, void (*body)(size_t index, void *argument), void *argument);

/* Describes the step that this thread is at; a failure prints it. */
__attribute__((format(printf, 1, 2))) void note(const char *format, ...);
const char *skip_reason(void);

__attribute__((noreturn, format(printf, 3, 4))) void fail_at(const char *file, int line, const char *format,
                                                             ...);
__attribute__((noreturn)) void skip_test(const char *reason);
void check_status(const char *file, int line, const char *call, co_status actual, co_status expected);
void check_equal(const char *file, int line, const char *claim, uint64_t a, uint64_t b);
void check_at_most(const char *file, int line, const char *claim, uint64_t a, uint64_t b);
void check_bytes(const char *file, int line, const char *what, const void *actual, const void *expected,
                 size_t size);
void check_filled(const char *file, int line, const char *what, const void *actual, uint8_t byte,
                  size_t size);
void check_contains(const char *file, int line, const char *text, const char *part);
#endif
