#include "core/operations.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/error.h"
#include "device/launch_order.h"
#include "device/packed_call.h"
#include "host/kernels.h"

namespace rankwise {
namespace {

size_t product(const Shape& shape, size_t first_axis) {
  size_t count = 1;
  for (size_t axis = first_axis; axis < shape.size(); ++axis) count *= shape[axis];
  return count;
}

int64_t sum(const Shape& numbers) {
  return std::accumulate(numbers.begin(), numbers.end(), int64_t{0});
}

std::string listed(const Shape& numbers) {
  std::string text;
  for (int64_t number : numbers) text += (text.empty() ? "" : ", ") + std::to_string(number);
  return text;
}

Shape with_rows(Shape shape, int64_t rows) {
  if (shape.empty()) return {rows};
  shape[0] = rows;
  return shape;
}

Shape even_splits(int64_t rows, int ranks) {
  Shape splits(ranks, rows / ranks);
  std::fill_n(splits.begin(), rows % ranks, rows / ranks + 1);
  return splits;
}

Sizes times(const Shape& rows, size_t row_length) {
  Sizes counts;
  for (int64_t count : rows) counts.push_back(count * row_length);
  return counts;
}

Buffer as_elements(const Tensor& tensor, std::byte* result) {
  return {tensor.data, result, product(tensor.shape, 0), tensor.dtype};
}

Buffer as_bytes(const Tensor& tensor, std::byte* result) {
  return {tensor.data, result, tensor.bytes(), DType::kUint8};
}

std::string_view text_of(const void* data, size_t bytes) {
  return {static_cast<const char*>(data), bytes};
}

size_t row_bytes(const Tensor& tensor) { return product(tensor.shape, 1) * tensor.element_bytes; }

enum class Results { kApart, kMayOverwriteInputs };

// Makes one buffer per input, each with a result of the same shape.
std::vector<Buffer> mirror_inputs(Call& call, Buffer (*view)(const Tensor&, std::byte*),
                                  Results results) {
  std::vector<Buffer> buffers;
  buffers.reserve(call.inputs.size());
  for (const Tensor& input : call.inputs) {
    const size_t index = buffers.size();
    buffers.push_back(view(input, results == Results::kApart ? call.allocate(index, input.shape)
                                                             : call.reuse_or_allocate(index)));
  }
  return buffers;
}

Transfer transfer_of(const Call& call, const Buffer* buffers, size_t count,
                     const size_t* send_counts = nullptr, const size_t* recv_counts = nullptr) {
  return {buffers, count, send_counts, recv_counts, call.plan.op, call.plan.root, call.stream};
}

std::string validate_not_scalar(const Tensor& tensor) {
  return tensor.shape.empty() ? "the value is a scalar, which has no rows to split. Pass a tensor "
                                "of at least one dimension."
                              : "";
}

std::string validate_splits(const Shape& splits, int64_t rows, int ranks) {
  const auto fits = [&](int64_t split) { return 0 <= split && split <= rows; };
  if (int(splits.size()) == ranks && std::all_of(splits.begin(), splits.end(), fits) &&
      sum(splits) == rows)
    return "";
  return "splits is [" + listed(splits) + "]. Pass " + std::to_string(ranks) +
         " counts, one per rank and none negative, that add up to the value's " +
         std::to_string(rows) + " rows.";
}

// What a rank tells the others about each tensor of an allgather.
struct GatheredRows {
  int64_t own, compiled_total;  // `compiled_total` is negative outside XLA.
};

GatheredRows rows_to_gather(const Call& call, size_t index) {
  return {call.inputs[index].shape[0], call.compiled_rows.empty() ? -1 : call.compiled_rows[index]};
}

// Returns each rank's number of rows. All ranks raise an error if the total differs from what any
// of them has compiled.
Shape checked_rows(const Call& call, const std::vector<GatheredRows>& by_rank) {
  Shape rows;
  for (const GatheredRows& each : by_rank) rows.push_back(each.own);
  const int64_t total = sum(rows);
  for (const GatheredRows& each : by_rank)
    if (each.compiled_total >= 0 && each.compiled_total != total)
      throw RecoverableError(Code::kInvalidArgument,
                             std::string(call.plan.title) +
                                 " inside jit_compile=True needs equally " +
                                 "many rows on every rank, and they have [" + listed(rows) +
                                 "]. Pad them, or call it outside the compiled function.");
  return rows;
}

}  // namespace

Operations::Operations(const Members& members, std::byte* window, const MpiLibrary* mpi)
    : members_(members),
      host_(members, window, mpi),
      tree_(host_),
      handshake_(host_, tree_),
      host_table_(table_of(&host_)) {}

void Operations::run(Call& call, const std::shared_ptr<void>& pending_call) {
  pending_call_ = pending_call;
  switch (call.plan.operation) {
    case Operation::kAllreduce:
      return allreduce(call);
    case Operation::kReducescatter:
      return reducescatter(call);
    case Operation::kBroadcast:
      return broadcast(call);
    case Operation::kAllgather:
      return allgather(call);
    case Operation::kAlltoall:
      return alltoall(call);
    case Operation::kBarrier:
      return handshake_.run(call);
    case Operation::kJoin:
      return join(call);
    case Operation::kPost:
      return handshake_.rider.post(call);
    case Operation::kCollect:
      if (!handshake_.rider.collect(call)) allgather(call);
      return;
  }
}

void Operations::allreduce(Call& call) {
  if (call.plan.uses_vendor() && !call.is_hierarchical() &&
      PackedCall::suits(call, vendor_->table().pack_bytes))
    return allreduce_packed(call);
  const bool is_flat_on_host = !call.is_hierarchical() && !call.plan.uses_vendor();
  const auto buffers = mirror_inputs(
      call, as_elements, is_flat_on_host ? Results::kMayOverwriteInputs : Results::kApart);
  const Transfer transfer = transfer_of(call, buffers.data(), buffers.size());
  if (call.is_hierarchical()) return allreduce_hierarchical(call, transfer);
  if (call.plan.uses_vendor()) {
    handshake_.run(call);
    return dispatch(call, &HostCollectives::allreduce, &TransportTable::allreduce, transfer);
  }
  const Packing packing(transfer, {call.plan.compression, call.plan.prescale, call.plan.postscale},
                        call.can_hold_tensors());
  if (tree_.takes(packing) && (!call.is_batch || tree_.adds_in_rank_order()))
    return handshake_.run_with_allreduce(call, packing);
  handshake_.run(call);
  host_.allreduce(packing);
}

void Operations::allreduce_packed(Call& call) {
  const PackedCall packed(call);
  handshake_.run(call);
  dispatch(call, &HostCollectives::allreduce, &TransportTable::allreduce,
           transfer_of(call, &packed.buffer(), 1));
  packed.unpack();
}

void Operations::allreduce_hierarchical(Call& call, Transfer transfer) {
  handshake_.run(call);
  if (!call.plan.uses_vendor()) {
    const bool has_windows = members_.largest_node > 1;
    if (!has_windows) return host_.allreduce(Packing(transfer, {call.plan.compression}));
    return hierarchy_->allreduce(call, transfer, host_.node_table());
  }
  Vendor& vendor = *vendor_;
  transfer.stream = vendor.usable(transfer.stream);
  std::optional<LaunchGuard> launch_guard;
  if (call.is_on_device) launch_guard.emplace(members_, tree_);
  try {
    hierarchy_->allreduce(call, transfer, vendor.table());
  } catch (const std::exception& error) {
    vendor.fail(failure_of(call.plan.title, error));
    throw;
  }
}

void Operations::join(Call& call) {
  const std::string descriptor = handshake_.wait_as_joined(call);
  copy(call.allocate(0, {int64_t(descriptor.size())}),
       reinterpret_cast<const std::byte*>(descriptor.data()), descriptor.size());
}

void Operations::broadcast(Call& call) {
  const auto buffers = mirror_inputs(call, as_bytes, Results::kApart);
  const Transfer transfer = transfer_of(call, buffers.data(), buffers.size());
  const Packing packing(transfer);
  if (call.plan.uses_vendor() || packing.all().size() > handshake_.payload_capacity()) {
    handshake_.run(call);
    if (!call.plan.uses_vendor()) return host_.broadcast(transfer, call.can_hold_tensors());
    return dispatch(call, &HostCollectives::broadcast, &TransportTable::broadcast, transfer);
  }
  std::string payload(members_.rank == call.plan.root ? packing.all().size() : 0, '\0');
  packing.pack({0, payload.size()}, reinterpret_cast<std::byte*>(payload.data()));
  handshake_.run(call, "", payload);
  packing.unpack(packing.all(), handshake_.payload(call.plan.root));
}

void Operations::reducescatter(Call& call) {
  const Tensor& input = call.inputs[0];
  const Shape stated =
      handshake_with_numbers(call, call.splits.value_or(Shape{0}), validate_not_scalar(input));
  const Shape rows = call.splits ? stated : even_splits(input.shape[0], members_.size);
  const std::string validation_error = validate_splits(rows, input.shape[0], members_.size);
  if (!validation_error.empty()) throw RecoverableError(Code::kInvalidArgument, validation_error);

  const Buffer buffer =
      as_elements(input, call.allocate(0, with_rows(input.shape, rows[members_.rank])));
  const Sizes counts = times(rows, product(input.shape, 1));
  dispatch(call, &HostCollectives::reducescatter, &TransportTable::reducescatter,
           transfer_of(call, &buffer, 1, counts.data()));
}

void Operations::allgather(Call& call) {
  const size_t tensors = call.inputs.size();
  Shape own;
  for (size_t index = 0; index < tensors; ++index) {
    if (call.inputs[index].shape.empty()) call.inputs[index].shape = {1};
    const GatheredRows rows = rows_to_gather(call, index);
    own.insert(own.end(), {rows.own, rows.compiled_total});
  }
  if (tensors == 1 && !call.plan.uses_vendor()) return allgather_one_on_host(call);
  const Shape all = handshake_with_numbers(call, own, "");

  // Every tensor is checked before the first is sent.
  std::vector<Shape> rows_by_tensor;
  for (size_t index = 0; index < tensors; ++index) {
    std::vector<GatheredRows> by_rank;
    for (size_t at = 2 * index; at < all.size(); at += own.size())
      by_rank.push_back({all[at], all[at + 1]});
    rows_by_tensor.push_back(checked_rows(call, by_rank));
  }
  for (size_t index = 0; index < tensors; ++index) {
    const Tensor& input = call.inputs[index];
    const Shape& rows = rows_by_tensor[index];
    const Buffer buffer = as_bytes(input, call.allocate(index, with_rows(input.shape, sum(rows))));
    const Sizes counts = times(rows, row_bytes(input));
    dispatch(call, &HostCollectives::allgather, &TransportTable::allgather,
             transfer_of(call, &buffer, 1, nullptr, counts.data()));
  }
}

// If every rank's rows fit into the handshake's payload, they travel there, after their count.
void Operations::allgather_one_on_host(Call& call) {
  const Tensor& input = call.inputs[0];
  const GatheredRows own = rows_to_gather(call, 0);
  const size_t room = handshake_.payload_capacity() - sizeof own;
  std::string payload(text_of(&own, sizeof own));
  if (input.bytes() <= room) payload += text_of(input.data, input.bytes());
  handshake_.run(call, "", payload);
  std::vector<GatheredRows> by_rank(members_.size);
  for (int peer = 0; peer < members_.size; ++peer)
    std::memcpy(&by_rank[peer], handshake_.payload(peer), sizeof own);
  const Shape rows = checked_rows(call, by_rank);

  const Buffer buffer = as_bytes(input, call.allocate(0, with_rows(input.shape, sum(rows))));
  const Sizes counts = times(rows, row_bytes(input));
  if (*std::max_element(counts.begin(), counts.end()) > room)
    return host_.allgather(transfer_of(call, &buffer, 1, nullptr, counts.data()));
  std::byte* to = buffer.recv;
  for (int peer = 0; peer < members_.size; to += counts[peer++])
    copy(to, handshake_.payload(peer) + sizeof own, counts[peer]);
}

void Operations::alltoall(Call& call) {
  const Tensor& input = call.inputs[0];
  const int ranks = members_.size;
  const int64_t rows = input.shape.empty() ? 0 : input.shape[0];
  const Shape sent = call.splits ? *call.splits : even_splits(rows, ranks);
  handshake_.run(
      call, input.shape.empty() ? validate_not_scalar(input) : validate_splits(sent, rows, ranks));

  Shape& received = call.received_splits = Shape(ranks);
  const Sizes one_each(ranks, 1);
  const Buffer splits{reinterpret_cast<const std::byte*>(sent.data()),
                      reinterpret_cast<std::byte*>(received.data()), sent.size(), DType::kInt64};
  host_.alltoall(transfer_of(call, &splits, 1, one_each.data(), one_each.data()));

  const Buffer buffer = as_bytes(input, call.allocate(0, with_rows(input.shape, sum(received))));
  const Sizes send_counts = times(sent, row_bytes(input));
  const Sizes recv_counts = times(received, row_bytes(input));
  dispatch(call, &HostCollectives::alltoall, &TransportTable::alltoall,
           transfer_of(call, &buffer, 1, send_counts.data(), recv_counts.data()));
}

void Operations::dispatch(const Call& call, HostMethod host_method, Vendor::Method vendor_method,
                          const Transfer& transfer) {
  if (!call.plan.uses_vendor()) return (host_.*host_method)(transfer);
  std::optional<LaunchGuard> launch_guard;
  if (call.is_on_device) launch_guard.emplace(members_, tree_);
  vendor_->dispatch(vendor_method, call, transfer, pending_call_.lock());
}

Shape Operations::handshake_with_numbers(Call& call, const Shape& own,
                                         const std::string& validation_error) {
  const size_t bytes = own.size() * sizeof(int64_t);
  Shape all(own.size() * members_.size);
  if (bytes > handshake_.payload_capacity()) {
    handshake_.run(call, validation_error);
    host_.gather(own.data(), bytes, all.data());
    return all;
  }
  handshake_.run(call, validation_error, text_of(own.data(), bytes));
  for (int peer = 0; peer < members_.size; ++peer)
    std::memcpy(&all[peer * own.size()], handshake_.payload(peer), bytes);
  return all;
}

}  // namespace rankwise
