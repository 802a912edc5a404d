/* Finds the devices and describes them. */
#include "cli.h"

#include <inttypes.h>
#include <stdio.h>

const char *framework_name(co_framework framework) {
  static const char *const names[] = {
      [CO_AUTO] = "auto", [CO_NATIVE] = "native", [CO_OPENCL] = "opencl", [CO_CUDA] = "cuda"};
  return names[framework];
}

static const char *type_name(co_device_type type) {
  switch (type) {
  case CO_DEVICE_CPU:
    return "CPU";
  case CO_DEVICE_GPU:
    return "GPU";
  case CO_DEVICE_ACCELERATOR:
    return "accelerator";
  default:
    return "other";
  }
}

bool succeeded(co_status status) {
  if (status == CO_OK) return true;
  clear_progress();
  fflush(stdout); /* keeps the order where both outputs go to one file */
  fprintf(stderr, "coaster: %s (%s)\n", co_last_error(), co_status_name(status));
  return false;
}

size_text format_size(uint64_t bytes) {
  static const char *const units[] = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = (double)bytes;
  size_t unit = 0;
  for (; amount >= 1024; unit++) amount /= 1024;
  size_text formatted;
  snprintf(formatted.text, sizeof formatted.text, "%.4g %s", amount, units[unit]);
  return formatted;
}

static bool visit_framework(co_framework framework, bool required, device_visitor visit,
                            const void *context) {
  size_t count = 0;
  const co_status status = co_devices(framework, NULL, 0, &count);
  if (status == CO_ERR_UNAVAILABLE) {
    printf("%s: %s\n", framework_name(framework), co_last_error());
    return !required;
  }
  if (!succeeded(status)) return false;

  co_device devices[count];
  if (!succeeded(co_devices(framework, devices, count, &count))) return false;
  bool all_succeeded = true;
  for (size_t i = 0; i < sizeof devices / sizeof *devices; i++) {
    co_device_info info;
    if (!succeeded(co_device_get_info(devices[i], &info))) return false;
    printf("%s: %s\n", framework_name(framework), info.name);
    all_succeeded &= visit(devices[i], &info, context);
  }
  return all_succeeded;
}

bool visit_devices(co_framework framework, device_visitor visit, const void *context) {
  if (framework != CO_AUTO) return visit_framework(framework, true, visit, context);
  bool all_succeeded = true;
  for (framework = CO_NATIVE; framework <= CO_CUDA; framework++)
    all_succeeded &= visit_framework(framework, false, visit, context);
  return all_succeeded;
}

static bool describe(co_device device, const co_device_info *info, const void *context) {
  (void)device, (void)context;
  if (info->framework == CO_OPENCL)
    printf("  platform %" PRIu32 " (%s), device %" PRIu32 "\n", info->platform, info->platform_name,
           info->ordinal);
  if (info->framework == CO_CUDA) printf("  device %" PRIu32 "\n", info->ordinal);
  printf("  %s, %" PRIu64 " compute units, %s of memory, largest buffer %s\n", type_name(info->type),
         info->compute_units, format_size(info->memory_bytes).text, format_size(info->max_alloc_bytes).text);
  return true;
}

static bool print_default_device(void) {
  co_backend backend = {0};
  co_device device;
  co_device_info info;
  size_t count;
  const bool found = succeeded(co_backend_new(NULL, &backend)) &&
                     succeeded(co_backend_devices(backend, &device, 1, &count)) &&
                     succeeded(co_device_get_info(device, &info));
  if (found) printf("\nThe default is %s: %s\n", framework_name(info.framework), info.name);
  co_backend_free(backend);
  return found;
}

bool list_devices(co_framework framework) {
  return visit_devices(framework, describe, NULL) && (framework != CO_AUTO || print_default_device());
}
