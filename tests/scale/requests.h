// The core's messages on SimGrid's MPI.
//
// Each poll would be an event for the simulator, and a rank polls millions of times a second. So a
// test only reports what `sleep_until_any_completes` has found, which waits call between polls.
#pragma once

#include "host/network/network.h"

namespace rankwise::test {

// Its functions act for the simulated rank that calls them. It has no broadcast.
MpiLibrary simulated_mpi();

void sleep_until_any_completes();

}  // namespace rankwise::test
