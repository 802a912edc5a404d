/* The parts of the coaster command. */
#ifndef COASTER_CLI_H
#define COASTER_CLI_H

#include <coaster.h>

/* devices.c. Both return false after they have printed a reason. */
typedef bool (*device_visitor)(co_device device, const co_device_info *info, const void *context);
/* With CO_AUTO, a framework that is unavailable is reported, but is no failure. */
bool visit_devices(co_framework framework, device_visitor visit, const void *context);
bool list_devices(co_framework framework);
const char *framework_name(co_framework framework);
/* Prints the library's message unless status is CO_OK. */
bool succeeded(co_status status);
/* Writes a size such as "1.5 GiB". */
typedef struct size_text {
  char text[32];
} size_text;
size_text format_size(uint64_t bytes);

/* rates.c. size 0 measures a range of sizes. */
bool measure_rates(co_framework framework, size_t size);

/* progress.c. The bar goes to standard error, and only if that is a terminal. */
void show_progress(const char *label, double fraction);
void clear_progress(void);

#endif
