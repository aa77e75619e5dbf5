#include "host/wait.h"

#include <sched.h>

namespace rankwise {
namespace {

constexpr double kTimeSliceSeconds = 700e-6;  // the shortest time slice that Linux gives
// A yield hands the core to an idle thread of TensorFlow's, which spins for longer than most waits.
constexpr double kLateYieldSeconds = 100e-6;
// Ranks that share cores yield almost at once, because the peer may be waiting for this very core.
constexpr double kEarlyYieldSeconds = 2e-6;
constexpr double kBusySpinSeconds = 50e-6;
constexpr std::chrono::milliseconds kBusyFor{100};

}  // namespace

double Wait::seconds() const {
  return std::chrono::duration<double>(Clock::now() - start_).count();
}

// If a yield takes a whole time slice, another thread is computing on this core, and would delay
// every round as much. A sleeping thread gets the core back as soon as it is woken, so the next
// waits sleep early.
void Wait::yield(double waited) {
  sched_yield();
  if (busy_until_ && seconds() - waited > kTimeSliceSeconds) *busy_until_ = Clock::now() + kBusyFor;
}

bool Wait::spin() {
  const double waited = seconds();
  if (busy_until_ && start_ < *busy_until_) {
    if (waited < kBusySpinSeconds) return true;
  } else {
    if (waited > (members_.is_oversubscribed ? kEarlyYieldSeconds : kLateYieldSeconds))
      yield(waited);
    if (waited < spin_seconds_) return true;
  }
  members_.progress->throw_if_failed();
  return false;
}

}  // namespace rankwise
