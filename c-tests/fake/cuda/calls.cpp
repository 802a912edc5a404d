// What every driver call has in common: the lock, the driver's life cycle and injected failures.
#include "driver.hpp"
#include <cstdio>
#include <cstdlib>
#include <pthread.h>

namespace {
thread_local const char *running_call = "a control";
thread_local const void *running_caller = nullptr;
thread_local bool doomed = false, calls_forbidden = false;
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

const void *current_caller() { return running_caller; }
void forbid_calls_on_this_thread() { calls_forbidden = true; }
bool call_is_doomed() { return doomed; }

void note_violation(const std::string &what) {
  driver().violations++;
  std::fprintf(stderr, "fake CUDA: violation in %s: %s\n", running_call, what.c_str());
}

Result call(const char *name, CallKind kind, const void *caller, const std::function<void()> &body) {
  if (forked) return NOT_INITIALIZED;
  std::lock_guard lock(driver().mutex);
  running_call = name;
  running_caller = caller;
  if (calls_forbidden) note_violation("a user object's destructor must not call the driver");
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
    NAME(JIT_COMPILATION_DISABLED);
    NAME(INVALID_HANDLE);
    NAME(ILLEGAL_STATE);
    NAME(NOT_FOUND);
    NAME(NOT_READY);
    NAME(ILLEGAL_ADDRESS);
    NAME(PEER_ACCESS_ALREADY_ENABLED);
    NAME(CONTEXT_IS_DESTROYED);
    NAME(HOST_MEMORY_ALREADY_REGISTERED);
    NAME(HOST_MEMORY_NOT_REGISTERED);
    NAME(STREAM_CAPTURE_UNSUPPORTED);
    NAME(STREAM_CAPTURE_INVALIDATED);
    NAME(STREAM_CAPTURE_MERGE);
    NAME(STREAM_CAPTURE_UNMATCHED);
    NAME(STREAM_CAPTURE_UNJOINED);
    NAME(STREAM_CAPTURE_ISOLATION);
    NAME(STREAM_CAPTURE_IMPLICIT);
    NAME(CAPTURED_EVENT);
    NAME(STREAM_CAPTURE_WRONG_THREAD);
    NAME(UNKNOWN);
  }
  *name = result == SUCCESS ? "CUDA_SUCCESS" : nullptr;
  return *name ? SUCCESS : INVALID_VALUE;
}
