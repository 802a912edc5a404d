// Who holds which object, which call fails, and the table that fake_opencl.h describes.
#include "../fake_opencl.h"
#include "shim.hpp"
#include <algorithm>
#include <cstdio>
#include <map>
#include <mutex>

namespace {
struct Object {
  const char *made_by;
  int references = 1;
  size_t pinned_bytes = 0;
};

struct Ledger {
  std::mutex mutex;
  FaultPlan faults;
  std::map<const void *, Object> objects;
  uint64_t violations = 0, pinned_bytes = 0, peak_pinned_bytes = 0;
};
Ledger &ledger = *new Ledger; // never destroyed: calls arrive while the process exits

template <class Access> auto locked(Access access) {
  std::lock_guard lock(ledger.mutex);
  return access();
}

void fail(const char *prefix, uint64_t nth, bool for_good) {
  locked([&] { ledger.faults = FaultPlan(prefix, nth, for_good); });
}

void print_live_objects() {
  std::lock_guard lock(ledger.mutex);
  for (auto &[address, object] : ledger.objects)
    std::fprintf(stderr, "fake OpenCL: live: an object from %s\n", object.made_by);
}
} // namespace

bool call_fails(const char *call, CallKind kind) {
  return locked([&] { return ledger.faults.fails(call, kind); });
}

void note_created(const char *call, const void *object) {
  locked([&] { ledger.objects[object] = {call}; });
}

void note_pinned(cl_mem buffer, size_t size) {
  std::lock_guard lock(ledger.mutex);
  ledger.pinned_bytes += ledger.objects.at(buffer).pinned_bytes = size;
  ledger.peak_pinned_bytes = std::max(ledger.peak_pinned_bytes, ledger.pinned_bytes);
}

bool note_use(const char *call, const void *object, int change) {
  std::lock_guard lock(ledger.mutex);
  auto found = ledger.objects.find(object);
  if (found == ledger.objects.end()) {
    ledger.violations++;
    std::fprintf(stderr, "fake OpenCL: violation in %s: the object is released, or never existed\n", call);
    return false;
  }
  if ((found->second.references += change) == 0) {
    ledger.pinned_bytes -= found->second.pinned_bytes;
    ledger.objects.erase(found);
  }
  return true;
}

extern "C" const fake_opencl fake_opencl_controls = {
    {.fail = fail,
     .failed_call = [] { return locked([] { return ledger.faults.failed_call(); }); },
     .clear = [] { fail("", 0, false); },
     .live_objects = [] { return locked([] { return uint64_t(ledger.objects.size()); }); },
     .print_live_objects = print_live_objects,
     .violations = [] { return locked([] { return ledger.violations; }); }},
    [] { return locked([] { return ledger.peak_pinned_bytes; }); }};
