// What the ranks of a test share, and an MPI between them. Each rank is a thread with its own copy
// of the library, so the core's process-wide state is separate for each, as in a real job.
#pragma once

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "host/network/network.h"
#include "host/node/window.h"

namespace rankwise::test {

constexpr int kRanks = 4;

// The memory and the MPI communicator of one group.
struct Wires {
  struct alignas(256) Line {
    std::byte bytes[256];
  };
  using Route = std::tuple<int, int, int>;  // sender, receiver and tag

  explicit Wires(int size) : size(size) {}

  std::byte* window(int node, int ranks) {
    const std::lock_guard lock(mutex);
    const size_t lines = Window::bytes_for(ranks) / sizeof(Line) + 1;
    return windows.try_emplace(node, lines).first->second.data()->bytes;
  }

  void barrier() {
    std::unique_lock lock(mutex);
    const int end = (arrivals++ / size + 1) * size;
    has_arrived.notify_all();
    has_arrived.wait(lock, [&] { return arrivals >= end; });
  }

  const int size;
  std::map<int, std::vector<Line>> windows;
  std::map<Route, std::deque<std::string>> messages;
  std::mutex mutex;
  std::condition_variable has_arrived;
  int arrivals = 0;
};

class World {
 public:
  Wires& wires(const std::string& group, int size) {
    const std::lock_guard lock(mutex_);
    return groups_.try_emplace(group, size).first->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::string, Wires> groups_;
};

// An MPI handle is the address of one of these. A send completes at once.
struct Communicator {
  using Handle = MpiLibrary::Handle;
  struct Receive {
    Wires& wires;
    Wires::Route route;
    void* to;
  };

  static int isend(const void* from, int bytes, Handle, int peer, int tag, Handle handle,
                   Handle* request) {
    const Communicator& self = *reinterpret_cast<Communicator*>(handle);
    const std::lock_guard lock(self.wires.mutex);
    self.wires.messages[{self.rank, peer, tag}].emplace_back(static_cast<const char*>(from), bytes);
    return *request = 0;
  }

  static int irecv(void* to, int, Handle, int peer, int tag, Handle handle, Handle* request) {
    const Communicator& self = *reinterpret_cast<Communicator*>(handle);
    *request = Handle(new Receive{self.wires, {peer, self.rank, tag}, to});
    return 0;
  }

  // Each broadcast has a tag of its own, since several may be under way. As in MPICH on many nodes,
  // the root receives its own data too.
  static int ibcast(void* data, int bytes, Handle, int root, Handle handle, Handle* request) {
    Communicator& self = *reinterpret_cast<Communicator*>(handle);
    const int tag = -++self.broadcasts;
    if (self.leaders[root] == self.rank)
      for (const int peer : self.leaders) isend(data, bytes, 0, peer, tag, handle, request);
    return irecv(data, bytes, 0, self.leaders[root], tag, handle, request);
  }

  static int test(Handle* request, int* is_done, void*) {
    *is_done = true;
    if (!*request) return 0;
    auto* const receive = reinterpret_cast<Receive*>(*request);
    const std::lock_guard lock(receive->wires.mutex);
    auto& queue = receive->wires.messages[receive->route];
    if (queue.empty()) return *is_done = 0;
    std::memcpy(receive->to, queue.front().data(), queue.front().size());
    queue.pop_front();
    delete receive;
    return 0;
  }

  MpiLibrary library() {
    return {Handle(this), Handle(this), 0, isend, irecv, ibcast, test, nullptr};
  }

  Wires& wires;
  int rank;
  std::vector<int> leaders;
  int broadcasts = 0;
};

}  // namespace rankwise::test
