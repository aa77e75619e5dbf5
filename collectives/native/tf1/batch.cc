#include "tf1/batch.h"

#include <algorithm>
#include <tuple>

namespace rankwise::tf1 {
namespace {

// A hierarchical allreduce adds in another order than a flat one. Which requests meet in a round is
// a matter of chance, so batching must not change which of the two a request gets.
bool can_share_transfer(const Call& a, const Call& b) {
  const auto options = [](const Plan& plan) {
    return std::tie(plan.operation, plan.op, plan.compression, plan.prescale, plan.postscale,
                    plan.root, plan.transport);
  };
  return (a.plan.operation == Operation::kAllreduce || a.plan.operation == Operation::kBroadcast) &&
         options(a.plan) == options(b.plan) && a.is_hierarchical() == b.is_hierarchical();
}

Plan plan_of_batch(const Call& first, const std::string& title) {
  Plan plan = first.plan;
  plan.title = title;
  plan.hierarchy_from = first.is_hierarchical() ? 0 : UINT64_MAX;
  return plan;
}

}  // namespace

std::vector<Requests> Batch::divide(const Requests& requests) {
  std::vector<Requests> batches;
  for (const auto& request : requests) {
    const auto match = std::find_if(batches.begin(), batches.end(), [&](const Requests& batch) {
      return can_share_transfer(batch[0]->call(), request->call());
    });
    (match == batches.end() ? batches.emplace_back() : *match).push_back(request);
  }
  return batches;
}

Batch::Batch(const Requests& members, const std::string& title)
    : Call(plan_of_batch(members[0]->call(), title)) {
  const Call& first = members[0]->call();
  is_batch = true;
  splits = first.splits;
  is_on_device = first.is_on_device;
  stream = first.stream;
  for (const auto& member : members) {
    Call& call = member->call();
    inputs.insert(inputs.end(), call.inputs.begin(), call.inputs.end());
    for (size_t index = 0; index < call.inputs.size(); ++index) origins_.push_back({call, index});
  }
}

std::byte* Batch::allocate(size_t index, const Shape& shape) {
  return origins_[index].call.allocate(origins_[index].index, shape);
}

}  // namespace rankwise::tf1
