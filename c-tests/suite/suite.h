/* What the suite's files share, beyond the harness. */
#ifndef SUITE_H
#define SUITE_H
#include "foreign.h"
#include "harness.h"
#include "kernels.h"
#include "process.h"
#include "stall.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#define ANY_PLACE ON_DEVICE, PINNED, ADOPTED
typedef enum place { ON_DEVICE, PINNED, ADOPTED } place;
const char *place_name(place where);
/* Memory of the target's backend that holds a copy of `bytes`. */
co_mem new_placed(const target *t, place where, const void *bytes, size_t size);

/* Another native backend, until the test ends. */
const target *new_host(void);
/* A tensor of bytes whose only copy is on that backend. */
co_tensor new_tensor_holding(co_backend backend, const void *bytes, size_t size);
/* The statistics once the backend's work has finished. */
co_stats settled_stats(const target *t);
/* Leaves `size` bytes of 0xee in the backend's pool, for the next allocation to find. */
void dirty_pool(const target *t, size_t size, uint32_t flags);
bool is_done(co_event event);

/* What a strided copy does to plain arrays, and how many bytes past their starts it reaches. */
void apply_region(uint8_t *dst, const uint8_t *src, const co_region *region);
size_t dst_reach(const co_region *region);
size_t src_reach(const co_region *region);
void apply_fill(uint8_t *dst, size_t size, const uint8_t *pattern, size_t pattern_size);

/* The last message must name the number, in decimal or hexadecimal. */
#define SAYS_NUMBER(number) check_says_number(__FILE__, __LINE__, number)
void check_says_number(const char *file, int line, uint64_t number);

/* A release function that adds one to the atomic_int at `counter`. */
void count_release(void *counter);
/* A counter that outlives every object made after it. */
atomic_int *new_counter(void);
#endif
