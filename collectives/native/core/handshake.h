// The round that starts every call. It proves that all ranks are making the same call
// before any of them relies on that, and it can take a small payload along at no extra cost.
#pragma once

#include <atomic>
#include <string>

#include "base/call.h"
#include "base/steps.h"
#include "core/rider.h"
#include "host/combining_tree.h"

namespace rankwise {

class Handshake {
 public:
  Handshake(HostCollectives& host, CombiningTree& tree)
      : members_(host.members), host_(host), tree_(tree) {}

  size_t payload_capacity() const { return tree_.record_capacity() - sizeof(Header); }

  // Returns once all ranks agree on the call. Throws a RecoverableError on every rank if they do
  // not, or if any of them passes a `validation_error` about its own arguments.
  void run(Call& call, const std::string& validation_error = "", std::string_view payload = {}) {
    run(call, validation_error, payload, nullptr);
  }
  // Runs the handshake of an allreduce that the tree takes, and writes its results.
  void run_with_allreduce(Call& call, const Packing& packing) {
    run(call, "", {}, &packing);
    tree_.finish_allreduce(packing);
  }

  // For a rank that has called `join`. Returns the descriptor of the others' next allreduce, to
  // which it must then contribute zeros, or "" once all ranks have joined.
  std::string wait_as_joined(const Call& call);

  // Returns what `peer` sent with the handshake. It is valid until the next round.
  const std::byte* payload(int peer) const { return tree_.record_of(peer) + sizeof(Header); }

  // Counts a call that this rank rejected without communicating. Peers that accepted the call must
  // fail it too, and not pair it with this rank's next one.
  void count_skipped_call() {
    ++skipped_calls_;
    steps.share_error();
  }

  // Whether this rank has left out calls that the others will hear of at its next one.
  bool has_left_out_calls() const { return skipped_calls_ || steps.has_failures(); }

  Steps steps;
  Rider rider;

 private:
  struct Header {
    uint64_t signature;
    uint32_t skipped_calls;
    bool is_invalid, has_joined, brings_identity, has_failed_steps;
    Rider::Bytes rider;
  };

  static Header header_in(const std::byte* record);
  // Visits the ranks' headers, but one that many ranks share only a few times.
  template <class Visit>
  void for_each_header(Visit visit) const;
  // Returns global ranks. Unlike the routine case, this takes time for every rank.
  template <class Test>
  std::vector<int> ranks_where(Test test) const;

  void run(Call& call, const std::string& validation_error, std::string_view payload,
           const Packing* allreduce);
  bool try_to_agree(const Call& call, const std::string& validation_error,
                    std::string_view payload = {}, const Packing* allreduce = nullptr);
  void include_joined_ranks(const Call& call);
  bool compare(const Call& call, const std::string& validation_error);
  bool reconcile_skipped_calls(const Call& call, uint32_t own);
  bool reconcile_failed_steps(const Call& call);

  const Members& members_;
  HostCollectives& host_;
  CombiningTree& tree_;
  std::atomic<uint32_t> skipped_calls_{0};
  int64_t calls_ = 0;
  std::string requested_descriptor_;  // the call to which the joined ranks must contribute zeros
};

}  // namespace rankwise
