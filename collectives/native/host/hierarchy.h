// Hierarchical allreduce, over any transport. It has three phases: a reduce-scatter within the
// node, an allreduce of each shard across nodes, and an allgather within the node. A node then
// sends one copy of the data, however many ranks it has.
#pragma once

#include "base/call.h"
#include "host/host_collectives.h"

namespace rankwise {

// This rank's place in the job, from `devices/comm/topology.py`. The first `shards` ranks of every
// node each take one shard, and reduce it with the ranks that take the same shard on the other
// nodes.
struct NodeLayout {
  int32_t local_rank, local_size, shards, nodes;
  double weight;         // This node's fraction of all ranks, or 0 if all nodes have equally many.
  const int32_t* cross;  // those ranks, one per node, or null on a rank that takes no shard
};

class Hierarchy {
 public:
  Hierarchy(const NodeLayout& layout, HostCollectives& host);

  // `node` connects the ranks of this node. The call's compression applies only between nodes.
  void allreduce(const Call& call, const Transfer& transfer, const TransportTable& node);

 private:
  // The part of the tensors that goes through the three phases at once. It consists of pieces.
  // Piece i is described by entry i of the buffer lists, and by row i of the count tables, which
  // have a column per local rank.
  struct Chunk {
    std::vector<Buffer> scattered, gathered;
    Sizes elements, bytes;
    std::vector<Buffer> shards;  // This rank's shards, in host memory.
    std::vector<Buffer> copies;  // These bring them there from a device.
    std::optional<Packing> packing;
    size_t transfers = 0;  // how many the network has started, up to this chunk's last
  };

  // So many chunks are between the nodes while the next is scattered or the last is gathered.
  static constexpr size_t kLag = 2;

  std::vector<Chunk> cut(const Transfer& transfer) const;
  void add_piece(Chunk& chunk, const Buffer& piece) const;
  void start_between_nodes(Chunk& chunk, const Call& call);

  const NodeLayout layout_;
  const Peers cross_;
  Network& network_;
  Progress& progress_;
  // Host copies of a device's shards, for the chunks that are under way at a time.
  std::vector<std::byte> staging_[kLag + 1];
};

}  // namespace rankwise
