// A call whose tensors are those of a running TensorFlow kernel.
#pragma once

#include <mutex>
#include <unordered_set>

#include "base/call.h"
#include "tensorflow/c_api.h"

namespace rankwise {

using OwnedTensor = std::shared_ptr<tf::Tensor>;

OwnedTensor input_of(tf::Context* context, int index, const tf::OwnedStatus& status);
Plan plan_of(tf::Context* context, const tf::OwnedStatus& status);
Shape numbers_in(const OwnedTensor& tensor);

template <class Body>
void report_failure(tf::Context* context, Body body) {
  const tf::OwnedStatus status;
  try {
    body(status);
  } catch (const std::exception& failure) {
    tf::api().SetStatus(status, code_of(failure), failure.what());
    tf::api().OpKernelContext_Failure(context, status);
  }
}

// Remembers which inputs of an op TensorFlow would not let it overwrite. When TensorFlow declines,
// it allocates an output that is not from our pool, so the op does not ask about that input again.
class SharedInputs {
 public:
  bool contains(size_t index) const;
  void add(size_t index);

 private:
  mutable std::mutex mutex_;
  std::unordered_set<size_t> indices_;
};

class OpCall final : public Call {
 public:
  // `is_full` says whether the op has the inputs and outputs of kFullOp in `tensorflow/ops.cc`.
  // If there are `places`, they say which of the op's values are the call's inputs, and in which
  // order. The other values are padding, and pass through.
  OpCall(tf::Context* context, bool is_full, bool on_device, const tf::OwnedStatus& status,
         SharedInputs* shared_inputs = nullptr, Shape places = {});

  std::byte* allocate(size_t index, const Shape& shape) override;
  std::byte* reuse_or_allocate(size_t index) override;
  bool adopt_result(size_t index, std::shared_ptr<std::byte> memory) override;
  bool can_hold_tensors() const override { return true; }
  std::shared_ptr<void> hold_tensors() override;
  void return_numbers();

 private:
  int place_of(size_t index) const { return places_.empty() ? index : places_[index]; }
  void pass_padding(int values);
  std::byte* fresh_output(int index, DType dtype, const Shape& shape, size_t bytes);
  std::byte* pooled_output(int index, DType dtype, const Shape& shape, size_t bytes);
  std::byte* address_of(OwnedTensor tensor);

  tf::Context* const context_;
  const tf::OwnedStatus& status_;
  const int first_value_;  // the index of the first tensor of data among the op's inputs
  SharedInputs* const shared_inputs_;
  const Shape places_;
  const std::shared_ptr<std::vector<OwnedTensor>> held_ =
      std::make_shared<std::vector<OwnedTensor>>();
};

}  // namespace rankwise
