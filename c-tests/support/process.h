/* The clock, and what this process holds. */
#ifndef TEST_PROCESS_H
#define TEST_PROCESS_H
#include <stddef.h>

double now(void);
void pause_for(double seconds);
/* From waitpid's status: the exit status, or 128 plus the signal. */
int exit_status(int wait_status);

size_t thread_count(void);
size_t descriptor_count(void);
size_t resident_bytes(void);
size_t mapped_bytes(void);
/* What malloc has handed out and not got back. */
size_t heap_bytes(void);

/* Of the threads that the library has named. */
typedef struct activity {
  size_t threads, awake, context_switches;
} activity;
activity library_activity(void);
#endif
