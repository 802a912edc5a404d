/* Loads and unloads the library over and over, so it is the one test that does not link to it. */
#include <coaster.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { ROUNDS = 100, SIZE = 1 << 20 };
static const char *path;
static unsigned char sent[SIZE], received[SIZE];

static void require(bool holds, const char *claim) {
  if (holds) return;
  printf("FAIL %s\n", claim);
  exit(1);
}

#define CALL(name, ...) ((__typeof__(&name))dlsym(library, #name))(__VA_ARGS__)
#define OK(name, ...) require(CALL(name, __VA_ARGS__) == CO_OK, #name)

/* The thread ends after dlclose, when its thread-locals' destructors must still be there to run. */
static void *load_use_and_unload(void *argument) {
  static co_mem earlier;
  size_t round = (size_t)argument;
  void *library = dlopen(path, RTLD_NOW);
  require(library, "dlopen");
  co_backend backend;
  co_stream stream;
  co_mem mem;
  memset(sent, (int)round, SIZE);
  OK(co_backend_new, &(co_backend_config){.framework = CO_NATIVE + round % 3}, &backend);
  OK(co_stream_new, backend, &stream);
  OK(co_alloc, backend, SIZE, &mem);
  if (earlier.id) require(CALL(co_free, earlier) == CO_ERR_STALE_HANDLE, "an earlier load's handle is stale");
  OK(co_sync_in_async, mem, 0, sent, SIZE, stream);
  OK(co_sync_out, mem, 0, received, SIZE);
  require(memcmp(sent, received, SIZE) == 0, "the bytes come back");
  OK(co_fill, mem, 0, SIZE, "x", 1, stream);
  OK(co_free, earlier = mem);
  /* Some rounds leave their stream behind, with the fill still on it. */
  if (round >= 6) OK(co_stream_free, stream);
  OK(co_backend_free, backend);
  require(dlclose(library) == 0, "dlclose");
  return NULL;
}

int main(int argc, char **argv) {
  require(argc == 2, "the one argument is the library's path");
  path = argv[1];
  for (size_t round = 0; round < ROUNDS; round++) {
    pthread_t thread;
    require(pthread_create(&thread, NULL, load_use_and_unload, (void *)round) == 0, "pthread_create");
    pthread_join(thread, NULL);
  }
  printf("ok %d loads\n", ROUNDS);
}
