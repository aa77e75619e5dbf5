#include "requests.h"

#include <smpi/smpi.h>

#include <map>

namespace rankwise::test {
namespace {

using Handle = MpiLibrary::Handle;

// One rank's messages that are under way. A handle is the address of a flag, set on completion.
struct Requests {
  MPI_Request* add(Handle* handle) {
    *handle = Handle(flags.emplace_back(new bool(false)));
    return &pending.emplace_back();
  }

  std::vector<MPI_Request> pending;
  std::vector<bool*> flags;
};

// All ranks share this process, and only one runs at a time.
Requests& own_requests() {
  static std::map<int, Requests> by_rank;
  int rank;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return by_rank[rank];
}

int isend(const void* from, int bytes, Handle, int peer, int tag, Handle, Handle* handle) {
  return MPI_Isend(from, bytes, MPI_BYTE, peer, tag, MPI_COMM_WORLD, own_requests().add(handle));
}

int irecv(void* to, int bytes, Handle, int peer, int tag, Handle, Handle* handle) {
  return MPI_Irecv(to, bytes, MPI_BYTE, peer, tag, MPI_COMM_WORLD, own_requests().add(handle));
}

int test(Handle* handle, int* is_done, void*) {
  const bool* const flag = reinterpret_cast<bool*>(*handle);
  if ((*is_done = *flag)) delete flag;
  return MPI_SUCCESS;
}

}  // namespace

MpiLibrary simulated_mpi() { return {0, 0, 0, isend, irecv, nullptr, test, MPI_Error_string}; }

void sleep_until_any_completes() {
  auto& [pending, flags] = own_requests();
  int index;
  MPI_Waitany(pending.size(), pending.data(), &index, MPI_STATUS_IGNORE);
  *flags.at(index) = true;
  flags.erase(flags.begin() + index);
  pending.erase(pending.begin() + index);
}

}  // namespace rankwise::test
