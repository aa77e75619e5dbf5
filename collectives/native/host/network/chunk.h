// One chunk's way through the butterfly: Rabenseifner's algorithm, as the steps of a lane.
#pragma once

#include "host/network/butterfly.h"
#include "host/network/network.h"

namespace rankwise {

// The steps refer to this object, and own it.
class Chunk : public std::enable_shared_from_this<Chunk> {
 public:
  // Returns the offset in the packing at which a slice begins, or the last one ends.
  using Boundary = std::function<size_t(size_t slice)>;

  // The packing must live until the lane is idle, which `owner` may see to.
  Chunk(Lane& lane, const Peers& peers, const Packing& packing, Boundary boundary,
        std::shared_ptr<void> owner = nullptr);

  // Recursive halving. It leaves the results of this peer's last slice in `packed`, and in the
  // packing's results. A guest only hands in its terms.
  void reduce();
  // Recursive doubling, the way back. It begins with each last slice in its holder's `packed`, and
  // ends with all other slices in the packing's results.
  void gather();

  // Returns where the byte at this offset of the packing lies in the mailbox, or in the results if
  // those are lent.
  std::byte* packed(size_t offset) const { return packed_ + (offset - whole_.begin); }
  Range last_slice() const { return bytes_of(tree_.held_after(tree_.levels)); }

  // Adds a step that keeps this object alive.
  template <class Step>
  void then(Step step) {
    lane_.then([self = shared_from_this(), step] { step(); });
  }

 private:
  Range bytes_of(Range slices) const { return {boundary_(slices.begin), boundary_(slices.end)}; }
  int neighbour(int seat) const { return peers_.ranks[tree_.first_of(tree_.cell) + seat]; }
  int partner(int level) const { return peers_.ranks[tree_.partner(level)]; }
  std::byte* partials(Range range) const;
  std::byte* from_neighbour(int seat) const;

  void scatter_in_cell();
  void combine(int levels_over, const Sources& sources);
  void gather_in_cell();

  Lane& lane_;
  const Peers& peers_;
  const Packing& packing_;
  const Boundary boundary_;
  const std::shared_ptr<void> owner_;
  const Butterfly tree_;
  const Range whole_;
  const std::optional<Buffer> lent_;
  Range share_{};  // what this peer holds after the exchange in its cell
  Level level_;
  std::byte *packed_, *partials_, *incoming_;
};

}  // namespace rankwise
