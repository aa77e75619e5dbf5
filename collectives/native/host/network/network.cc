#include "host/network/network.h"

#include <algorithm>
#include <thread>

#include "base/error.h"
#include "host/wait.h"

namespace rankwise {
namespace {

// In a transfer all peers are present, and a nap would delay each of its rounds. So a wait sleeps
// only once no message has completed for this long: on a slow link, or when a peer has stalled.
constexpr double kTransferSpinSeconds = 5e-3;
constexpr double kLongestNapSeconds = 1e-3;

template <class Function, class... Arguments>
int call_locked(const MpiLibrary& mpi, Function function, Arguments... arguments) {
  if (mpi.mutex) pthread_mutex_lock(mpi.mutex);
  const int result = function(arguments...);
  if (mpi.mutex) pthread_mutex_unlock(mpi.mutex);
  return result;
}

}  // namespace

template <class Function, class... Arguments>
void Lane::call(Function function, Arguments... arguments) const {
  const int result = call_locked(mpi_, function, arguments...);
  if (result == 0) return;
  char reason[2048] = "";  // longer than any library's MPI_MAX_ERROR_STRING
  int length = 0;
  call_locked(mpi_, mpi_.error_string, result, reason, &length);
  throw Error(Code::kInternal, std::string("MPI failed: ") + reason);
}

std::byte* Lane::mailbox(size_t bytes) {
  if (bytes > mailbox_bytes_) {
    mailbox_.reset(new std::byte[bytes]);
    mailbox_bytes_ = bytes;
  }
  return mailbox_.get();
}

void Lane::send(int rank, const std::byte* from, size_t bytes) {
  if (bytes == 0) return;
  call(mpi_.isend, from, int(bytes), mpi_.byte_type, rank, tag_, mpi_.communicator,
       &requests_.emplace_back());
}

void Lane::receive(int rank, std::byte* to, size_t bytes) {
  if (bytes == 0) return;
  call(mpi_.irecv, to, int(bytes), mpi_.byte_type, rank, tag_, mpi_.communicator,
       &requests_.emplace_back());
}

void Lane::broadcast_to_leaders(int root_node, std::byte* data, size_t bytes) {
  call(mpi_.ibcast, data, int(bytes), mpi_.byte_type, root_node, mpi_.leaders,
       &requests_.emplace_back());
}

bool Lane::advance(Progress& progress) {
  uint64_t status[8];  // larger than any library's MPI_Status
  bool has_moved = false;
  for (; !is_idle(); has_moved = true) {
    if (requests_.empty()) {
      progress.throw_if_failed();  // The steps of a call that has failed refer to its tensors.
      steps_.front()();
      steps_.pop_front();
    } else {
      int is_done = 0;
      call(mpi_.test, &requests_.front(), &is_done, status);
      if (!is_done) break;
      requests_.pop_front();
    }
    progress.count_step();
  }
  return has_moved;
}

Network::Network(const Members& members, const MpiLibrary& mpi) : members_(members), mpi_(mpi) {
  for (int tag = 0; tag < kLanes; ++tag) lanes_.emplace_back(mpi_, tag);
}

void Network::start(const std::function<void(Lane&)>& plan) {
  Lane& lane = lanes_[started_++ % kLanes];
  wait_until_idle(lane, kTransferSpinSeconds, 1);
  plan(lane);
  lane.advance(*members_.progress);
}

// A transfer whose lane has been taken again is complete.
void Network::wait_for(size_t transfers) {
  for (size_t index = started_ - std::min<size_t>(started_, kLanes); index < transfers; ++index)
    wait_until_idle(lanes_[index % kLanes], kTransferSpinSeconds, 1);
}

void Network::drain() {
  wait_for(started_);
  started_ = 0;
}

void Network::meet(int rounds, const std::function<void(Lane&)>& plan) {
  start(plan);
  wait_until_idle(lanes_.front(), Wait::kSpinSeconds, rounds);
  drain();
}

bool Network::poll() {
  advance();
  return !std::all_of(lanes_.begin(), lanes_.end(), std::mem_fn(&Lane::is_idle));
}

// The oldest transfer goes first.
bool Network::advance() {
  bool has_moved = false;
  for (int turn = 0; turn < kLanes; ++turn)
    has_moved |= lanes_[(started_ + turn) % kLanes].advance(*members_.progress);
  return has_moved;
}

// This polls, because MPI_Wait burns a core and cannot be interrupted. A late peer's message wakes
// the ranks round by round, so the naps of all rounds together are a small part of the time waited.
void Network::wait_until_idle(const Lane& lane, double spin_seconds, int rounds) {
  for (Wait wait(members_, spin_seconds); !lane.is_idle();) {
    if (advance()) wait.restart();
    else if (!wait.spin())
      std::this_thread::sleep_for(std::chrono::duration<double>(
          std::min(wait.seconds() / 64 / rounds, kLongestNapSeconds)));
  }
}

}  // namespace rankwise
