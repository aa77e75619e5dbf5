// One collective call as the core sees it: Python's plan, and the tensors of whoever runs it.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "rankwise_transport.h"

namespace rankwise {

enum class Operation : int32_t {
  kAllreduce,
  kReducescatter,
  kBroadcast,
  kAllgather,
  kAlltoall,
  kBarrier,
  kJoin,
  kPost,  // This and the next are the halves of an allgather that rides with another call.
  kCollect,
};

enum class TransportKind : int32_t { kHostCollectives, kVendorOnHost, kVendorOnDevice };

// Who waits for a transfer on a device. If the transport cannot make a stream wait, the host waits
// instead.
enum class WaitMode {
  kHost,    // The host waits before the call returns.
  kStream,  // The call's own stream waits, so the host goes on at once.
  kFinish,  // Nothing waits until `Channel::finish` is called, so the stream goes on too.
};

// The fixed-size part of a plan, as `collectives/planning/plans.py` packs it.
struct PlanHeader {
  uint64_t channel;
  uint64_t signature;  // a hash of all that the ranks must agree on, except for the shapes
  double prescale, postscale;
  double timeout_seconds;   // A negative value means the group's own timeout.
  uint64_t hierarchy_from;  // An allreduce of at least this many bytes is hierarchical.
  Operation operation;
  ReduceOp op;
  DType compression;
  int32_t root;  // a rank within the group
  TransportKind transport;
  int32_t brings_identity;  // whether a rank that has joined brings the op's identity to a call
  int32_t title_bytes, fields_bytes, labels_bytes, source_bytes;
};

// What Python has decided about a call. The texts that follow the header are only for messages.
struct Plan : PlanHeader {
  Plan(const std::byte* bytes, size_t size);

  bool uses_vendor() const { return transport != TransportKind::kHostCollectives; }
  bool is_traced() const { return !source.empty(); }

  std::string_view title;   // for example "allreduce 'loss'"
  std::string_view fields;  // what the signature hashes, as lines of key, tab and value
  std::string_view labels;  // a line per tensor, with the name that the script would give it
  std::string_view source;  // the script's line where a tf.function's call was traced
};

using Shape = std::vector<int64_t>;

struct Tensor {
  DType dtype;  // An operation that only moves data may have any of TensorFlow's dtypes.
  size_t element_bytes;
  Shape shape;
  const std::byte* data;

  size_t bytes() const {
    size_t total = element_bytes;
    for (int64_t length : shape) total *= length;
    return total;
  }
};

class Call {
 public:
  explicit Call(const Plan& plan) : plan(plan) {}
  virtual ~Call() = default;

  // Returns memory for the result that corresponds to `inputs[index]`, with that input's dtype.
  virtual std::byte* allocate(size_t index, const Shape& shape) = 0;
  // Returns memory for a result shaped like `inputs[index]`. That may be the input's own memory, if
  // nothing else will read it.
  virtual std::byte* reuse_or_allocate(size_t index) {
    return allocate(index, inputs[index].shape);
  }
  // Makes this host memory the result for `inputs[index]`. Returns false if the caller cannot.
  virtual bool adopt_result(size_t /*index*/, std::shared_ptr<std::byte>) { return false; }
  // Whether `hold_tensors` works. MPI may then read and write them directly.
  virtual bool can_hold_tensors() const { return false; }
  // Returns what keeps the inputs and results alive, after the call has broken off.
  virtual std::shared_ptr<void> hold_tensors() { return nullptr; }

  size_t input_bytes() const {
    size_t total = 0;
    for (const Tensor& input : inputs) total += input.bytes();
    return total;
  }
  bool is_hierarchical() const { return input_bytes() >= plan.hierarchy_from; }
  // Whether TensorFlow runs this call on a device where its transport cannot reach the tensors.
  bool is_misplaced() const {
    return is_on_device != (plan.transport == TransportKind::kVendorOnDevice);
  }

  const Plan plan;
  std::vector<Tensor> inputs;
  // For alltoall, the rows to send to each rank. For reducescatter, a single number: the rows that
  // this rank keeps.
  std::optional<Shape> splits;
  Shape received_splits;
  // For an allgather under XLA, the rows of each result. XLA fixes them before the peers' rows are
  // known.
  Shape compiled_rows;
  // Whether chance has decided which tensors this call holds, so its size must not affect their
  // bits.
  bool is_batch = false;
  std::string caller;
  bool is_on_device = false;
  void* stream = nullptr;
  WaitMode wait_mode = WaitMode::kHost;
  // This keeps the tensors alive until the transfer is complete or the stream waits for it.
  std::shared_ptr<void> keep_alive;
  // Calls are numbered from 1 in each group. A gradient's call holds the number of its forward
  // call, because ranks whose graphs differ may reach their gradients in different orders.
  int64_t number = 0, gradient_of = 0;
};

}  // namespace rankwise
