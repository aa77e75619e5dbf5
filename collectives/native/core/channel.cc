#include "core/channel.h"

#include <unordered_map>

#include "base/error.h"
#include "core/callers.h"
#include "device/waiter.h"

namespace rankwise {
namespace {

constexpr char kClosed[] =
    "This collective's group is closed, by close() or devices.shutdown(). A tf.function keeps the "
    "groups that it was traced with: make a new one.";

struct Registry {
  std::mutex mutex;
  std::unordered_map<uint64_t, std::shared_ptr<Channel>> channels;
  uint64_t last_id = 0;
};

// This is never destroyed, because MPI may still write to a failed channel's buffers while the
// process ends.
Registry& registry() {
  static auto* registry = new Registry;
  return *registry;
}

}  // namespace

uint64_t Channel::add(const Membership& membership, std::byte* window, const MpiLibrary* mpi) {
  const std::lock_guard lock(registry().mutex);
  registry().channels[++registry().last_id] = std::make_shared<Channel>(membership, window, mpi);
  return registry().last_id;
}

std::shared_ptr<Channel> Channel::find(uint64_t id) {
  const std::lock_guard lock(registry().mutex);
  const auto found = registry().channels.find(id);
  if (found == registry().channels.end()) throw Error(Code::kFailedPrecondition, kClosed);
  return found->second;
}

bool Channel::close(uint64_t id) {
  const auto channel = find(id);
  const std::lock_guard wait_for_running_call(channel->in_use_);
  if (Vendor* vendor = channel->operations_.vendor()) vendor->close();
  channel->is_closed_ = true;
  const bool has_failed = channel->progress().failure().has_value();
  const std::lock_guard lock(registry().mutex);
  if (!has_failed) registry().channels.erase(id);
  return has_failed;
}

void Channel::run(Call& call) {
  const auto skip = [&](const char* reason) {
    count_skipped_call();
    throw Error(Code::kFailedPrecondition, std::string(call.plan.title) + reason);
  };
  const std::unique_lock lock(in_use_, std::try_to_lock);
  if (!lock)
    skip(
        " started while another collective of its group was running. Calls match by "
        "order: make them from one thread, or give each thread its own group.");
  check_usable();
  if (call.is_misplaced())
    skip(
        " was moved by TensorFlow to a device that its transport cannot reach. Set "
        "RANKWISE_TRANSPORT=mpi.");

  call.caller = caller_of(call.plan);
  const std::shared_ptr<void> pending_call = progress().begin(call);
  try {
    operations_.run(call, pending_call);
  } catch (const RecoverableError&) {
    throw;
  } catch (const std::exception& error) {
    progress().fail(failure_of(call.plan.title, error));
    if (members_.leaders.size() > 1 && !call.is_on_device) abandoned_ = call.hold_tensors();
    throw *progress().failure();
  }
  if (call.wait_mode == WaitMode::kStream) queue_wait(call.plan, call.stream);
}

bool Channel::queue_wait(const Plan& plan, void* stream) {
  Vendor& vendor = *operations_.vendor();
  try {
    return vendor.queue_wait(stream);
  } catch (const std::exception& error) {
    vendor.fail(failure_of(plan.title, error));
    throw *progress().failure();
  }
}

void Channel::finish(const Plan& plan, void* stream) {
  if (!queue_wait(plan, stream)) waiter::drain();
  check_usable();
}

void Channel::check_usable() const {
  if (is_closed_) throw Error(Code::kFailedPrecondition, kClosed);
  if (const auto failure = progress().failure())
    throw Error(failure->code, std::string("This group has failed: ") + failure->what());
}

}  // namespace rankwise
