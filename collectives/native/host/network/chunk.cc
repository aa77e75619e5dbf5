#include "host/network/chunk.h"

namespace rankwise {

Chunk::Chunk(Lane& lane, const Peers& peers, const Packing& packing, Boundary boundary,
             std::shared_ptr<void> owner)
    : lane_(lane),
      peers_(peers),
      packing_(packing),
      boundary_(std::move(boundary)),
      owner_(std::move(owner)),
      tree_(peers.size(), peers.place),
      whole_(bytes_of({0, size_t(tree_.slices())})),
      lent_(packing.lend(whole_)) {
  if (!tree_.is_guest()) share_ = bytes_of(tree_.held_after(0));
  const size_t partial_bytes = tree_.levels ? packing_.partial_bytes(share_) : 0;
  const size_t incoming_bytes =
      std::max(partial_bytes, (tree_.size_of(tree_.cell) - 1) * share_.size());
  partials_ = lane_.mailbox(partial_bytes + incoming_bytes + (lent_ ? 0 : whole_.size()));
  incoming_ = partials_ + partial_bytes;
  packed_ = lent_ ? lent_->recv : incoming_ + incoming_bytes;
}

std::byte* Chunk::partials(Range range) const {
  return partials_ + packing_.partial_bytes({share_.begin, range.begin});
}

std::byte* Chunk::from_neighbour(int seat) const {
  return incoming_ + (seat - (seat > tree_.seat)) * share_.size();
}

void Chunk::reduce() {
  then([this] { scatter_in_cell(); });
  if (tree_.is_guest()) return;
  then([this] {
    Sources sources(tree_.size_of(tree_.cell));
    for (int seat = 0; seat < int(sources.size()); ++seat)
      if (seat != tree_.seat) sources[seat] = from_neighbour(seat);
    combine(0, sources);
  });
  for (int level = 0; level < tree_.levels; ++level) {
    const Range kept = bytes_of(tree_.held_after(level + 1));
    then([this, level, kept] {
      const Range given = bytes_of(tree_.given_at(level));
      lane_.receive(partner(level), incoming_, packing_.partial_bytes(kept));
      lane_.send(partner(level), partials(given), packing_.partial_bytes(given));
    });
    then([this, level, kept] {
      const std::byte *own = partials(kept), *theirs = incoming_;
      combine(level + 1, tree_.is_lower(level) ? Sources{own, theirs} : Sources{theirs, own});
    });
  }
}

void Chunk::scatter_in_cell() {
  for (int seat = 0; seat < tree_.size_of(tree_.cell); ++seat)
    if (seat != tree_.seat) lane_.receive(neighbour(seat), from_neighbour(seat), share_.size());
  for (int seat = 0; seat < tree_.width; ++seat) {
    if (seat == tree_.seat) continue;
    const Range theirs = bytes_of(tree_.slices_of_seat(seat));
    if (!lent_) packing_.pack(theirs, packed(theirs.begin));
    const std::byte* const terms = lent_ ? lent_->send : packed_;
    lane_.send(neighbour(seat), terms + (theirs.begin - whole_.begin), theirs.size());
  }
}

// Each element is finished by one peer and then only copied, so all get the same bits.
void Chunk::combine(int levels_over, const Sources& sources) {
  const Range held = bytes_of(tree_.held_after(levels_over));
  if (levels_over == tree_.levels) {
    const std::vector<std::byte*> replies(lent_ ? 0 : 1, packed(held.begin));
    return packing_.finish(held, sources, level_, peers_.size(), replies);
  }
  const Level next = level_.above(levels_over ? 2 : tree_.largest_cell());
  packing_.combine(held, sources, level_, next, partials(held));
  level_ = next;
}

void Chunk::gather() {
  for (int level = tree_.is_guest() ? 0 : tree_.levels; level-- > 0;) {
    then([this, level] {
      const Range own = bytes_of(tree_.held_after(level + 1));
      const Range theirs = bytes_of(tree_.given_at(level));
      lane_.receive(partner(level), packed(theirs.begin), theirs.size());
      lane_.send(partner(level), packed(own.begin), own.size());
    });
  }
  then([this] { gather_in_cell(); });
  if (lent_) return;
  then([this] {
    const Range own = tree_.is_guest() ? Range{whole_.end, whole_.end} : last_slice();
    for (const Range other : {Range{whole_.begin, own.begin}, Range{own.end, whole_.end}})
      packing_.unpack(other, packed(other.begin));
  });
}

void Chunk::gather_in_cell() {
  for (int seat = 0; seat < tree_.width; ++seat) {
    const Range theirs = bytes_of(tree_.slices_of_seat(seat));
    if (seat != tree_.seat) lane_.receive(neighbour(seat), packed(theirs.begin), theirs.size());
  }
  if (tree_.is_guest()) return;
  for (int seat = 0; seat < tree_.size_of(tree_.cell); ++seat)
    if (seat != tree_.seat) lane_.send(neighbour(seat), packed(share_.begin), share_.size());
}

}  // namespace rankwise
