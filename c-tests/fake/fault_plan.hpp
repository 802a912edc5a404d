// Decides which driver call fails; see fake_faults.h. The owner provides the locking.
#pragma once
#include <cstdint>
#include <string>
#include <string_view>

enum class CallKind { Query, Create, Queue, Wait, Release };

class FaultPlan {
public:
  FaultPlan() = default;
  FaultPlan(const char *prefix, uint64_t nth, bool for_good)
      : prefix_(prefix), countdown_(nth), for_good_(for_good) {}

  bool fails(const char *call, CallKind kind) {
    if (kind == CallKind::Query) return false;
    if (failed_call_) return for_good_;
    if (countdown_ == 0 || std::string_view(call).substr(0, prefix_.size()) != prefix_) return false;
    if (--countdown_ == 0) failed_call_ = call;
    return failed_call_ != nullptr;
  }
  const char *failed_call() const { return failed_call_; }

private:
  std::string prefix_;
  uint64_t countdown_ = 0;
  bool for_good_ = false;
  const char *failed_call_ = nullptr;
};
