/* A fully static program cannot load drivers, and is told so. */
#include <coaster.h>
#include <stdio.h>
#include <string.h>

static bool is_refused(co_framework framework) {
  co_backend backend;
  co_status status = co_backend_new(&(co_backend_config){.framework = framework}, &backend);
  printf("%s: %s\n", co_status_name(status), co_last_error());
  return status == CO_ERR_UNAVAILABLE && strstr(co_last_error(), "static");
}

int main(void) { return is_refused(CO_OPENCL) && is_refused(CO_CUDA) ? 0 : 1; }
