/* Tests that need a process of their own, and the fake drivers that they may be given. */
#ifndef ROBUSTNESS_CHILDREN_H
#define ROBUSTNESS_CHILDREN_H
#include "harness.h"

#include <fake_faults.h>

/* A CHILD whose body is a guarded scope, and that exits with 0 if it passes. */
#define SCOPED_CHILD(name)                                                                                   \
  static void name##_body(void *device);                                                                     \
  CHILD(name) { return run_guarded(name##_body, (void *)device) != PASSED; }                                 \
  static void name##_body(__attribute__((unused)) void *device)

#define ENVIRONMENT(...) ((const char *const[]){__VA_ARGS__, NULL})

/* The child must exit with 0 and write nothing to stderr. Returns its stdout. */
const char *run_silent_child(const char *name, const target *t, const char *const *environment);
/* As find_target, with the backend owned by the scope. */
const target *own_target(const char *pattern);

/* These texts last until the test ends. The path is relative to this program's folder. */
const char *built_file(const char *path);
/* "LD_LIBRARY_PATH=..." with the folder of that CMake target first. */
const char *with_fake_driver(const char *cmake_target);
/* Skips the test unless the target's driver is a fake. */
const fake_faults *faults_of(const target *t);
#endif
