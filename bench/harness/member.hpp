// Another process of this program, which moves bytes when asked. It lets a group measure transfers in
// several processes at once, or in one that has started in other conditions.
#pragma once

#include "harness/bench.hpp"

#include <sys/types.h>

inline constexpr char member_option[] = "--member";

enum class Start { Plain, OneCore, BoundByOpenMp, LowPriorityThreadFirst };
enum class Mover { Coaster, Peer };

// Sums over a stretch of transfers.
struct Effort {
  double bytes = 0, seconds = 0, cpu_seconds = 0;
};

class Member {
public:
  Member(const Bench &bench, Start start, size_t largest_size);
  Member(const Member &) = delete;
  ~Member();

  // These two return at once, and finish() gives the outcome.
  void begin_check(size_t size) const;
  void begin_transfers(Mover mover, Direction direction, size_t size, double seconds) const;
  // Throws what went wrong in the member.
  Effort finish() const;

private:
  pid_t process_;
  int socket_;
};

// The member's own main function.
int serve_as_member();
