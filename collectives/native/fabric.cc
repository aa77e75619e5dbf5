#include "fabric.h"

#include <sched.h>

namespace rankwise {

Fabric::Fabric(const Membership& members)
    : rank(members.rank),
      size(members.size),
      global_ranks(members.global_ranks, members.global_ranks + members.size),
      spin_seconds_(members.spin_seconds) {}

double Fabric::Wait::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

bool Fabric::Wait::spin() {
  const double waited = seconds();
  // Beyond a moment, the peer may be waiting for this very core.
  if (waited > 2e-6) sched_yield();
  if (waited < fabric_.spin_seconds_) return true;
  if (const auto failure = fabric_.progress->failure()) throw *failure;
  return false;
}

}  // namespace rankwise
