#include "host/node/barrier.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace rankwise {
namespace {

// Where ranks share cores, spinning delays the very rank that is being waited for.
constexpr double kOversubscribedSpinSeconds = 20e-6;
constexpr timespec kNap{0, 100'000'000}, kNapBetweenPolls{0, 100'000};

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value,
           const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

}  // namespace

void Barrier::arrive_and_wait() {
  arrivals_due_ += members_.node.size();
  // The counters wrap, so they are compared by difference.
  const auto is_complete = [&](uint32_t count) { return int32_t(count - arrivals_due_) >= 0; };
  members_.progress->count_step();
  if (is_complete(++counters_.arrivals)) {
    if (counters_.sleepers) futex(counters_.arrivals, FUTEX_WAKE, INT_MAX);
    poll_();
    return;
  }
  Wait wait(members_, members_.is_oversubscribed ? kOversubscribedSpinSeconds : Wait::kSpinSeconds,
            &busy_until_);
  for (uint32_t seen; !is_complete(seen = counters_.arrivals);) {
    const bool needs_polling = poll_();
    if (wait.spin()) continue;
    ++counters_.sleepers;
    futex(counters_.arrivals, FUTEX_WAIT, seen, needs_polling ? &kNapBetweenPolls : &kNap);
    --counters_.sleepers;
  }
}

}  // namespace rankwise
