/* Under LD_AUDIT, makes the dynamic loader act as if no GPU driver were installed. See rtld-audit(7). */
#define _GNU_SOURCE
#include <link.h>
#include <string.h>

unsigned la_version(unsigned version) { return version < LAV_CURRENT ? version : LAV_CURRENT; }

char *la_objsearch(const char *name, uintptr_t *cookie, unsigned step) {
  (void)cookie;
  int is_driver = strstr(name, "libcuda.so") || strstr(name, "libOpenCL.so");
  return is_driver && step != LA_SER_ORIG ? NULL : (char *)name;
}
