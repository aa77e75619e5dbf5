// The native communicator of a group. It runs one call at a time, until it is closed or has failed.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>

#include "core/operations.h"

namespace rankwise {

class Channel {
 public:
  // Plans refer to channels by number, so that a graph which outlives its group fails cleanly.
  static uint64_t add(const Membership& membership, std::byte* window, const MpiLibrary* mpi);
  static std::shared_ptr<Channel> find(uint64_t id);
  // Closes the channel. Returns whether a call had failed half-way, which leaves the ranks out of
  // step for good.
  static bool close(uint64_t id);

  Channel(const Membership& membership, std::byte* window, const MpiLibrary* mpi)
      : members_(membership), operations_(members_, window, mpi) {}

  // Runs a call. Any error fails the group, unless it is a RecoverableError or the call was skipped
  // before it communicated.
  void run(Call& call);
  void check_usable() const;
  // Makes `stream` wait for the transfers that have been started. Returns false if it cannot.
  bool queue_wait(const Plan& plan, void* stream);
  // Like `queue_wait`, but the host waits if the stream cannot.
  void finish(const Plan& plan, void* stream);

  void attach_hierarchy(const NodeLayout& layout) { operations_.attach_hierarchy(layout); }
  void attach_vendor(const TransportTable& table, bool is_self_test) {
    operations_.attach_vendor(table, is_self_test);
  }
  const Vendor* vendor() const { return operations_.vendor(); }
  const TransportTable& host_table() const { return operations_.host_table(); }
  void count_skipped_call() { operations_.handshake().count_skipped_call(); }
  bool has_left_out_calls() { return operations_.handshake().has_left_out_calls(); }
  Steps& steps() { return operations_.handshake().steps; }
  std::shared_ptr<Progress> shared_progress() const { return members_.progress; }

 private:
  Progress& progress() const { return *members_.progress; }

  const Members members_;
  Operations operations_;
  std::shared_ptr<void>
      abandoned_;  // the tensors of a call that broke off, which MPI may still use
  std::mutex in_use_;
  std::atomic<bool> is_closed_{false};
};

}  // namespace rankwise
