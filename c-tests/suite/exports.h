/* A description of every export: a call that succeeds, and the role of each of its arguments. */
#ifndef SUITE_EXPORTS_H
#define SUITE_EXPORTS_H
#include "suite.h"

typedef enum handle_kind {
  DEVICE,
  BACKEND,
  MEMORY,
  STREAM,
  EVENT,
  TENSOR,
  PROGRAM,
  KERNEL,
  HANDLE_KINDS
} handle_kind;

typedef enum role {
  END,
  HANDLE,         /* `detail` is its kind */
  HANDLE_OR_ZERO, /* likewise */
  POINTER,        /* null is refused */
  OUTPUT,         /* likewise, and a failure leaves it untouched; `value` is a disposer or 0 */
  AMOUNT,         /* an absurd one gives the status in `detail` */
  CONSTANT,       /* an unknown one is refused */
  DESCRIPTOR,
  ANYTHING
} role;

typedef struct parameter {
  role role;
  uint64_t value;
  int detail;
} parameter;

typedef void disposer(void *output);

enum { MOST_PARAMETERS = 6, MOST_EXPORTS = 128 };
typedef struct export_row {
  const char *name;
  unsigned frameworks; /* where the call succeeds; 0 for exports that return no status */
  parameter parameters[MOST_PARAMETERS];
} export_row;

/* One object of each kind; 0 for a program on native. */
typedef struct handle_set {
  uint64_t ids[HANDLE_KINDS];
} handle_set;
handle_set new_handle_set(const target *t);

/* The rows, ended by one with no name, hold `live`; the last of them free it. */
const export_row *new_export_table(const target *t, handle_set live);
#endif
