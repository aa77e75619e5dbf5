// Messages between nodes, over MPI's non-blocking calls.
//
// MPI only carries bytes, because it has no 16-bit floats and does not promise every rank the same
// bits. A message cannot be withdrawn, so MPI may go on using its buffer after a call has broken
// off. It therefore gets only these mailboxes, and tensors that the failed channel can keep.
#pragma once

#include <pthread.h>

#include <deque>
#include <functional>

#include "host/members.h"

namespace rankwise {

// The MPI library that mpi4py has loaded. Handles are ints in MPICH and pointers in Open MPI. On
// the 64-bit Linux ABIs either kind can be passed as a whole word. Power needs an int's sign to be
// extended, as it is in mpi4py's `handle`.
struct MpiLibrary {
  using Handle = uintptr_t;
  Handle communicator;
  Handle leaders;  // the communicator of the nodes' first ranks, which only those have
  Handle byte_type;
  int (*isend)(const void*, int, Handle, int, int, Handle, Handle*);
  int (*irecv)(void*, int, Handle, int, int, Handle, Handle*);
  int (*ibcast)(void*, int, Handle, int, Handle, Handle*);
  int (*test)(Handle*, int*, void*);
  int (*error_string)(int, char*, int*);
  pthread_mutex_t* mutex = nullptr;  // It is held during each call, if MPI needs that.
};

// A mailbox and a tag, which serve one transfer at a time. A transfer is a sequence of steps. Each
// step starts messages, and the next one runs when all of those are complete.
class Lane {
 public:
  using Step = std::function<void()>;

  Lane(const MpiLibrary& mpi, int tag) : mpi_(mpi), tag_(tag) {}

  // Returns at least this many bytes, for a transfer that has not started. They are allocated on
  // demand, so a group pays only for the calls that it makes.
  std::byte* mailbox(size_t bytes);
  void then(Step step) { steps_.push_back(std::move(step)); }

  // A message of no bytes is left out, so its receiver must know that too.
  void send(int rank, const std::byte* from, size_t bytes);
  void receive(int rank, std::byte* to, size_t bytes);
  // All leaders must start their broadcasts in the same order.
  void broadcast_to_leaders(int root_node, std::byte* data, size_t bytes);

  bool is_idle() const { return requests_.empty() && steps_.empty(); }
  // Runs the steps that are due. Returns whether anything has happened.
  bool advance(Progress& progress);

 private:
  template <class Function, class... Arguments>
  void call(Function function, Arguments... arguments) const;

  const MpiLibrary& mpi_;
  const int tag_;
  std::unique_ptr<std::byte[]> mailbox_;
  size_t mailbox_bytes_ = 0;
  std::deque<Step> steps_;
  std::deque<MpiLibrary::Handle> requests_;
};

// Several transfers are under way at once, so that one is packed or added while another is on the
// wire, and the small messages of one wait for their latency beside the large ones of another.
class Network {
 public:
  static constexpr int kLanes = 4;

  Network(const Members& members, const MpiLibrary& mpi);
  Network(const Network&) = delete;

  // Waits for the next lane, has `plan` give it its steps, and runs the first. Transfers take the
  // lanes in turns, so the ranks of a transfer must have started equally many since `drain`.
  void start(const std::function<void(Lane&)>& plan);
  size_t started() const { return started_; }
  // Waits for the first so many transfers that were started.
  void wait_for(size_t transfers);
  void drain();
  // Like `start` and `drain`, for a transfer of so many rounds whose peers may be long in coming.
  void meet(int rounds, const std::function<void(Lane&)>& plan);

  // Returns whether any transfer is still under way. MPI moves data only while it is polled.
  bool poll();

 private:
  bool advance();
  void wait_until_idle(const Lane& lane, double spin_seconds, int rounds);

  const Members& members_;
  const MpiLibrary mpi_;
  std::deque<Lane> lanes_;
  size_t started_ = 0;
};

}  // namespace rankwise
