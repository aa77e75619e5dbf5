#include "host/node/node_collectives.h"

#include <algorithm>
#include <cstring>

namespace rankwise {
namespace {

// Peers may still have an area's previous contents in their caches, which makes ordinary stores
// slow.
constexpr Store kStoreForAll = Store::kPastCache;

std::vector<Range> parts_of(std::vector<Range> ranges, size_t offset, size_t limit) {
  for (Range& range : ranges) range = range.part(offset, limit);
  return ranges;
}

size_t longest_of(const std::vector<Range>& ranges) {
  size_t longest = 0;
  for (const Range& range : ranges) longest = std::max(longest, range.size());
  return longest;
}

}  // namespace

void NodeCollectives::reduce_slices(const Packing& packing, const std::vector<Range>& slices,
                                    bool replies, size_t result_shift) {
  const int rank = window_.rank;
  for (int peer = 0; peer < window_.size; ++peer)
    if (peer != rank) packing.pack(slices[peer], window_.slot(peer));
  window_.exchange();

  Sources sources(window_.size);
  std::vector<std::byte*> slots;
  for (int peer = 0; peer < window_.size; ++peer) {
    if (peer == rank) continue;
    sources[peer] = window_.slot(peer);
    if (replies) slots.push_back(window_.slot(peer));
  }
  packing.finish(slices[rank], sources, {}, window_.size, slots, result_shift);
}

// Each element is reduced by one rank, in rank order, and copied to the others. So all ranks get
// the same bits, and each sends and receives the least that an allreduce can: 2(n-1)/n of the data.
void NodeCollectives::allreduce(const Packing& packing) {
  const size_t ranks = window_.size, step = ranks * window_.slot_bytes;
  std::vector<Range> slices(ranks);
  for (size_t offset = 0; offset < packing.all().end; offset += step) {
    const Range chunk = packing.all().part(offset, step);
    const size_t share = divide_up(chunk.size(), ranks * 64) * 64;
    for (size_t peer = 0; peer < ranks; ++peer) slices[peer] = chunk.part(peer * share, share);

    reduce_slices(packing, slices, true, 0);
    window_.exchange();
    for (int peer = 0; peer < window_.size; ++peer)
      if (peer != window_.rank) packing.unpack(slices[peer], window_.slot(peer));
  }
}

void NodeCollectives::reducescatter(const Transfer& transfer) {
  const Packing packing(transfer);
  const auto shares = end_to_end(transfer.send_counts, window_.size, transfer.buffers->dtype);
  const size_t longest = longest_of(shares), step = window_.slot_bytes;
  for (size_t offset = 0; offset < longest; offset += step)
    reduce_slices(packing, parts_of(shares, offset, step), false, shares[window_.rank].begin);
}

void NodeCollectives::broadcast(const Packing& packing, Range range, int root) {
  for (size_t offset = 0; offset < range.size(); offset += window_.area_bytes) {
    const Range part = range.part(offset, window_.area_bytes);
    if (window_.rank == root) packing.pack(part, window_.own_area(), kStoreForAll);
    window_.share();
    if (window_.rank != root) packing.unpack(part, window_.shared_by(root));
  }
}

void NodeCollectives::allgather(const Transfer& transfer) {
  const Buffer& buffer = *transfer.buffers;
  const int rank = window_.rank;
  const auto destinations = end_to_end(transfer.recv_counts, window_.size, buffer.dtype);
  const size_t longest = longest_of(destinations);
  const Store store = store_for(destinations.back().end);
  // With one peer, a message of its own costs no further copy, and it can stay in the caches.
  const bool is_pair = window_.size == 2;
  const size_t step = is_pair ? window_.slot_bytes : window_.area_bytes;
  for (size_t offset = 0; offset < longest; offset += step) {
    const auto parts = parts_of(destinations, offset, step);
    const std::byte* own = buffer.send + (parts[rank].begin - destinations[rank].begin);
    if (is_pair) {
      copy(window_.slot(1 - rank), own, parts[rank].size());
      window_.exchange();
    } else {
      copy(window_.own_area(), own, parts[rank].size(), kStoreForAll);
      window_.share();
    }
    for (int peer = 0; peer < window_.size; ++peer) {
      const std::byte* theirs = is_pair ? window_.slot(peer) : window_.shared_by(peer);
      copy(buffer.recv + parts[peer].begin, peer == rank ? own : theirs, parts[peer].size(), store);
    }
  }
}

void NodeCollectives::alltoall(const Transfer& transfer) {
  const Buffer& buffer = *transfer.buffers;
  const int rank = window_.rank;
  auto outgoing = end_to_end(transfer.send_counts, window_.size, buffer.dtype);
  auto incoming = end_to_end(transfer.recv_counts, window_.size, buffer.dtype);
  copy(buffer.recv + incoming[rank].begin, buffer.send + outgoing[rank].begin,
       outgoing[rank].size());
  outgoing[rank] = incoming[rank] = {};

  // All ranks must run as many rounds as the longest message between any two of them needs.
  const size_t end = largest_of_all(longest_of(outgoing)), step = window_.slot_bytes;
  for (size_t offset = 0; offset < end; offset += step) {
    const auto sent = parts_of(outgoing, offset, step), received = parts_of(incoming, offset, step);
    for (int peer = 0; peer < window_.size; ++peer)
      copy(window_.slot(peer), buffer.send + sent[peer].begin, sent[peer].size());
    window_.exchange();
    for (int peer = 0; peer < window_.size; ++peer)
      rankwise::copy(buffer.recv + received[peer].begin, window_.slot(peer), received[peer].size());
  }
}

size_t NodeCollectives::largest_of_all(size_t own) {
  std::memcpy(window_.own_area(), &own, sizeof own);
  window_.share();
  size_t largest = 0;
  for (int peer = 0; peer < window_.size; ++peer) {
    size_t theirs;
    std::memcpy(&theirs, window_.shared_by(peer), sizeof theirs);
    largest = std::max(largest, theirs);
  }
  return largest;
}

}  // namespace rankwise
