// A call whose tensors are those of a running TensorFlow kernel.
#pragma once

#include <functional>

#include "call.h"
#include "tensorflow_api.h"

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

// Ends an asynchronous kernel, from any thread and after its compute function has returned.
std::function<void()> callable_later(tf::Done* done);

class OpCall final : public Call {
 public:
  // `is_full` says whether the op has the inputs and outputs of the full one in `tensorflow_op.cc`.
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
