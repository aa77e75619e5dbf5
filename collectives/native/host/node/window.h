// The mailboxes that the ranks of a node have in shared memory. A round is one barrier, and copies
// no bytes.
//
// Each pair of ranks has two slots, which they swap in each round: a rank writes its message over
// the one that it has just read. So the cache lines only move back and forth. Between cores that
// share no cache, that is many times faster than writing to lines of which the other core still
// holds a copy.
//
// For messages to all peers, each rank owns two areas and writes to them alternately. Peers read
// the area of round k before they arrive at barrier k+1, and its owner writes there again only
// after that barrier.
#pragma once

#include "host/node/barrier.h"

namespace rankwise {

// Every rank of the node runs the same sequence of rounds, and peers are places within the node.
class Window {
 public:
  static size_t bytes_for(size_t ranks);
  static size_t area_bytes_for(size_t ranks);

  // `memory` must be `bytes_for` the node's ranks of zeros, which all of them have mapped.
  Window(const Members& members, std::byte* memory, Barrier::Poll poll);

  // Holds the message for `peer` before `exchange`, and the one from `peer` after it.
  std::byte* slot(int peer) const {
    return slots_ + (are_slots_swapped_ ? peer * size + rank : rank * size + peer) * slot_bytes;
  }
  void exchange();

  // Holds the message for all peers that the next `share` publishes.
  std::byte* own_area() const { return area(rank, next_side_); }
  void share();
  // Returns what `peer` has published. It is valid until the next round.
  const std::byte* shared_by(int peer) const { return area(peer, 1 - next_side_); }

  const int rank, size;
  const size_t slot_bytes, area_bytes;

 private:
  std::byte* area(int owner, int side) const {
    return slots_ + size * size * slot_bytes + (2 * owner + side) * area_bytes;
  }

  Barrier barrier_;
  std::byte* const slots_;  // The areas follow them.
  int next_side_ = 0;
  bool are_slots_swapped_ = false;
};

}  // namespace rankwise
