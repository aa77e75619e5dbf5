// A group's native half. It opens each call, works out the shapes, and has the data carried.
#pragma once

#include <memory>
#include <mutex>

#include "call.h"
#include "host_collectives.h"
#include "opening.h"

namespace rankwise {

class Channel {
 public:
  // Plans name channels by number, so that a graph which outlives its group fails cleanly.
  static uint64_t add(std::unique_ptr<Fabric> fabric);
  static std::shared_ptr<Channel> find(uint64_t id);
  // Returns whether a call failed half-way, which leaves the ranks out of step for good.
  static bool close(uint64_t id);

  explicit Channel(std::unique_ptr<Fabric> fabric);

  void run(Call& call);

  void attach_vendor(const TransportTable& table) { vendor_table_ = table; }
  const TransportTable& host_table() const { return host_table_; }
  void count_refusal() { opening_.count_refusal(); }
  void check_usable() const;

 private:
  void allreduce(Call& call);
  void reducescatter(Call& call);
  void broadcast(Call& call);
  void allgather(Call& call);
  void alltoall(Call& call);

  // Opens the call, and returns the `own` numbers of every rank, end to end.
  Shape open_with_numbers(Call& call, const Shape& own, const std::string& objection);

  using HostMethod = void (HostCollectives::*)(const Transfer&);
  using VendorMethod = TransportTable::Method TransportTable::*;
  void carry(const Call& call, HostMethod, VendorMethod, Transfer transfer);
  void mark_broken(const std::string& reason);

  std::unique_ptr<Fabric> fabric_;
  HostCollectives host_;
  Opening opening_;
  const TransportTable host_table_;
  TransportTable vendor_table_{};
  std::mutex in_use_;
  mutable std::mutex state_mutex_;  // for the two below
  std::atomic<bool> is_broken_{false};
  std::string unusable_because_;
};

}  // namespace rankwise
