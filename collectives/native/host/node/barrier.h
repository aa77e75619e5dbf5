// A barrier for the ranks of a node, in memory that they share.
#pragma once

#include <atomic>
#include <functional>

#include "host/wait.h"

namespace rankwise {

#if defined(__aarch64__)
constexpr size_t kLine = 256;  // the longest cache line among Arm's servers, that of the A64FX
#else
constexpr size_t kLine = 128;  // a cache line on Power, and two on x86, which fetches them together
#endif

// Arm and Power reorder plain loads and stores, so every access to these counters is sequentially
// consistent. An arrival then publishes the rank's messages and ends its reads, and of a rank that
// goes to sleep and the last one to arrive, at least one sees the other.
static_assert(std::atomic<uint32_t>::is_always_lock_free, "A lock would be private to a process.");
struct alignas(kLine) BarrierCounters {
  std::atomic<uint32_t> arrivals;  // This counts the arrivals of all rounds, and is the futex.
  std::atomic<uint32_t> sleepers;
};

class Barrier {
 public:
  // Moves this rank's transfers between nodes on, and returns whether any is still under way.
  using Poll = std::function<bool()>;

  Barrier(const Members& members, BarrierCounters& counters, Poll poll)
      : members_(members), counters_(counters), poll_(std::move(poll)) {}

  void arrive_and_wait();

 private:
  const Members& members_;
  BarrierCounters& counters_;
  const Poll poll_;
  uint32_t arrivals_due_ = 0;
  Wait::Clock::time_point busy_until_;
};

}  // namespace rankwise
