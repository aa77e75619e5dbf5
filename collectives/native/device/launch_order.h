// Makes all ranks launch the transfers of different groups on their devices in the same order.
//
// A device runs transfers one after another. If two threads launched theirs in opposite orders on
// two ranks, each rank would wait inside its first transfer for a peer that is inside the other.
#pragma once

#include <cstdint>

#include "host/combining_tree.h"

namespace rankwise {

// Holds the right to launch while it lives. The order comes from Skeen's algorithm for atomic
// multicast: every member proposes a logical time, the call takes the latest proposal, and each
// process launches its calls in the order of those times.
class LaunchGuard {
 public:
  // A logical time in the high bits, and the rank that proposed it in the low ones.
  using Timestamp = int64_t;

  // Runs one round on the host, and waits for calls with earlier times. All members must have
  // passed the handshake already, so that a group which still waits for a rank holds up no other
  // group.
  LaunchGuard(const Members& members, CombiningTree& tree);
  LaunchGuard(const LaunchGuard&) = delete;
  ~LaunchGuard();

 private:
  void agree_and_wait(const Members& members, CombiningTree& tree);
  void leave();

  Timestamp timestamp_;
};

}  // namespace rankwise
