// The operations. Each runs the handshake, works out the shapes, and dispatches the data to a
// transport.
#pragma once

#include <memory>
#include <optional>

#include "base/call.h"
#include "core/handshake.h"
#include "device/vendor.h"
#include "host/hierarchy.h"
#include "host/host_collectives.h"

namespace rankwise {

class Operations {
 public:
  Operations(const Members& members, std::byte* window, const MpiLibrary* mpi);

  // Only one call may run at a time. A transfer that outlasts the call keeps `pending_call` alive.
  void run(Call& call, const std::shared_ptr<void>& pending_call);

  // In a group with hierarchical calls on a vendor's transport, that connects only this node.
  void attach_vendor(const TransportTable& table, bool is_self_test) {
    vendor_ = Vendor::attach(table, members_.progress, is_self_test);
  }
  void attach_hierarchy(const NodeLayout& layout) { hierarchy_.emplace(layout, host_); }
  const TransportTable& host_table() const { return host_table_; }
  Vendor* vendor() const { return vendor_.get(); }
  Handshake& handshake() { return handshake_; }

 private:
  void allreduce(Call& call);
  void allreduce_packed(Call& call);
  void allreduce_hierarchical(Call& call, Transfer transfer);
  void join(Call& call);
  void broadcast(Call& call);
  void reducescatter(Call& call);
  void allgather(Call& call);
  void allgather_one_on_host(Call& call);
  void alltoall(Call& call);

  using HostMethod = void (HostCollectives::*)(const Transfer&);
  void dispatch(const Call& call, HostMethod, Vendor::Method, const Transfer& transfer);

  // Runs the handshake, and returns the `own` numbers of every rank, concatenated in rank order.
  Shape handshake_with_numbers(Call& call, const Shape& own, const std::string& validation_error);

  const Members& members_;
  HostCollectives host_;
  CombiningTree tree_;
  Handshake handshake_;
  const TransportTable host_table_;
  std::shared_ptr<Vendor> vendor_;
  std::optional<Hierarchy> hierarchy_;
  std::weak_ptr<void> pending_call_;
};

}  // namespace rankwise
