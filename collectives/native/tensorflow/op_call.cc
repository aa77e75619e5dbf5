#include "tensorflow/op_call.h"

#include <algorithm>

#include "host/pool.h"
#include "tensorflow/device_stream.h"

namespace rankwise {
namespace {

using tf::api;

OwnedTensor own(tf::Tensor* tensor) { return {tensor, api().DeleteTensor}; }

}  // namespace

OwnedTensor input_of(tf::Context* context, int index, const tf::OwnedStatus& status) {
  tf::Tensor* tensor = nullptr;
  api().GetInput(context, index, &tensor, status);
  status.check();
  return own(tensor);
}

Shape numbers_in(const OwnedTensor& tensor) {
  const auto* first = reinterpret_cast<const int64_t*>(api().TensorData(tensor.get()));
  return {first, first + api().TensorByteSize(tensor.get()) / sizeof(int64_t)};
}

Plan plan_of(tf::Context* context, const tf::OwnedStatus& status) {
  const OwnedTensor tensor = input_of(context, 0, status);
  return Plan(api().TensorData(tensor.get()), api().TensorByteSize(tensor.get()));
}

bool SharedInputs::contains(size_t index) const {
  const std::lock_guard lock(mutex_);
  return indices_.count(index);
}

void SharedInputs::add(size_t index) {
  const std::lock_guard lock(mutex_);
  indices_.insert(index);
}

OpCall::OpCall(tf::Context* context, bool is_full, bool on_device, const tf::OwnedStatus& status,
               SharedInputs* shared_inputs, Shape places)
    : Call(plan_of(context, status)),
      context_(context),
      status_(status),
      first_value_(is_full ? 3 : 1),
      shared_inputs_(shared_inputs),
      places_(std::move(places)) {
  is_on_device = on_device;
  if (on_device) {
    stream = stream_of(context);
    wait_mode = is_full ? WaitMode::kFinish : WaitMode::kStream;
    if (is_full) keep_alive = held_;
  }
  if (is_full) {
    const OwnedTensor given = input_of(context, 1, status);
    if (api().NumDims(given.get())) splits = numbers_in(given);
  }
  const int values = api().NumInputs(context) - first_value_;
  if (!places_.empty()) pass_padding(values);
  const size_t count = places_.empty() ? values : places_.size();
  inputs.reserve(count);
  for (size_t index = 0; index < count; ++index) {
    const OwnedTensor tensor = input_of(context, first_value_ + place_of(index), status);
    Shape shape(api().NumDims(tensor.get()));
    for (size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = api().Dim(tensor.get(), axis);
    const DType dtype = api().TensorType(tensor.get());
    inputs.push_back(
        {dtype, api().DataTypeSize(dtype), std::move(shape), api().TensorData(tensor.get())});
    // Holding an input keeps it from being overwritten, so that waits until it is needed.
    if (keep_alive) held_->push_back(tensor);
  }
}

void OpCall::pass_padding(int values) {
  std::vector<bool> is_real(values);
  for (int64_t place : places_) is_real.at(place) = true;
  for (int place = 0; place < values; ++place) {
    if (is_real[place]) continue;
    api().SetOutput(context_, place, input_of(context_, first_value_ + place, status_).get(),
                    status_);
    status_.check();
  }
}

std::byte* OpCall::allocate(size_t index, const Shape& shape) {
  size_t bytes = inputs[index].element_bytes;
  for (int64_t length : shape) bytes *= length;
  return is_on_device || bytes < pool::kSmallestBytes
             ? fresh_output(place_of(index), inputs[index].dtype, shape, bytes)
             : pooled_output(place_of(index), inputs[index].dtype, shape, bytes);
}

// Only a graph's inputs may be overwritten. An eager call's inputs belong to the script.
std::byte* OpCall::reuse_or_allocate(size_t index) {
  const Shape& shape = inputs[index].shape;
  if (!shared_inputs_ || !plan.is_traced() || shared_inputs_->contains(index))
    return allocate(index, shape);
  const int candidate = first_value_ + place_of(index);
  int forwarded = -1;
  tf::Tensor* tensor = api().ForwardInputOrAllocateOutput(
      context_, &candidate, 1, place_of(index), shape.data(), shape.size(), &forwarded, status_);
  status_.check();
  if (forwarded < 0) shared_inputs_->add(index);
  return address_of(own(tensor));
}

bool OpCall::adopt_result(size_t index, std::shared_ptr<std::byte> memory) {
  using Owner = std::shared_ptr<std::byte>;
  const auto release = [](void*, size_t, void* owner) { delete static_cast<Owner*>(owner); };
  const Tensor& input = inputs[index];
  const OwnedTensor tensor =
      own(api().NewTensor(input.dtype, input.shape.data(), input.shape.size(), memory.get(),
                          input.bytes(), release, new Owner(memory)));
  if (api().TensorData(tensor.get()) != memory.get()) return false;  // TensorFlow has realigned it.
  api().SetOutput(context_, place_of(index), tensor.get(), status_);
  status_.check();
  return true;
}

std::shared_ptr<void> OpCall::hold_tensors() {
  for (size_t index = 0; index < inputs.size(); ++index)
    held_->push_back(input_of(context_, first_value_ + place_of(index), status_));
  return held_;
}

void OpCall::return_numbers() {
  const auto put = [&](int index, const Shape& shape, const Shape& numbers) {
    std::byte* to = fresh_output(index, DType::kInt64, shape, numbers.size() * sizeof(int64_t));
    std::copy(numbers.begin(), numbers.end(), reinterpret_cast<int64_t*>(to));
  };
  const int values = api().NumInputs(context_) - first_value_;
  put(values, {int64_t(received_splits.size())}, received_splits);
  put(values + 1, {}, {number});
}

std::byte* OpCall::fresh_output(int index, DType dtype, const Shape& shape, size_t bytes) {
  tf::Tensor* tensor =
      api().AllocateOutput(context_, index, dtype, shape.data(), shape.size(), bytes, status_);
  status_.check();
  return address_of(own(tensor));
}

std::byte* OpCall::pooled_output(int index, DType dtype, const Shape& shape, size_t bytes) {
  const auto give_back = [](void* block, size_t bytes, void*) {
    pool::give_back(static_cast<std::byte*>(block), bytes);
  };
  const OwnedTensor tensor = own(api().NewTensor(dtype, shape.data(), shape.size(),
                                                 pool::take(bytes), bytes, give_back, nullptr));
  api().SetOutput(context_, index, tensor.get(), status_);
  status_.check();
  return address_of(tensor);
}

// The context keeps its tensors alive while the kernel runs. They are held for a transfer that
// outlasts the kernel.
std::byte* OpCall::address_of(OwnedTensor tensor) {
  held_->push_back(tensor);
  return api().TensorData(tensor.get());
}

}  // namespace rankwise
