// Takes the place of `host/wait.cc` and `host/node/barrier.cc`, which use the real clock and the
// kernel. A simulated rank has a core to itself and never naps, like one that waits inside MPI.
#include <smpi/smpi.h>

#include "host/node/barrier.h"
#include "requests.h"

namespace rankwise {

bool Wait::spin() {
  test::sleep_until_any_completes();
  return true;
}

// Only a nap asks for this.
double Wait::seconds() const { std::abort(); }

// The last rank to arrive wakes the others with empty messages, which cost only a node's latency.
void Barrier::arrive_and_wait() {
  constexpr int kTag = Network::kLanes;
  const MpiLibrary mpi = test::simulated_mpi();
  std::vector<MpiLibrary::Handle> requests;
  arrivals_due_ += members_.node.size();
  if (++counters_.arrivals == arrivals_due_) {
    for (const int peer : members_.node.ranks)
      if (peer != members_.rank) mpi.isend(nullptr, 0, 0, peer, kTag, 0, &requests.emplace_back());
  } else {
    mpi.irecv(nullptr, 0, 0, MPI_ANY_SOURCE, kTag, 0, &requests.emplace_back());
  }
  poll_();
  for (MpiLibrary::Handle& request : requests) {
    for (int is_done; mpi.test(&request, &is_done, nullptr), !is_done; poll_())
      test::sleep_until_any_completes();
  }
}

}  // namespace rankwise
