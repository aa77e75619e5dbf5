// How a rank waits for its peers: it spins first, and then sleeps.
#pragma once

#include <chrono>

#include "host/members.h"

namespace rankwise {

class Wait {
 public:
  using Clock = std::chrono::steady_clock;

  // Waking a sleeper takes some 50 microseconds, so a wait spins at least this long if it can.
  static constexpr double kSpinSeconds = 500e-6;

  // A wait that a peer can end by waking it passes `busy_until`, in which such waits keep the time
  // until which another thread is assumed to want this core.
  Wait(const Members& members, double spin_seconds, Clock::time_point* busy_until = nullptr)
      : members_(members), spin_seconds_(spin_seconds), busy_until_(busy_until) {}

  // Spins for a moment and returns true, or returns false once it is time to sleep instead. This is
  // also where a failed group throws, so the caller's sleeps must be short.
  bool spin();
  double seconds() const;
  void restart() { start_ = Clock::now(); }

 private:
  void yield(double waited);

  const Members& members_;
  const double spin_seconds_;
  Clock::time_point* const busy_until_;
  Clock::time_point start_ = Clock::now();
};

}  // namespace rankwise
