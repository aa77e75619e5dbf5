// What a group's calls are doing, and whether the group has failed. No wait in the core has a
// deadline of its own. The watchdog in `devices/watchdog/monitor.py` samples this from another
// thread, and fails the group when it has stalled for too long.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>

#include "base/call.h"
#include "base/error.h"
#include "base/timeline.h"

namespace rankwise {

class Progress {
 public:
  // `collectives/runtime/core.py` mirrors this. The last five fields describe the oldest pending
  // call.
  struct Sample {
    uint64_t steps, handshakes;
    bool is_busy;
    char failure[kErrorBytes];
    uint64_t handshake, thread;
    double timeout_seconds;
    char title[256], source[1024];
  };

  // Registers a call. It counts as pending for as long as any copy of the returned pointer lives.
  std::shared_ptr<void> begin(const Call& call);
  // Every rank counts handshakes alike, so comparing the counts shows which ranks are missing.
  void count_handshake();
  void finish_handshake(int64_t call_number);
  void count_step() { steps_.fetch_add(1, std::memory_order_relaxed); }

  // Fails the group for good, because its ranks are out of step. The first reason is kept, and
  // every wait throws it.
  void fail(const Error& reason);
  std::optional<Error> failure() const;
  void throw_if_failed() const {
    if (const auto reason = failure()) throw *reason;
  }
  // `listener` runs on the thread that fails the group, and must not block.
  void on_failure(std::function<void()> listener);

  void sample(Sample* into) const;

 private:
  struct PendingCall {
    timeline::Span span;
    std::string source;
    double timeout_seconds;
    uint64_t handshake, thread;
  };

  std::atomic<uint64_t> steps_{0};
  mutable std::mutex mutex_;  // guards the members below
  uint64_t handshakes_ = 0;
  std::list<PendingCall> pending_calls_;
  std::optional<Error> failure_;
  std::vector<std::function<void()>> listeners_;
};

}  // namespace rankwise
