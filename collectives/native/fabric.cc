#include "fabric.h"

#include <sched.h>

#include <sstream>

#include "error.h"

namespace rankwise {

Fabric::Fabric(const Membership& members)
    : rank(members.rank),
      size(members.size),
      global_ranks(members.global_ranks, members.global_ranks + members.size),
      call_title_("a transfer"),
      spin_seconds_(members.spin_seconds),
      stall_warning_seconds_(members.stall_warning_seconds),
      default_timeout_seconds_(members.timeout_seconds),
      timeout_seconds_(members.timeout_seconds) {}

void Fabric::begin_call(std::string_view title, double timeout_seconds) {
  call_title_ = title;
  wait_is_expected_ = timeout_seconds >= 0;
  timeout_seconds_ = wait_is_expected_ ? timeout_seconds : default_timeout_seconds_;
}

double Fabric::Wait::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

bool Fabric::Wait::spin() {
  const double waited = seconds();
  // Beyond a moment, the peer may be waiting for this very core.
  if (waited > 2e-6) sched_yield();
  return waited < fabric_.spin_seconds_;
}

void Fabric::Wait::check_deadline() {
  const double waited = seconds();
  const auto passed = [&](double limit) { return limit > 0 && waited >= limit; };
  const auto report = [&](double limit) {
    const std::vector<int> missing = fabric_.missing_ranks();
    std::ostringstream text;
    text << "Rank " << fabric_.global_ranks[fabric_.rank] << " has waited " << limit << " s in "
         << fabric_.call_title_ << " for " << (missing.empty() ? "its peers" : name_ranks(missing))
         << ". Every rank of a group must make the same calls.";
    return text.str();
  };
  if (passed(fabric_.timeout_seconds_))
    throw Error(Code::kDeadlineExceeded,
                report(fabric_.timeout_seconds_) + " If the wait is expected, raise " +
                    (fabric_.wait_is_expected_ ? "the call's timeout." : "RANKWISE_TIMEOUT."));
  if (!warned_ && !fabric_.wait_is_expected_ && passed(fabric_.stall_warning_seconds_)) {
    warned_ = true;
    if (fabric_.reports_stalls())
      std::fprintf(stderr, "rankwise: warning: %s\n",
                   report(fabric_.stall_warning_seconds_).c_str());
  }
}

}  // namespace rankwise
