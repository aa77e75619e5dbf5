// The TensorFlow ops. The plan is an input and not an attribute, because eager TensorFlow keeps a
// kernel for every set of attributes that it has seen: a new name or scale each step would leak.
#include <algorithm>

#include "channel.h"
#include "pool.h"
#include "tensorflow_api.h"

namespace rankwise {
namespace {

using tf::api;

// The plain op serves eager calls that need nothing else, and is quicker to dispatch. The full
// one also takes splits (a scalar for none) and `gradient_of` after the plan, and returns the
// received splits and the call's number after the results.
constexpr const char* op_name(bool is_full) {
  return is_full ? "RankwiseCollective" : "RankwisePlainCollective";
}

struct DeleteTensor {
  void operator()(tf::Tensor* tensor) const { api().DeleteTensor(tensor); }
};
using OwnedTensor = std::unique_ptr<tf::Tensor, DeleteTensor>;

// The context keeps inputs and outputs alive until the kernel is done, so addresses outlive the
// handles that they are read through.
OwnedTensor input_of(tf::Context* context, int index, const tf::OwnedStatus& status) {
  tf::Tensor* tensor = nullptr;
  api().GetInput(context, index, &tensor, status);
  status.check();
  return OwnedTensor(tensor);
}

Plan plan_of(tf::Context* context, const tf::OwnedStatus& status) {
  const OwnedTensor tensor = input_of(context, 0, status);
  return Plan(api().TensorData(tensor.get()), api().TensorByteSize(tensor.get()));
}

Shape numbers_in(const OwnedTensor& tensor) {
  const auto* first = reinterpret_cast<const int64_t*>(api().TensorData(tensor.get()));
  return {first, first + api().TensorByteSize(tensor.get()) / sizeof(int64_t)};
}

class OpCall final : public Call {
 public:
  OpCall(tf::Context* context, bool is_full, const tf::OwnedStatus& status)
      : Call(plan_of(context, status)), context_(context), status_(status) {
    if (is_full) {
      const OwnedTensor given = input_of(context, 1, status);
      if (api().NumDims(given.get())) splits = numbers_in(given);
      gradient_of = numbers_in(input_of(context, 2, status)).at(0);
    }
    const int count = api().NumInputs(context);
    inputs.reserve(count);
    for (int index = is_full ? 3 : 1; index < count; ++index) {
      const OwnedTensor tensor = input_of(context, index, status);
      Shape shape(api().NumDims(tensor.get()));
      for (size_t axis = 0; axis < shape.size(); ++axis)
        shape[axis] = api().Dim(tensor.get(), axis);
      const DType dtype = api().TensorType(tensor.get());
      inputs.push_back(
          {dtype, api().DataTypeSize(dtype), std::move(shape), api().TensorData(tensor.get())});
    }
  }

  std::byte* allocate(size_t index, const Shape& shape) override {
    size_t bytes = inputs[index].element_bytes;
    for (int64_t length : shape) bytes *= length;
    return bytes < pool::kSmallestBytes ? fresh_output(index, inputs[index].dtype, shape, bytes)
                                        : pooled_output(index, inputs[index].dtype, shape, bytes);
  }

  void return_numbers() {
    const auto put = [&](int index, const Shape& shape, const Shape& numbers) {
      std::byte* to = fresh_output(index, DType::kInt64, shape, numbers.size() * sizeof(int64_t));
      std::copy(numbers.begin(), numbers.end(), reinterpret_cast<int64_t*>(to));
    };
    put(inputs.size(), {int64_t(received_splits.size())}, received_splits);
    put(inputs.size() + 1, {}, {number});
  }

 private:
  std::byte* fresh_output(int index, DType dtype, const Shape& shape, size_t bytes) {
    const OwnedTensor tensor(
        api().AllocateOutput(context_, index, dtype, shape.data(), shape.size(), bytes, status_));
    status_.check();
    return api().TensorData(tensor.get());
  }

  std::byte* pooled_output(int index, DType dtype, const Shape& shape, size_t bytes) {
    const auto give_back = [](void* block, size_t bytes, void*) {
      pool::give_back(static_cast<std::byte*>(block), bytes);
    };
    const OwnedTensor tensor(api().NewTensor(dtype, shape.data(), shape.size(), pool::take(bytes),
                                             bytes, give_back, nullptr));
    api().SetOutput(context_, index, tensor.get(), status_);
    status_.check();
    return api().TensorData(tensor.get());
  }

  tf::Context* const context_;
  const tf::OwnedStatus& status_;
};

template <bool kIsFull>
void compute(void*, tf::Context* context) {
  const tf::OwnedStatus status;
  try {
    OpCall call(context, kIsFull, status);
    Channel::find(call.plan.channel)->run(call);
    if (kIsFull) call.return_numbers();
  } catch (const std::exception& failure) {
    const auto* error = dynamic_cast<const Error*>(&failure);
    api().SetStatus(status, error ? error->code : Code::kInternal, failure.what());
    api().OpKernelContext_Failure(context, status);
  }
}

template <bool kIsFull>
void register_op() {
  const char* name = op_name(kIsFull);
  const tf::OwnedStatus status;
  tf::OpBuilder* op = api().NewOpDefinitionBuilder(name);
  api().OpDefinitionBuilderAddAttr(op, "T: list(type) >= 0");
  api().OpDefinitionBuilderAddInput(op, "plan: uint8");
  if (kIsFull) api().OpDefinitionBuilderAddInput(op, "splits: int64");
  if (kIsFull) api().OpDefinitionBuilderAddInput(op, "gradient_of: int64");
  api().OpDefinitionBuilderAddInput(op, "values: T");
  api().OpDefinitionBuilderAddOutput(op, "results: T");
  if (kIsFull) api().OpDefinitionBuilderAddOutput(op, "received_splits: int64");
  if (kIsFull) api().OpDefinitionBuilderAddOutput(op, "number: int64");
  api().OpDefinitionBuilderSetIsStateful(op, true);
  // Python knows the operation, and sets the static shapes.
  api().OpDefinitionBuilderSetShapeInferenceFunction(op,
                                                     api().ShapeInferenceContextSetUnknownShape);
  api().RegisterOpDefinition(op, status);
  status.check();

  api().RegisterKernelBuilder(
      name, api().NewKernelBuilder(name, "CPU", nullptr, compute<kIsFull>, nullptr), status);
  status.check();
}

}  // namespace

// Call once, after importing TensorFlow.
RANKWISE_EXPORT int rankwise_register_ops(char* error) {
  return catch_into(error, [] {
    register_op<false>();
    register_op<true>();
  });
}

}  // namespace rankwise
