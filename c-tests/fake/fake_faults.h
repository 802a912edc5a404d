/* Fault injection, the same for the fake CUDA driver and the OpenCL shim. */
#ifndef FAKE_FAULTS_H
#define FAKE_FAULTS_H
#include <stdbool.h>
#include <stdint.h>

/* Only calls that a real driver can fail are counted: those that create, queue, wait or release.
 * Queries of properties, changes of the current context, captures and graphs always work. A failed release
 * still releases, and a failed wait leaves none of its work running, since a caller can mend neither. */
typedef struct fake_faults {
  /* Fails the nth such call from now (1 is the next) whose name starts with prefix ("" for any).
   * With for_good, every counted call after it fails as well. */
  void (*fail)(const char *prefix, uint64_t nth, bool for_good);
  const char *(*failed_call)(void); /* the first call that fail() hit, or null if none yet */
  void (*clear)(void);              /* ends every injected failure, lasting errors included */
  /* Objects made and not yet released, apart from those that last as long as the process:
   * CUDA's primary contexts and OpenCL's contexts. */
  uint64_t (*live_objects)(void);
  void (*print_live_objects)(void); /* by kind, on stderr */
  uint64_t (*violations)(void);     /* misuses of the driver so far; each is explained on stderr */
} fake_faults;

#endif
