// The collectives among the ranks of one node, in rounds through their window.
#pragma once

#include "host/node/window.h"
#include "host/packing.h"

namespace rankwise {

class NodeCollectives {
 public:
  explicit NodeCollectives(Window& window) : window_(window) {}

  void allreduce(const Packing& packing);
  // Fills this range of the other ranks' results. It leaves the root's alone.
  void broadcast(const Packing& packing, Range range, int root);

  // These three take a transfer of one buffer.
  void reducescatter(const Transfer& transfer);
  void allgather(const Transfer& transfer);
  void alltoall(const Transfer& transfer);

 private:
  // Runs one round in which each rank receives its own slice from all the others, and reduces it.
  void reduce_slices(const Packing& packing, const std::vector<Range>& slices, bool replies,
                     size_t result_shift);
  size_t largest_of_all(size_t own);

  Window& window_;
};

}  // namespace rankwise
