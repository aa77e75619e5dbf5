#include "host/host_collectives.h"

#include <algorithm>
#include <numeric>

namespace rankwise {
namespace {

// MPI's broadcast of a large message takes a step per node, so smaller ones would not do at scale.
constexpr size_t kBroadcastChunkBytes = 4 << 20;

}  // namespace

HostCollectives::HostCollectives(const Members& group, std::byte* window, const MpiLibrary* mpi)
    : members(group),
      window_(members, window, [this] { return network_ && network_->poll(); }),
      node_(window_) {
  if (members.leaders.size() > 1) flat_.emplace(network_.emplace(members, *mpi), members.all);
}

void HostCollectives::allreduce(const Packing& packing) {
  flat_ ? flat_->allreduce(packing) : node_.allreduce(packing);
}

void HostCollectives::reducescatter(const Transfer& transfer) {
  if (!flat_) return reducescatter_in_node(transfer);
  for (const Buffer& buffer : transfer) flat_->reducescatter(transfer.only(buffer, members.size));
}

void HostCollectives::allgather(const Transfer& transfer) {
  if (!flat_) return allgather_in_node(transfer);
  for (const Buffer& buffer : transfer) flat_->allgather(transfer.only(buffer, members.size));
}

void HostCollectives::alltoall(const Transfer& transfer) {
  flat_ ? flat_->alltoall(transfer) : node_.alltoall(transfer);
}

void HostCollectives::reducescatter_in_node(const Transfer& transfer) {
  for (const Buffer& buffer : transfer) node_.reducescatter(transfer.only(buffer, window_.size));
}

void HostCollectives::allgather_in_node(const Transfer& transfer) {
  for (const Buffer& buffer : transfer) node_.allgather(transfer.only(buffer, window_.size));
}

TransportTable HostCollectives::node_table() {
  TransportTable table{};
  table.self = this;
  table.reducescatter = call_method<HostCollectives, &HostCollectives::reducescatter_in_node>;
  table.allgather = call_method<HostCollectives, &HostCollectives::allgather_in_node>;
  return table;
}

void HostCollectives::broadcast(const Transfer& transfer, bool may_lend) {
  if (network_) return broadcast_between_nodes(transfer, may_lend);
  const Packing packing(transfer);
  node_.broadcast(packing, packing.all(), transfer.root);
  if (members.rank == transfer.root) packing.forward(packing.all());
}

// A chunk goes from the root to its node, from that node's leader to the other leaders, and from
// them to their nodes. So each node receives it once.
void HostCollectives::broadcast_between_nodes(const Transfer& transfer, bool may_lend) {
  const bool is_root = members.rank == transfer.root;
  const int root_node = members.nodes[transfer.root];
  const bool is_near_root = members.nodes[members.rank] == root_node;
  const int local_root =
      is_near_root ? members.places[transfer.root] - members.places[members.node.ranks[0]] : 0;

  // Every rank but the root passes on its results.
  std::vector<Buffer> buffers(transfer.begin(), transfer.end());
  if (!is_root)
    for (Buffer& buffer : buffers) buffer.send = buffer.recv;
  Transfer relayed = transfer;
  relayed.buffers = buffers.data();
  const Packing packing(relayed, {}, may_lend);

  const auto chunk_at = [&](size_t index) {
    return packing.all().part(index * kBroadcastChunkBytes, kBroadcastChunkBytes);
  };
  const auto share_in_node = [&](size_t index) {
    if (window_.size > 1) node_.broadcast(packing, chunk_at(index), local_root);
  };
  const auto start = [&](Range chunk) {
    network_->start([&](Lane& lane) {
      // MPI may write even to the root's buffer, so it gets the result and never the input.
      if (const auto lent = packing.lend(chunk))
        return lane.broadcast_to_leaders(root_node, lent->recv, chunk.size());
      std::byte* const mailbox = lane.mailbox(chunk.size());
      if (is_near_root) packing.pack(chunk, mailbox);
      lane.broadcast_to_leaders(root_node, mailbox, chunk.size());
      if (!is_near_root) lane.then([&, chunk, mailbox] { packing.unpack(chunk, mailbox); });
    });
  };

  const size_t chunks = divide_up(packing.all().size(), kBroadcastChunkBytes);
  const size_t lag = is_near_root ? 0 : Network::kLanes - 1;
  for (size_t index = 0; index < chunks + lag; ++index) {
    if (is_near_root) share_in_node(index);
    if (is_root) packing.forward(chunk_at(index));
    if (members.is_leader() && index < chunks) start(chunk_at(index));
    if (is_near_root || index < lag) continue;
    if (members.is_leader()) network_->wait_for(index - lag + 1);
    share_in_node(index - lag);
  }
  network_->drain();
}

void HostCollectives::gather(const void* own, size_t bytes, void* all) {
  const Buffer buffer{static_cast<const std::byte*>(own), static_cast<std::byte*>(all), bytes,
                      DType::kUint8};
  const Sizes counts(members.size, bytes);
  allgather({&buffer, 1, nullptr, counts.data(), {}, 0, nullptr});
}

std::vector<std::string> HostCollectives::gather_texts(std::string_view own) {
  const size_t own_length = own.size();
  Sizes lengths(members.size);
  gather(&own_length, sizeof own_length, lengths.data());

  std::string all(std::accumulate(lengths.begin(), lengths.end(), size_t{0}), '\0');
  const Buffer buffer{reinterpret_cast<const std::byte*>(own.data()),
                      reinterpret_cast<std::byte*>(all.data()), own_length, DType::kUint8};
  allgather({&buffer, 1, nullptr, lengths.data(), {}, 0, nullptr});

  std::vector<std::string> texts;
  for (const Range& text : end_to_end(lengths.data(), members.size, DType::kUint8))
    texts.push_back(all.substr(text.begin, text.size()));
  return texts;
}

}  // namespace rankwise
