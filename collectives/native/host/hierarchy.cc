#include "host/hierarchy.h"

#include <algorithm>

namespace rankwise {
namespace {

constexpr size_t kShardBytes = 1 << 20;
// A smaller shard is not worth a call to a vendor's library.
constexpr size_t kFewestShardElements = 256;

// Points `shards` into `staging`, and returns the copies that fill it.
std::vector<Buffer> stage(std::vector<Buffer>& shards, std::vector<std::byte>& staging) {
  size_t bytes = 0;
  for (const Buffer& shard : shards) bytes += divide_up(shard.bytes(), 8) * 8;
  staging.resize(std::max(staging.size(), bytes));
  std::vector<Buffer> copies;
  std::byte* next = staging.data();
  for (Buffer& shard : shards) {
    copies.push_back({shard.send, next, shard.bytes(), DType::kUint8});
    shard.send = shard.recv = next;
    next += divide_up(shard.bytes(), 8) * 8;
  }
  return copies;
}

std::vector<Buffer> reversed(std::vector<Buffer> copies) {
  for (Buffer& copy : copies)
    copy = {copy.recv, const_cast<std::byte*>(copy.send), copy.count, copy.dtype};
  return copies;
}

}  // namespace

Hierarchy::Hierarchy(const NodeLayout& layout, HostCollectives& host)
    : layout_(layout),
      cross_({layout.cross, layout.cross + (layout.cross ? layout.nodes : 0)}, host.members.rank),
      network_(*host.network()),
      progress_(*host.members.progress) {}

// The chunks depend only on the tensors and the number of shards, so all nodes make the same ones.
std::vector<Hierarchy::Chunk> Hierarchy::cut(const Transfer& transfer) const {
  const size_t capacity = layout_.shards * kShardBytes;
  std::vector<Chunk> chunks;
  size_t room = 0;
  for (const Buffer& buffer : transfer) {
    for (size_t offset = 0; offset < buffer.bytes(); offset += capacity) {
      const size_t bytes = std::min(capacity, buffer.bytes() - offset);
      if (bytes > room) chunks.emplace_back(), room = capacity;
      room -= bytes;
      add_piece(chunks.back(), {buffer.send + offset, buffer.recv + offset,
                                bytes / size_of(buffer.dtype), buffer.dtype});
    }
  }
  return chunks;
}

// A shard is stored at its final place in the result, so no phase needs device memory of its own.
void Hierarchy::add_piece(Chunk& chunk, const Buffer& piece) const {
  const size_t width = size_of(piece.dtype);
  const size_t share = std::max(divide_up(piece.count, layout_.shards), kFewestShardElements);
  const auto shard_of = [&](int rank) { return Range{0, piece.count}.part(rank * share, share); };
  for (int rank = 0; rank < layout_.local_size; ++rank) {
    chunk.elements.push_back(shard_of(rank).size());
    chunk.bytes.push_back(shard_of(rank).size() * width);
  }
  const Range own = shard_of(layout_.local_rank);
  std::byte* const shard = piece.recv + own.begin * width;
  chunk.scattered.push_back({piece.send, shard, piece.count, piece.dtype});
  chunk.gathered.push_back({shard, piece.recv, own.size() * width, DType::kUint8});
  if (own.size()) chunk.shards.push_back({shard, shard, own.size(), piece.dtype});
}

// For a mean, the shard holds its node's mean, which unlike a sum cannot have overflowed. If the
// nodes differ in size, their means are weighted and summed.
void Hierarchy::start_between_nodes(Chunk& chunk, const Call& call) {
  if (chunk.shards.empty()) return;
  ReduceOp op = call.plan.op;
  if (op == ReduceOp::kMean && layout_.weight) {
    const KeepSubnormals exact;
    op = ReduceOp::kSum;
    for (const Buffer& shard : chunk.shards)
      kernels().reduce({shard.dtype, op, layout_.weight, 1, &shard.send, 1, shard.count, shard.recv,
                        Store::kCached, nullptr, 0, 1});
  }
  const Transfer shards{chunk.shards.data(), chunk.shards.size(), nullptr, nullptr, op, 0, nullptr};
  const bool may_lend = call.is_on_device || call.can_hold_tensors();  // The staging is ours.
  chunk.packing.emplace(shards, Scaling{call.plan.compression}, may_lend);
  NetworkCollectives(network_, cross_).start_allreduce(*chunk.packing);
  chunk.transfers = network_.started();
}

// The phases within the node overlap with the transfers between nodes, which move on whenever the
// rank waits for either. No wait can be for a later point of this sequence on another rank, so none
// deadlocks, even while a vendor's call keeps a rank from polling.
void Hierarchy::allreduce(const Call& call, const Transfer& transfer, const TransportTable& node) {
  const auto within_node = [&](TransportTable::Method method, const std::vector<Buffer>& buffers,
                               const size_t* send_counts = nullptr,
                               const size_t* recv_counts = nullptr) {
    if (buffers.empty()) return;
    call_transport(method, node.self,
                   {buffers.data(), buffers.size(), send_counts, recv_counts, transfer.op, 0,
                    transfer.stream});
    progress_.count_step();
    network_.poll();
  };
  std::vector<Chunk> chunks = cut(transfer);
  for (size_t index = 0; index < chunks.size() + kLag; ++index) {
    if (index < chunks.size()) {
      Chunk& chunk = chunks[index];
      within_node(node.reducescatter, chunk.scattered, chunk.elements.data());
      if (call.is_on_device) chunk.copies = stage(chunk.shards, staging_[index % (kLag + 1)]);
      within_node(node.to_host, chunk.copies);
      start_between_nodes(chunk, call);
    }
    if (index >= kLag) {
      Chunk& chunk = chunks[index - kLag];
      network_.wait_for(chunk.transfers);
      chunk.packing.reset();
      within_node(node.from_host, reversed(chunk.copies));
      within_node(node.allgather, chunk.gathered, nullptr, chunk.bytes.data());
    }
  }
  network_.drain();
}

}  // namespace rankwise
