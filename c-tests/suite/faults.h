/* Makes a fake driver fail. */
#ifndef SUITE_FAULTS_H
#define SUITE_FAULTS_H
#include "suite.h"

#include <fake_faults.h>

/* Skips the test on a real driver. Injected failures end with the test. */
const fake_faults *new_faults(const target *t);
/* How the names of the driver's copies to or from the device begin. */
const char *copy_call(const target *t, bool upload);
#endif
