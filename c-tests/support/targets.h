/* The devices that tests run on. */
#ifndef TEST_TARGETS_H
#define TEST_TARGETS_H
#include <coaster.h>

typedef struct target {
  char name[24]; /* the framework and the device's place in its list: native0, opencl1, cuda0 */
  co_device device;
  co_device_info info;
  co_backend backend; /* holds this device alone */
} target;

enum { MAX_TARGETS = 32 };

/* The first device that matches: a framework, then optionally an index or ":cpu" or ":gpu". Starts no other
 * framework. The caller frees the backend. */
target find_target(const char *pattern);
/* The same device on a new backend with that memory_limit, until the test ends. */
target *limited(const target *original, uint64_t memory_limit);

/* `list` holds patterns between commas, each of which must match; null chooses every device. */
void choose_targets(const char *list);
void release_targets(void);
const target *chosen_targets(void);
size_t chosen_target_count(void);

const char *framework_name(co_framework framework);
/* Oclgrind interprets kernels, and runs a queue only while a caller waits for it. */
bool is_oclgrind(const target *t);
#endif
