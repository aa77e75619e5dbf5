// The collectives among peers on several nodes. All but alltoall send a number of messages per
// chunk that grows with the logarithm of the peers.
//
// They use point-to-point calls, because MPI's own reductions break our guarantees, Open MPI's
// MPI_Iallgatherv sends a message to every peer, and MPI_Ialltoallv needs a mailbox for each.
#pragma once

#include "host/network/network.h"
#include "host/packing.h"

namespace rankwise {

class NetworkCollectives {
 public:
  // There must be at least two peers, and they must outlive this object.
  NetworkCollectives(Network& network, const Peers& peers) : network_(network), peers_(peers) {}

  // The packing must live until the network has completed the transfers that this starts.
  void start_allreduce(const Packing& packing);
  void allreduce(const Packing& packing);

  // These three take a transfer of one buffer, with a count for each rank. So the peers must be the
  // whole group.
  void reducescatter(const Transfer& transfer);
  void allgather(const Transfer& transfer);
  void alltoall(const Transfer& transfer);

 private:
  Network& network_;
  const Peers& peers_;
};

}  // namespace rankwise
