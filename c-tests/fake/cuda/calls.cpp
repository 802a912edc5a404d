// What every driver call has in common: the lock, the driver's life cycle and injected failures.
#include "driver.hpp"
#include <cstdio>
#include <cstdlib>
#include <pthread.h>

namespace {
thread_local const char *running_call = "a control";
thread_local bool doomed = false;
bool forked = false; // read without the lock, which the child may have inherited locked

Result run(const std::function<void()> &body) {
  try {
    body();
    return SUCCESS;
  } catch (Result refusal) {
    return refusal;
  }
}

void deinitialize() {
  if (forked) return;
  std::lock_guard lock(driver().mutex);
  driver().deinitialized = true;
}
} // namespace

Driver &driver() {
  static Driver *instance = new Driver; // never destroyed: calls arrive while the process exits
  return *instance;
}

bool call_is_doomed() { return doomed; }

void note_violation(const std::string &what) {
  driver().violations++;
  std::fprintf(stderr, "fake CUDA: violation in %s: %s\n", running_call, what.c_str());
}

Result call(const char *name, CallKind kind, const std::function<void()> &body) {
  if (forked) return NOT_INITIALIZED;
  std::lock_guard lock(driver().mutex);
  running_call = name;
  if (driver().deinitialized) return DEINITIALIZED;
  if (!driver().initialized) return NOT_INITIALIZED;
  doomed = driver().faults.fails(name, kind);
  if (!doomed) return run(body);

  if (kind == CallKind::Wait || kind == CallKind::Release) run(body);
  return kind == CallKind::Create ? OUT_OF_MEMORY : UNKNOWN;
}

extern "C" Result cuInit(unsigned flags) {
  if (forked) return NOT_INITIALIZED;
  if (flags != 0) return INVALID_VALUE;
  std::lock_guard lock(driver().mutex);
  if (driver().deinitialized) return DEINITIALIZED;
  if (driver().faults.fails(__func__, CallKind::Create)) return UNKNOWN;
  if (!driver().initialized) {
    std::atexit(deinitialize);
    pthread_atfork(nullptr, nullptr, [] { forked = true; });
  }
  driver().initialized = true;
  return SUCCESS;
}

extern "C" Result cuGetErrorName(int result, const char **name) {
#define NAME(code)                                                                                           \
  case code:                                                                                                 \
    *name = "CUDA_ERROR_" #code;                                                                             \
    return SUCCESS
  switch (result) {
    NAME(INVALID_VALUE);
    NAME(OUT_OF_MEMORY);
    NAME(NOT_INITIALIZED);
    NAME(DEINITIALIZED);
    NAME(INVALID_DEVICE);
    NAME(INVALID_CONTEXT);
    NAME(NO_BINARY_FOR_GPU);
    NAME(PEER_ACCESS_UNSUPPORTED);
    NAME(INVALID_PTX);
    NAME(INVALID_HANDLE);
    NAME(ILLEGAL_STATE);
    NAME(NOT_FOUND);
    NAME(NOT_READY);
    NAME(ILLEGAL_ADDRESS);
    NAME(PEER_ACCESS_ALREADY_ENABLED);
    NAME(HOST_MEMORY_ALREADY_REGISTERED);
    NAME(HOST_MEMORY_NOT_REGISTERED);
    NAME(STREAM_CAPTURE_UNSUPPORTED);
    NAME(UNKNOWN);
  }
  *name = result == SUCCESS ? "CUDA_SUCCESS" : nullptr;
  return *name ? SUCCESS : INVALID_VALUE;
}
