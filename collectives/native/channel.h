// A group's native half. It opens each call, works out the shapes, and has the data carried.
#pragma once

#include <memory>
#include <mutex>

#include "call.h"
#include "hierarchy.h"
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
  // `node` joins this node's ranks, and `lane` this rank's counterparts on the other nodes.
  void attach_hierarchy(const NodeLayout&, std::shared_ptr<Channel> node,
                        std::shared_ptr<Channel> lane);
  std::shared_ptr<Progress> shared_progress() const { return fabric_->progress; }
  const TransportTable& host_table() const { return host_table_; }
  void count_refusal() { opening_.count_refusal(); }
  void check_usable() const;

 private:
  Progress& progress() const { return *fabric_->progress; }

  void allreduce(Call& call);
  void reducescatter(Call& call);
  void broadcast(Call& call);
  void allgather(Call& call);
  void allgather_one_on_host(Call& call);
  void alltoall(Call& call);
  void join(Call& call);
  void allreduce_in_stages(Call& call, const Transfer& transfer);

  // Opens the call, and returns the `own` numbers of every rank, end to end.
  Shape open_with_numbers(Call& call, const Shape& own, const std::string& objection);

  using HostMethod = void (HostCollectives::*)(const Transfer&);
  using VendorMethod = TransportTable::Method TransportTable::*;
  void carry(const Call& call, HostMethod, VendorMethod, Transfer transfer);

  std::unique_ptr<Fabric> fabric_;
  HostCollectives host_;
  Opening opening_;
  const TransportTable host_table_;
  TransportTable vendor_table_{};
  std::shared_ptr<Channel> node_, lane_;
  std::optional<Hierarchy> hierarchy_;
  std::mutex in_use_;
  std::weak_ptr<void> running_;  // from Progress::begin
  std::atomic<bool> is_closed_{false};
};

}  // namespace rankwise
