// A call whose tensors are those of a running TensorFlow kernel.
#pragma once

#include "call.h"
#include "tensorflow_api.h"

namespace rankwise {

using OwnedTensor = std::shared_ptr<tf::Tensor>;

OwnedTensor input_of(tf::Context* context, int index, const tf::OwnedStatus& status);
Plan plan_of(tf::Context* context, const tf::OwnedStatus& status);

class OpCall final : public Call {
 public:
  // `is_full` says which of the two ops in `tensorflow_op.cc` is running.
  OpCall(tf::Context* context, bool is_full, bool on_device, const tf::OwnedStatus& status);

  std::byte* allocate(size_t index, const Shape& shape) override;
  void return_numbers();

 private:
  std::byte* fresh_output(int index, DType dtype, const Shape& shape, size_t bytes);
  std::byte* pooled_output(int index, DType dtype, const Shape& shape, size_t bytes);
  std::byte* address_of(OwnedTensor tensor);

  tf::Context* const context_;
  const tf::OwnedStatus& status_;
  std::shared_ptr<std::vector<OwnedTensor>> held_;
};

}  // namespace rankwise
