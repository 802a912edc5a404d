/* Holds a stream's work back, so that tests of ordering and overlap do not depend on timing. The stream's
 * raw handle is never taken, since that changes the routes that the library may use. */
#ifndef TEST_STALL_H
#define TEST_STALL_H
#include "targets.h"

typedef struct stall stall;

/* Later work on the stream cannot start until end_stall(). Skips the test on Oclgrind. */
stall *begin_stall(const target *t, co_stream stream);
/* Fails if some call since begin_stall() waited for the stream: such a wait is broken after a few seconds. */
#define END_STALL(held) CHECK(end_stall(held) && "no call waited for the stalled stream")
bool end_stall(stall *held);

/* A stall that ends by itself shortly, for calls that may wait. Work that fails to wait runs first. */
void delay_stream(const target *t, co_stream stream);
co_stream new_delayed_stream(const target *t);

/* The same for a CUstream or cl_command_queue, without the library's knowledge. */
stall *begin_foreign_stall(const target *t, void *stream);
void delay_foreign_stream(const target *t, void *stream);
#endif
