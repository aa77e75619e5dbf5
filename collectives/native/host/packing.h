// Presents a call's tensors as one run of bytes on the wire, whatever their number and dtypes.
#pragma once

#include <optional>
#include <vector>

#include "host/kernels.h"

namespace rankwise {

using Sizes = std::vector<size_t>;

constexpr size_t divide_up(size_t number, size_t divisor) {
  return (number + divisor - 1) / divisor;
}

// The compression and scaling that a reduction applies besides its op.
struct Scaling {
  DType compression = DType::kNone;
  double prescale = 1, postscale = 1;
};

// Returns how to write a result of this size. A large one would not stay in the cache anyway.
inline Store store_for(size_t bytes) {
  return bytes < 8 << 20 ? Store::kCached : Store::kPastCache;
}

struct Range {
  size_t begin, end;
  size_t size() const { return end - begin; }
  // Returns the part that starts `offset` into this range and has at most `limit` bytes.
  Range part(size_t offset, size_t limit) const;
};

// Returns each rank's byte range in a buffer that holds their `counts` elements one after another.
std::vector<Range> end_to_end(const size_t* counts, int ranks, DType dtype);

// One packed copy of a range per term of a reduction. Null stands for this rank's own inputs.
using Sources = std::vector<const std::byte*>;

// What the terms at one level of a reduction tree are. A float mean is divided on the way up, so
// that it cannot overflow, and by powers of two, so that this does not round.
struct Level {
  bool holds_partials = false;
  int divided_by = 1;

  // Returns the level that results from combining at most this many terms.
  Level above(int terms) const;
};

// The packed bytes never exist as a whole. Each method works on one range, directly between the
// tensors and a mailbox, and scales and converts in the same pass. A range must not split an
// element, and one whose partial results are used must begin at a multiple of kAlignment.
class Packing {
 public:
  static constexpr size_t kAlignment = 16;  // that of the widest partial result
  static constexpr size_t aligned(size_t bytes) {
    return divide_up(bytes, kAlignment) * kAlignment;
  }

  // With `may_lend`, the tensors outlive even a call that breaks off.
  explicit Packing(const Transfer& transfer, const Scaling& scaling = {}, bool may_lend = false);

  Range all() const { return {0, offsets_.back()}; }
  size_t offset_of(size_t buffer) const { return offsets_[buffer]; }
  // Returns the size of the partial results for `range`.
  size_t partial_bytes(Range range) const;
  size_t bytes_at(Level level) const {
    return level.holds_partials ? partial_bytes(all()) : all().size();
  }
  // Returns the most bytes of partial results that a packed byte can become.
  size_t widening() const { return widening_; }

  // Returns where a range lies in the inputs and in the results, if those may stand in for a
  // mailbox: the range must be part of one tensor, which travels as it is.
  std::optional<Buffer> lend(Range range) const;

  void pack(Range range, std::byte* to, Store store = Store::kCached) const;
  void unpack(Range range, const std::byte* from) const;
  // Copies the inputs to the results, for a transfer without compression.
  void forward(Range range) const;

  // Combines terms of level `from` into partial results of level `to`, which `out` receives. It may
  // be one of the sources if those are partial results too.
  void combine(Range range, const Sources& sources, Level from, Level to, std::byte* out) const;
  // Combines the last terms of a reduction over so many ranks into the results, and also packs the
  // outcome into each of `replies`. For a rank that keeps only a part of the result, `result_shift`
  // is the offset on the wire at which that part begins.
  void finish(Range range, const Sources& sources, Level from, int ranks,
              const std::vector<std::byte*>& replies = {}, size_t result_shift = 0) const;

 private:
  // The part of one tensor that lies in a range.
  struct Piece {
    const Buffer& buffer;
    DType wire;
    size_t count;
    size_t tensor_offset, range_offset;  // in bytes
    bool is_compressed() const { return wire != buffer.dtype; }
  };

  DType wire_dtype(DType dtype) const;
  size_t widening_of(const Buffer& buffer) const;
  template <class Visit>
  void for_each_piece(Range range, Visit visit) const;
  template <class Visit>
  void for_each_reduction(Range range, const Sources& sources, Level from, Visit visit) const;
  size_t partial_offset(size_t offset) const;
  void pack_piece(const Piece& piece, std::byte* to, Store store) const;
  Store result_store(const Piece& piece) const;
  void unpack_piece(const Piece& piece, const std::byte* from) const;

  const Transfer transfer_;
  const Scaling scaling_;
  const bool may_lend_;
  Sizes offsets_;          // where each tensor begins on the wire, followed by the total size
  Sizes partial_offsets_;  // the same among the partial results, or empty if those are no wider
  size_t widening_ = 1;
  Store result_store_;
  mutable std::vector<std::byte> compressed_;
};

}  // namespace rankwise
