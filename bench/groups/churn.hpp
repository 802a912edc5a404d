// The allocation workload: each thread keeps blocks of 256 B to 4 MiB and replaces one at random.
#pragma once

#include "harness/team.hpp"
#include "peers/allocator.hpp"

#include <memory>

class Churn {
public:
  // streams has one entry for each member of the team.
  Churn(Team &team, std::unique_ptr<Allocator> allocator, const std::vector<uintptr_t> &streams, size_t live);
  ~Churn();

  // Replaces blocks until the heap is as fragmented as it gets, or the time is up.
  void warm_up(double seconds);
  // Replaces blocks for about that long, and returns one thread's seconds for an allocate and a free.
  // settle(member) runs inside the timing, to wait for work that the allocator queued.
  double run(double seconds, const std::function<void(size_t member)> &settle = nullptr);
  // Throws if two live blocks overlap, given the address of each.
  void expect_disjoint(const std::function<uintptr_t(uintptr_t block, uintptr_t stream)> &address_of) const;

private:
  struct Block {
    uintptr_t id;
    size_t size;
  };
  struct Step {
    uint32_t size, slot;
  };
  struct alignas(128) Lane {
    uintptr_t stream;
    std::vector<Block> blocks;
    std::vector<Step> steps;
    size_t steps_done = 0;
  };

  void advance(Lane &lane, size_t steps);

  Team &team_;
  std::unique_ptr<Allocator> allocator_;
  std::vector<Lane> lanes_;
};
