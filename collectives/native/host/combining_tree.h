// One round in which every rank learns a small record from each of the others, and in which a small
// allreduce can travel too. Its messages have a fixed bound, however many ranks there are.
//
// The ranks of a node publish their messages in its window. On several nodes, each leader combines
// them into one, the leaders combine theirs by recursive doubling, and each publishes the outcome.
// Combining adds the numbers, and merges neighbours' equal records into runs. Ranks that make the
// same call have equal records, so a message usually holds one. If they differ too much to fit, an
// allgather follows.
#pragma once

#include "host/host_collectives.h"

namespace rankwise {

class CombiningTree {
 public:
  // The record of so many ranks in a row. It is valid until the group's next round of any kind.
  struct Run {
    int ranks;
    const std::byte* record;
  };

  explicit CombiningTree(HostCollectives& host);

  size_t record_capacity() const { return record_capacity_; }
  // Returns whether an allreduce is small enough to travel in the round.
  bool takes(const Packing& packing) const;
  // Whether its terms are then added in rank order, and not node by node.
  bool adds_in_rank_order() const { return !host_.network(); }

  // Returns where to write this rank's record for the next round.
  std::byte* own_record();
  // Ranks need not agree on either argument.
  void run(size_t record_bytes, const Packing* allreduce = nullptr);

  const std::vector<Run>& runs() const { return runs_; }
  const std::byte* record_of(int rank) const;
  // Writes the results of the last round's allreduce, which must have been the same on all ranks.
  void finish_allreduce(const Packing& packing) const;

 private:
  Sources nodes_messages() const;
  void combine_between_nodes(const Packing* allreduce, std::byte* outcome);
  void combine(const Sources& messages, const Packing* allreduce, int most_terms, std::byte* out);
  void add_runs(const std::byte* message);
  void gather_records(std::string_view own);

  HostCollectives& host_;
  const Members& members_;
  Window& window_;
  size_t record_capacity_, runs_capacity_, numbers_capacity_;
  Level level_;
  std::vector<Run> runs_;
  std::vector<int> run_ends_;  // the place in `members_.all` at which each run ends
  std::vector<std::string> gathered_;
};

}  // namespace rankwise
