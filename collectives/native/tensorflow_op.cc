// The TensorFlow ops. The plan is an input and not an attribute, because eager TensorFlow keeps a
// kernel for every set of attributes that it has seen: a new name or scale each step would leak.
#include <pthread.h>

#include <functional>

#include "channel.h"
#include "op_call.h"
#include "waiter.h"

namespace rankwise {
namespace {

using tf::api;
using Names = std::vector<const char*>;

// Serves eager calls that need nothing else, and is quicker to dispatch.
constexpr char kPlainOp[] = "RankwisePlainCollective";
// Also takes splits (a scalar for none) and `gradient_of`, and returns the received splits and the
// call's number. On a device it only starts the transfer, so that computation can go on.
constexpr char kFullOp[] = "RankwiseCollective";
// Passes the results of a full op on a device through, once they are complete.
constexpr char kFinishOp[] = "RankwiseFinish";

template <class Body>
void report_failure(tf::Context* context, Body body) {
  const tf::OwnedStatus status;
  try {
    body(status);
  } catch (const std::exception& failure) {
    api().SetStatus(status, code_of(failure), failure.what());
    api().OpKernelContext_Failure(context, status);
  }
}

template <bool kIsFull, bool kOnDevice>
void compute(void*, tf::Context* context) {
  report_failure(context, [&](const tf::OwnedStatus& status) {
    OpCall call(context, kIsFull, kOnDevice, status);
    Channel::find(call.plan.channel)->run(call);
    if (kIsFull) call.return_numbers();
  });
}

bool is_on_this_stack(const void* address) {
  thread_local const auto stack = [] {
    pthread_attr_t attributes;
    std::pair<void*, size_t> bounds;
    pthread_getattr_np(pthread_self(), &attributes);
    pthread_attr_getstack(&attributes, &bounds.first, &bounds.second);
    pthread_attr_destroy(&attributes);
    return bounds;
  }();
  return uintptr_t(address) - uintptr_t(stack.first) < stack.second;
}

// TensorFlow 2.15 hands over the address of a std::function on its stack, which dies with `finish`.
std::function<void()> callable_later(tf::Done* done) {
  if (is_on_this_stack(done)) return *reinterpret_cast<std::function<void()>*>(done);
  return [done] { api().RunAsyncOpKernelDoneCallback(done); };
}

// Asynchronous, because a device's kernels share one host thread, which must go on launching.
void finish(void*, tf::Context* context, tf::Done* done) {
  waiter::add([context, resume = callable_later(done)] {
    report_failure(context, [&](const tf::OwnedStatus& status) {
      Channel::find(plan_of(context, status).channel)->check_usable();
      for (int index = 1; index < api().NumInputs(context); ++index) {
        api().SetOutput(context, index - 1, input_of(context, index, status).get(), status);
        status.check();
      }
    });
    resume();
  });
}

void register_op(const char* name, const Names& more_inputs, const Names& more_outputs) {
  tf::OpBuilder* op = api().NewOpDefinitionBuilder(name);
  api().OpDefinitionBuilderAddAttr(op, "T: list(type) >= 0");
  api().OpDefinitionBuilderAddInput(op, "plan: uint8");
  for (const char* input : more_inputs) api().OpDefinitionBuilderAddInput(op, input);
  api().OpDefinitionBuilderAddInput(op, "values: T");
  api().OpDefinitionBuilderAddOutput(op, "results: T");
  for (const char* output : more_outputs) api().OpDefinitionBuilderAddOutput(op, output);
  // TensorFlow would make the next collective wait for a stateful finish.
  api().OpDefinitionBuilderSetIsStateful(op, name != kFinishOp);
  // Python knows the operation, and sets the static shapes.
  api().OpDefinitionBuilderSetShapeInferenceFunction(op,
                                                     api().ShapeInferenceContextSetUnknownShape);
  const tf::OwnedStatus status;
  api().RegisterOpDefinition(op, status);
  status.check();
}

template <bool kOnDevice>
void register_kernels(const char* device_type) {
  const auto add = [](const char* name, tf::KernelBuilder* kernel, const Names& on_host) {
    for (const char* argument : on_host) api().KernelBuilder_HostMemory(kernel, argument);
    const tf::OwnedStatus status;
    api().RegisterKernelBuilder(name, kernel, status);
    status.check();
  };
  add(kPlainOp,
      api().NewKernelBuilder(kPlainOp, device_type, nullptr, compute<false, kOnDevice>, nullptr),
      {"plan"});
  add(kFullOp,
      api().NewKernelBuilder(kFullOp, device_type, nullptr, compute<true, kOnDevice>, nullptr),
      {"plan", "splits", "gradient_of", "received_splits", "number"});
  if (kOnDevice)
    add(kFinishOp, api().NewAsyncKernelBuilder(kFinishOp, device_type, nullptr, finish, nullptr),
        {"plan"});
}

}  // namespace

// Call once, after importing TensorFlow.
RANKWISE_EXPORT int rankwise_register_ops(char* error) {
  return catch_into(error, [] {
    register_op(kPlainOp, {}, {});
    register_op(kFullOp, {"splits: int64", "gradient_of: int64"},
                {"received_splits: int64", "number: int64"});
    register_op(kFinishOp, {}, {});
    register_kernels<false>("CPU");
  });
}

// Call once for the type of a device whose transport takes device memory.
RANKWISE_EXPORT int rankwise_register_device(const char* device_type, char* error) {
  return catch_into(error, [&] { register_kernels<true>(device_type); });
}

}  // namespace rankwise
