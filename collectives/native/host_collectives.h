// The collectives on host memory, over any fabric. Memory use does not grow with the tensors.
#pragma once

#include "fabric.h"
#include "packing.h"

namespace rankwise {

class HostCollectives {
 public:
  explicit HostCollectives(Fabric& fabric) : fabric_(fabric) {}

  void allreduce(const Packing& packing);

  // The methods of a TransportTable.
  void allreduce(const Transfer& transfer) { allreduce(Packing(transfer)); }
  void reducescatter(const Transfer& transfer);
  void broadcast(const Transfer& transfer);
  void allgather(const Transfer& transfer);
  void alltoall(const Transfer& transfer);

  // Every rank's `bytes` bytes, in rank order; `bytes` is the same everywhere.
  void gather(const void* own, size_t bytes, void* all);

 private:
  // One round in which each rank gets its own slice from all, and reduces it.
  void reduce_slices(const Packing& packing, const std::vector<Range>& slices, bool post_result,
                     size_t result_shift);

  Fabric& fabric_;
};

}  // namespace rankwise
