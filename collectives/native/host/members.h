// The ranks of a group, and the nodes on which they run.
#pragma once

#include <memory>
#include <vector>

#include "base/progress.h"

namespace rankwise {

// `collectives/runtime/core.py` mirrors this. Each array has an entry per rank.
struct Membership {
  int32_t rank, size;
  const int32_t* global_ranks;
  const int32_t* nodes;    // Ranks that have the same number here share a window of memory.
  bool is_oversubscribed;  // whether this machine has more ranks than cores for them
};

// Some ranks of a group in an agreed order, and this rank's place among them, or -1.
struct Peers {
  Peers(std::vector<int> ranks, int own_rank);
  int size() const { return ranks.size(); }

  std::vector<int> ranks;
  int place;
};

struct Members {
  explicit Members(const Membership& membership);

  bool is_leader() const { return node.place == 0; }

  int rank, size;
  std::vector<int> global_ranks;
  bool is_oversubscribed;
  Peers all{{}, rank};      // node by node, so that neighbours in this order mostly share a node
  Peers node{{}, rank};     // the ranks of this node
  Peers leaders{{}, rank};  // the first rank of each node
  std::vector<int> places;  // each rank's place in `all`
  std::vector<int> nodes;   // for each rank, the place of its node's leader in `leaders`
  int largest_node = 0;
  std::shared_ptr<Progress> progress = std::make_shared<Progress>();
};

}  // namespace rankwise
