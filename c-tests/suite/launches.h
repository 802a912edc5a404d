#ifndef SUITE_LAUNCHES_H
#define SUITE_LAUNCHES_H
#include "suite.h"

/* Runs the kernels with each kind of argument, and checks their results. */
void check_kernels(const target *t, kernels k);
#endif
