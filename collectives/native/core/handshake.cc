#include "core/handshake.h"

#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "core/callers.h"
#include "core/signature.h"

namespace rankwise {

Handshake::Header Handshake::header_in(const std::byte* record) {
  Header header;
  std::memcpy(&header, record, sizeof header);
  return header;
}

template <class Visit>
void Handshake::for_each_header(Visit visit) const {
  for (const CombiningTree::Run& run : tree_.runs()) visit(header_in(run.record));
}

template <class Test>
std::vector<int> Handshake::ranks_where(Test test) const {
  std::vector<int> ranks;
  for (int peer = 0; peer < members_.size; ++peer)
    if (test(header_in(tree_.record_of(peer)))) ranks.push_back(members_.global_ranks[peer]);
  return ranks;
}

void Handshake::run(Call& call, const std::string& validation_error, std::string_view payload,
                    const Packing* allreduce) {
  while (!try_to_agree(call, validation_error, payload, allreduce)) continue;
  members_.progress->finish_handshake(call.number = ++calls_);
  rider.deliver(members_.size, [&](int peer) { return header_in(tree_.record_of(peer)).rider; });
}

bool Handshake::try_to_agree(const Call& call, const std::string& validation_error,
                             std::string_view payload, const Packing* allreduce) {
  static_assert(std::has_unique_object_representations_v<Header>, "Equal headers must merge.");
  const Header own{signature_of(call),
                   skipped_calls_,
                   !validation_error.empty(),
                   call.plan.operation == Operation::kJoin,
                   bool(call.plan.brings_identity),
                   steps.has_failures(),
                   rider.posted()};
  std::memcpy(tree_.own_record(), &own, sizeof own);
  payload.copy(reinterpret_cast<char*>(tree_.own_record() + sizeof own), payload.size());
  members_.progress->count_handshake();
  tree_.run(sizeof own + payload.size(), allreduce);
  if (!reconcile_skipped_calls(call, own.skipped_calls) || !reconcile_failed_steps(call))
    return false;
  steps.align();
  return compare(call, validation_error);
}

bool Handshake::compare(const Call& call, const std::string& validation_error) {
  std::optional<uint64_t> signature;
  bool agreed = true, any_invalid = false, any_joined = false, all_joined = true;
  for_each_header([&](const Header& theirs) {
    any_joined |= theirs.has_joined;
    all_joined &= theirs.has_joined;
    if (theirs.has_joined || theirs.brings_identity) return;
    if (!signature) signature = theirs.signature;
    agreed &= theirs.signature == signature;
    any_invalid |= theirs.is_invalid;
  });
  if (!agreed || any_invalid) steps.share_error();
  if (!agreed) {
    const bool has_joined = call.plan.operation == Operation::kJoin;
    const auto descriptions = host_.gather_texts(has_joined ? "" : describe(call));
    throw RecoverableError(Code::kFailedPrecondition,
                           explain_disagreement(call, descriptions, members_.global_ranks));
  }
  if (any_invalid)
    throw RecoverableError(Code::kInvalidArgument,
                           explain_validation_errors(call, host_.gather_texts(validation_error),
                                                     members_.global_ranks));
  if (!any_joined || all_joined) return true;
  include_joined_ranks(call);
  return false;
}

// The ranks that have joined get the call's descriptor from the first of the others. The handshake
// must then be repeated, with their zero contributions.
void Handshake::include_joined_ranks(const Call& call) {
  const auto joined = ranks_where([](const Header& theirs) { return theirs.has_joined; });
  const auto calling = ranks_where([](const Header& theirs) { return !theirs.has_joined; });
  const bool takes_zeros = call.plan.operation == Operation::kAllreduce;
  const bool is_first = calling.front() == members_.global_ranks[members_.rank];
  const auto descriptors = host_.gather_texts(takes_zeros && is_first ? descriptor_of(call) : "");
  if (call.plan.operation == Operation::kJoin)
    requested_descriptor_ = *std::max_element(descriptors.begin(), descriptors.end());
  else if (!takes_zeros)
    throw RecoverableError(Code::kFailedPrecondition,
                           std::string(call.plan.title) + " cannot run, because " +
                               name_ranks(joined) +
                               " called join(). Until all ranks have, only dense allreduce works.");
}

std::string Handshake::wait_as_joined(const Call& call) {
  for (requested_descriptor_.clear(); requested_descriptor_.empty();) {
    try {
      if (try_to_agree(call, "")) break;
    } catch (const RecoverableError&) {
      // The ranks that made the call raise this error. A joined rank goes on waiting.
    }
  }
  return requested_descriptor_;
}

// A rank that has skipped more calls than the others is a call ahead of them. The others fail the
// call that it skipped, and it repeats the handshake of its own call with their next one. Returns
// false if this rank is the one that must repeat.
bool Handshake::reconcile_skipped_calls(const Call& call, uint32_t own) {
  uint32_t fewest = own, most = own;
  for_each_header([&](const Header& theirs) {
    fewest = std::min(fewest, theirs.skipped_calls);
    most = std::max(most, theirs.skipped_calls);
  });
  if (own > fewest) {
    skipped_calls_ -= fewest + 1;
    return false;
  }
  if (fewest) skipped_calls_ -= fewest;
  if (most == fewest) return true;
  const auto ahead =
      ranks_where([&](const Header& theirs) { return theirs.skipped_calls > fewest; });
  steps.share_error();
  throw RecoverableError(Code::kFailedPrecondition,
                         "The ranks disagree about " + std::string(call.plan.title) + ": " +
                             name_ranks(ahead) +
                             " passed invalid arguments. The error raised there says which.");
}

// If a step has failed on some ranks while the others are still in it, the others fail it too, and
// the first repeat the handshake. Returns false on a rank that must repeat it.
bool Handshake::reconcile_failed_steps(const Call& call) {
  bool has_any_failed = false;
  for_each_header([&](const Header& theirs) { has_any_failed |= theirs.has_failed_steps; });
  if (!has_any_failed) return true;

  // A rank that has joined follows whichever calls the others make.
  const bool follows = call.plan.operation == Operation::kJoin || call.plan.brings_identity;
  StepReport own = steps.report();
  own.place = place_of(call.plan);
  std::vector<StepReport> reports;
  std::vector<int> ranks;
  const std::vector<std::string> texts = host_.gather_texts(follows ? "" : own.encode());
  for (int peer = 0; peer < members_.size; ++peer) {
    if (texts[peer].empty()) continue;
    reports.push_back(StepReport::decode(texts[peer]));
    ranks.push_back(members_.global_ranks[peer]);
  }
  const StepVerdict verdict = judge_steps(reports);
  if (verdict.kind == StepVerdict::kInStep) {
    steps.align();
    return false;  // The reports have overwritten the headers and the payloads.
  }

  std::vector<int> failed;
  for (const int place : verdict.failed_places) failed.push_back(ranks[place]);
  const std::string cause = "a step failed on " + name_ranks(failed);
  if (verdict.kind == StepVerdict::kOutOfStep)
    throw Error(Code::kFailedPrecondition,
                "The ranks are out of step, because " + cause +
                    " after the others had completed it. Make such a step fail before its last "
                    "collective, or enclose all of it in `with collectives.step():`.");
  if (follows || std::count(failed.begin(), failed.end(), members_.global_ranks[members_.rank]))
    return false;
  steps.doom(verdict.step);
  throw RecoverableError(Code::kFailedPrecondition,
                         std::string(call.plan.title) + " cannot run, because " + cause +
                             " before it got this far. The error raised there says why.");
}

}  // namespace rankwise
