#include "host/packing.h"

#include <algorithm>

namespace rankwise {

Range Range::part(size_t offset, size_t limit) const {
  const size_t first = std::min(begin + offset, end);
  return {first, std::min(first + limit, end)};
}

std::vector<Range> end_to_end(const size_t* counts, int ranks, DType dtype) {
  std::vector<Range> ranges;
  for (size_t begin = 0; int(ranges.size()) < ranks; begin = ranges.back().end)
    ranges.push_back({begin, begin + counts[ranges.size()] * size_of(dtype)});
  return ranges;
}

Level Level::above(int terms) const {
  int divisor = 1;
  while (divisor < terms) divisor *= 2;
  return {true, divided_by * divisor};
}

Packing::Packing(const Transfer& transfer, const Scaling& scaling, bool may_lend)
    : transfer_(transfer), scaling_(scaling), may_lend_(may_lend) {
  offsets_.reserve(transfer.buffer_count + 1);
  offsets_.push_back(0);
  for (const Buffer& buffer : transfer) {
    const size_t bytes = buffer.count * size_of(wire_dtype(buffer.dtype));
    offsets_.push_back(offsets_.back() + aligned(bytes));
    widening_ = std::max(widening_, widening_of(buffer));
  }
  result_store_ = store_for(offsets_.back());
  if (widening_ == 1) return;
  partial_offsets_.push_back(0);
  for (size_t index = 0; index < transfer.buffer_count; ++index)
    partial_offsets_.push_back(partial_offsets_.back() + (offsets_[index + 1] - offsets_[index]) *
                                                             widening_of(transfer.buffers[index]));
}

size_t Packing::widening_of(const Buffer& buffer) const {
  const DType wire = wire_dtype(buffer.dtype);
  return partial_size_of(wire, transfer_.op) / size_of(wire);
}

size_t Packing::partial_offset(size_t offset) const {
  if (widening_ == 1) return offset;
  if (offset >= offsets_.back()) return partial_offsets_.back();
  const size_t index =
      std::upper_bound(offsets_.begin(), offsets_.end(), offset) - offsets_.begin() - 1;
  return partial_offsets_[index] +
         (offset - offsets_[index]) * widening_of(transfer_.buffers[index]);
}

size_t Packing::partial_bytes(Range range) const {
  return partial_offset(range.end) - partial_offset(range.begin);
}

DType Packing::wire_dtype(DType dtype) const {
  const bool can_shrink = dtype == DType::kFloat32 || dtype == DType::kFloat64;
  return can_shrink && scaling_.compression != DType::kNone ? scaling_.compression : dtype;
}

template <class Visit>
void Packing::for_each_piece(Range range, Visit visit) const {
  size_t index = std::upper_bound(offsets_.begin(), offsets_.end(), range.begin) - offsets_.begin();
  for (--index; index < transfer_.buffer_count && offsets_[index] < range.end; ++index) {
    const Buffer& buffer = transfer_.buffers[index];
    const DType wire = wire_dtype(buffer.dtype);
    const size_t start = offsets_[index], width = size_of(wire);
    const size_t begin = std::max(range.begin, start);
    const size_t end = std::min(range.end, start + buffer.count * width);
    if (begin < end)
      visit(Piece{buffer, wire, (end - begin) / width,
                  (begin - start) / width * size_of(buffer.dtype), begin - range.begin});
  }
}

// A compressed tensor is scaled on its way to and from the wire, while it is at full width. Any
// other tensor is scaled inside the reduction, where its values are widest.
void Packing::pack_piece(const Piece& piece, std::byte* to, Store store) const {
  const std::byte* from = piece.buffer.send + piece.tensor_offset;
  if (piece.is_compressed())
    kernels().convert({piece.buffer.dtype, piece.wire, from, to, piece.count, scaling_.prescale});
  else copy(to, from, piece.count * size_of(piece.wire), store);
}

// An input that is overwritten has just been read, so its lines are in the cache already.
Store Packing::result_store(const Piece& piece) const {
  return piece.buffer.recv == piece.buffer.send ? Store::kCached : result_store_;
}

void Packing::unpack_piece(const Piece& piece, const std::byte* from) const {
  std::byte* to = piece.buffer.recv + piece.tensor_offset;
  if (piece.is_compressed())
    kernels().convert({piece.wire, piece.buffer.dtype, from, to, piece.count, scaling_.postscale});
  else copy(to, from, piece.count * size_of(piece.wire), result_store(piece));
}

std::optional<Buffer> Packing::lend(Range range) const {
  std::optional<Buffer> lent;
  for_each_piece(range, [&](const Piece& piece) {
    if (may_lend_ && !piece.is_compressed() && piece.count * size_of(piece.wire) == range.size())
      lent = {piece.buffer.send + piece.tensor_offset, piece.buffer.recv + piece.tensor_offset,
              piece.count, piece.wire};
  });
  return lent;
}

void Packing::pack(Range range, std::byte* to, Store store) const {
  const KeepSubnormals exact;
  for_each_piece(range,
                 [&](const Piece& piece) { pack_piece(piece, to + piece.range_offset, store); });
}

void Packing::unpack(Range range, const std::byte* from) const {
  const KeepSubnormals exact;
  for_each_piece(range,
                 [&](const Piece& piece) { unpack_piece(piece, from + piece.range_offset); });
}

void Packing::forward(Range range) const {
  for_each_piece(range, [&](const Piece& piece) {
    unpack_piece(piece, piece.buffer.send + piece.tensor_offset);
  });
}

// Visits each piece with a Reduction that lacks only its destinations, and the piece's offset among
// the range's partial results.
template <class Visit>
void Packing::for_each_reduction(Range range, const Sources& sources, Level from,
                                 Visit visit) const {
  Sources terms(sources.size());
  for_each_piece(range, [&](const Piece& piece) {
    const std::byte* own = piece.buffer.send + piece.tensor_offset;
    if (piece.is_compressed()) {
      compressed_.resize(std::max(compressed_.size(), range.size()));
      own = compressed_.data();
      // This rank's input is rounded like the others', or the result would depend on which rank
      // reduces it.
      if (!from.holds_partials) pack_piece(piece, compressed_.data(), Store::kCached);
    }
    const size_t partial_at = partial_bytes({range.begin, range.begin + piece.range_offset});
    const size_t at = from.holds_partials ? partial_at : piece.range_offset;
    for (size_t s = 0; s < sources.size(); ++s) terms[s] = sources[s] ? sources[s] + at : own;

    Reduction job{};
    job.dtype = piece.wire;
    job.op = transfer_.op;
    job.prescale = piece.is_compressed() || from.holds_partials ? 1 : scaling_.prescale;
    job.postscale = 1;
    job.sources = terms.data();
    job.source_count = terms.size();
    job.count = piece.count;
    job.reads_partials = from.holds_partials;
    visit(piece, job, partial_at);
  });
}

void Packing::combine(Range range, const Sources& sources, Level from, Level to,
                      std::byte* out) const {
  const KeepSubnormals exact;
  for_each_reduction(range, sources, from, [&](const Piece& piece, Reduction job, size_t at) {
    job.divisor = is_float(piece.wire) ? to.divided_by / from.divided_by : 1;
    job.writes_partials = true;
    job.result = out + at;
    kernels().reduce(job);
  });
}

void Packing::finish(Range range, const Sources& sources, Level from, int ranks,
                     const std::vector<std::byte*>& replies, size_t result_shift) const {
  const KeepSubnormals exact;
  std::vector<std::byte*> copies(replies.size());
  for_each_reduction(range, sources, from, [&](Piece piece, Reduction job, size_t) {
    for (size_t r = 0; r < replies.size(); ++r) copies[r] = replies[r] + piece.range_offset;
    job.copies = copies.data();
    job.copy_count = copies.size();
    job.divisor = is_float(piece.wire) ? double(ranks) / from.divided_by : ranks;
    piece.tensor_offset -= result_shift / size_of(piece.wire) * size_of(piece.buffer.dtype);
    if (piece.is_compressed()) {
      job.result = compressed_.data();
      kernels().reduce(job);
      unpack_piece(piece, job.result);
    } else {
      job.result_store = result_store(piece);
      job.postscale = scaling_.postscale;
      job.result = piece.buffer.recv + piece.tensor_offset;
      kernels().reduce(job);
    }
  });
}

}  // namespace rankwise
