#include "device/launch_order.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <set>

namespace rankwise {
namespace {

constexpr int kRankBits = 22;

struct Launches {
  std::mutex mutex;
  std::condition_variable changed;
  int64_t clock = 0;
  // A call is listed under this rank's proposal until its final time is known. The final time is
  // never earlier than the proposal.
  std::set<LaunchGuard::Timestamp> waiting;
};

// This is never destroyed, because a thread may still wait here while the process ends.
Launches& launches() {
  static auto* launches = new Launches;
  return *launches;
}

}  // namespace

LaunchGuard::LaunchGuard(const Members& members, CombiningTree& tree) {
  {
    const std::lock_guard lock(launches().mutex);
    timestamp_ = ++launches().clock << kRankBits | members.global_ranks[members.rank];
    launches().waiting.insert(timestamp_);
  }
  try {
    agree_and_wait(members, tree);
  } catch (...) {
    leave();
    throw;
  }
}

LaunchGuard::~LaunchGuard() { leave(); }

void LaunchGuard::agree_and_wait(const Members& members, CombiningTree& tree) {
  Timestamp latest = timestamp_;
  const auto bytes = reinterpret_cast<std::byte*>(&latest);
  const Buffer buffer{bytes, bytes, 1, DType::kInt64};
  const Packing proposals({&buffer, 1, nullptr, nullptr, ReduceOp::kMax, 0, nullptr});
  tree.run(0, &proposals);
  tree.finish_allreduce(proposals);

  Launches& all = launches();
  std::unique_lock lock(all.mutex);
  all.waiting.erase(timestamp_);
  timestamp_ = latest;
  all.waiting.insert(timestamp_);
  all.clock = std::max(all.clock, timestamp_ >> kRankBits);
  all.changed.notify_all();
  const auto is_first = [&] { return *all.waiting.begin() == timestamp_; };
  while (!all.changed.wait_for(lock, std::chrono::milliseconds(10), is_first))
    members.progress->throw_if_failed();
}

void LaunchGuard::leave() {
  const std::lock_guard lock(launches().mutex);
  launches().waiting.erase(timestamp_);
  launches().changed.notify_all();
}

}  // namespace rankwise
