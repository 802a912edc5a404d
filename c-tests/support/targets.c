#include "targets.h"

#include "check.h"
#include "owned.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

static target chosen[MAX_TARGETS];
static size_t chosen_count;

const char *framework_name(co_framework framework) {
  static const char *const names[] = {"auto", "native", "opencl", "cuda"};
  CHECK(framework < COUNT(names));
  return names[framework];
}

bool is_oclgrind(const target *t) { return strstr(t->info.platform_name, "Oclgrind") != NULL; }

static bool matches(const target *candidate, const char *pattern) {
  const char *qualifier = pattern + strlen(framework_name(candidate->info.framework));
  if (strcasecmp(qualifier, ":cpu") == 0) return candidate->info.type == CO_DEVICE_CPU;
  if (strcasecmp(qualifier, ":gpu") == 0) return candidate->info.type == CO_DEVICE_GPU;
  return !*qualifier || strcasecmp(pattern, candidate->name) == 0;
}

/* Writes the matching devices, without backends, to `found`. A null pattern matches all. */
static size_t list_matches(const char *pattern, target found[MAX_TARGETS]) {
  size_t total = 0;
  foreach (co_framework, framework, CO_NATIVE, CO_OPENCL, CO_CUDA) {
    const char *name = framework_name(framework);
    if (pattern && strncasecmp(pattern, name, strlen(name)) != 0) continue;
    co_device devices[MAX_TARGETS];
    size_t count;
    co_status status = co_devices(framework, devices, MAX_TARGETS, &count);
    if (status == CO_ERR_UNAVAILABLE) continue;
    OK(status);
    for (unsigned i = 0; i < MIN(count, MAX_TARGETS) && total < MAX_TARGETS; i++) {
      target *next = &found[total];
      *next = (target){.device = devices[i]};
      snprintf(next->name, sizeof next->name, "%s%u", name, i);
      OK(co_device_get_info(next->device, &next->info));
      total += !pattern || matches(next, pattern);
    }
  }
  if (total == 0) FAIL("no device matches \"%s\"", pattern ? pattern : "");
  return total;
}

static void open_backend(target *self, uint64_t memory_limit) {
  co_backend_config config = {.devices = &self->device, .device_count = 1, .memory_limit = memory_limit};
  config.framework = self->info.framework;
  OK(co_backend_new(&config, &self->backend));
}

target find_target(const char *pattern) {
  target found[MAX_TARGETS];
  list_matches(pattern, found);
  open_backend(&found[0], 0);
  return found[0];
}

target *limited(const target *original, uint64_t memory_limit) {
  target *copy = new_bytes(sizeof *copy, 0);
  *copy = *original;
  open_backend(copy, memory_limit);
  own_backend(copy->backend);
  return copy;
}

static void choose_matches(const char *pattern) {
  target found[MAX_TARGETS];
  for (size_t i = 0, count = list_matches(pattern, found); i < count; i++) {
    CHECK(chosen_count < MAX_TARGETS);
    open_backend(&found[i], 0);
    chosen[chosen_count++] = found[i];
  }
}

void choose_targets(const char *list) {
  if (!list) choose_matches(NULL);
  char patterns[256], *rest = patterns;
  snprintf(patterns, sizeof patterns, "%s", list ? list : "");
  for (char *pattern; (pattern = strtok_r(rest, ",", &rest));) choose_matches(pattern);
}

void release_targets(void) {
  while (chosen_count > 0) OK(co_backend_free(chosen[--chosen_count].backend));
}

const target *chosen_targets(void) { return chosen; }
size_t chosen_target_count(void) { return chosen_count; }
