/* Declares tests. Link test_main, which supplies main(); run the program with --help for its options. */
#ifndef TEST_HARNESS_H
#define TEST_HARNESS_H
#include "check.h"
#include "data.h"
#include "owned.h"
#include "targets.h"

enum { ON_NATIVE = 1 << CO_NATIVE, ON_OPENCL = 1 << CO_OPENCL, ON_CUDA = 1 << CO_CUDA };
enum { ON_DRIVERS = ON_OPENCL | ON_CUDA, ON_ALL = ON_NATIVE | ON_DRIVERS };

/* Runs on each chosen device, as `t`, with a new backend that must hold no allocation afterwards. */
#define TEST(name) TEST_ON(ON_ALL, name)
#define TEST_ON(frameworks, name) DECLARE_TEST(name, EACH_DEVICE, frameworks)
/* Runs on each ordered pair `t`, `u` of chosen devices, and on each device with two backends. */
#define TEST_PAIR(name) DECLARE_TEST(name, EACH_PAIR, ON_ALL)
/* Runs once, with `t` on the native device. */
#define TEST_ONCE(name) DECLARE_TEST(name, ONCE, ON_ALL)
/* Likewise, for a test that uses all of chosen_targets() together. */
#define TEST_TOGETHER(name) DECLARE_TEST(name, ALL_TOGETHER, ON_ALL)

/* The main function of a new process, which run_child() starts. `device` is for find_target(). */
#define CHILD(name)                                                                                          \
  static int name(const char *device);                                                                       \
  __attribute__((constructor)) static void register_##name(void) {                                           \
    static child_program entry = {#name, name, NULL};                                                        \
    register_child(&entry);                                                                                  \
  }                                                                                                          \
  static int name(__attribute__((unused)) const char *device)

typedef struct child_result {
  int status; /* the exit status, or 128 plus the signal */
  const char *out, *err;
} child_result;

/* Runs a CHILD to its end; the test's time limit covers it. `t` may be null. `environment` is null or a
 * null-terminated list of "NAME=value" to set and "NAME" to unset. */
child_result run_child(const char *name, const target *t, const char *const *environment);

typedef struct settings {
  bool light;     /* small sizes, for simulators and sanitizers */
  uint64_t seed;  /* of the randomized tests */
  double seconds; /* how long those run; 0: a fixed number of steps */
} settings;
extern settings options;

static inline size_t scaled(size_t full, size_t light) { return options.light ? light : full; }

typedef enum test_kind { EACH_DEVICE, EACH_PAIR, ONCE, ALL_TOGETHER } test_kind;
typedef struct test {
  const char *name;
  void (*body)(const target *t, const target *u);
  test_kind kind;
  unsigned frameworks;
  struct test *next;
} test;
typedef struct child_program {
  const char *name;
  int (*main)(const char *device);
  struct child_program *next;
} child_program;

void register_test(test *entry);
void register_child(child_program *entry);

#define DECLARE_TEST(name, kind, frameworks)                                                                 \
  static void name(const target *t, const target *u);                                                        \
  __attribute__((constructor)) static void register_##name(void) {                                           \
    static test entry = {#name, name, kind, frameworks, NULL};                                               \
    register_test(&entry);                                                                                   \
  }                                                                                                          \
  static void name(__attribute__((unused)) const target *t, __attribute__((unused)) const target *u)
#endif
