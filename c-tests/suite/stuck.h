/* Keeps a call from finishing, so that a test can see which other calls pass it. */
#ifndef SUITE_STUCK_H
#define SUITE_STUCK_H
#include "suite.h"

typedef struct side_call side_call;

/* Runs body on another thread, and gives it a moment to reach its wait. If the moment is too short, a test
 * proves less, but still passes. */
side_call *start_side_call(void (*body)(void *), void *argument);
/* Waits for the body, and fails if it did. */
void finish_side_call(side_call *call);

typedef struct slow_page slow_page;

/* Host memory that holds `bytes`. A thread that touches its middle page stays in the page fault until
 * release_page(), or for a few seconds at most. Skips the test where userfaultfd is not allowed. */
slow_page *new_slow_page(const void *bytes, size_t size);
uint8_t *memory_around(const slow_page *page);
/* Returns once some thread is in the fault. */
void await_fault(slow_page *page);
bool is_released(const slow_page *page);
void release_page(slow_page *page);
#endif
