// A group's collectives on host memory: through shared memory if it is on one node, and otherwise
// through MPI. Memory use grows neither with the tensors nor with the ranks, but for tables of a
// few numbers per rank.
#pragma once

#include <optional>

#include "host/network/network_collectives.h"
#include "host/node/node_collectives.h"

namespace rankwise {

class HostCollectives {
 public:
  // `window` is this node's, even if it has one rank. `mpi` is needed only for several nodes.
  HostCollectives(const Members& members, std::byte* window, const MpiLibrary* mpi);
  HostCollectives(const HostCollectives&) = delete;

  void allreduce(const Packing& packing);
  void broadcast(const Transfer& transfer, bool may_lend);

  // These five are the methods of a TransportTable.
  void allreduce(const Transfer& transfer) { allreduce(Packing(transfer)); }
  void reducescatter(const Transfer& transfer);
  void broadcast(const Transfer& transfer) { broadcast(transfer, false); }
  void allgather(const Transfer& transfer);
  void alltoall(const Transfer& transfer);

  // Returns a table with only `reducescatter` and `allgather`, among the ranks of this node.
  TransportTable node_table();

  // Writes every rank's `bytes` bytes to `all`, in rank order. `bytes` must be the same on all
  // ranks.
  void gather(const void* own, size_t bytes, void* all);
  // Returns every rank's text, in rank order.
  std::vector<std::string> gather_texts(std::string_view own);

  Window& window() { return window_; }
  // This is null for a group on one node.
  Network* network() { return network_ ? &*network_ : nullptr; }

  const Members& members;

 private:
  void reducescatter_in_node(const Transfer& transfer);
  void allgather_in_node(const Transfer& transfer);
  void broadcast_between_nodes(const Transfer& transfer, bool may_lend);

  std::optional<Network> network_;
  Window window_;
  NodeCollectives node_;
  std::optional<NetworkCollectives> flat_;
};

}  // namespace rankwise
