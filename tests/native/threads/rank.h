// The parts that Python and TensorFlow bring to a real rank: groups, calls and a device.
#pragma once

#include <atomic>
#include <future>
#include <thread>
#include <utility>

#include "core/channel.h"
#include "world.h"

namespace rankwise::test {

using Values = std::vector<int32_t>;

inline void expect(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "Expected %s.\n", what);
  std::_Exit(1);
}

template <class Failure, class Body>
void expect_error(const char* text, Body body) {
  try {
    body();
  } catch (const Failure& failure) {
    return expect(std::strstr(failure.what(), text), text);
  }
  expect(false, text);
}

// The node of each rank.
using Nodes = std::vector<int32_t>;
inline const Nodes kOneNode{0, 0, 0, 0}, kTwoNodes{0, 0, 1, 1}, kThreeNodes{0, 1, 2, 1},
    kFourNodes{0, 1, 2, 3};

// A channel, and optionally a thread that samples it all the time as the watchdog does.
class Group {
 public:
  Group(World& world, const std::string& name, const Nodes& nodes, int rank)
      : communicator_{world.wires(name, kRanks), rank, {}} {
    const int32_t global_ranks[] = {0, 1, 2, 3};
    const Membership membership{rank, kRanks, global_ranks, nodes.data(), true};
    const Members members(membership);
    communicator_.leaders = members.leaders.ranks;
    const MpiLibrary mpi = communicator_.library();
    id = Channel::add(membership, communicator_.wires.window(nodes[rank], members.node.size()),
                      &mpi);
    channel = Channel::find(id);
  }

  ~Group() {
    Channel::close(id);
    is_closed_ = true;
    if (watchdog_.joinable()) watchdog_.join();
  }

  // The group is failed as soon as `is_stalled` says so of a sample.
  void start_watchdog(std::function<bool(const Progress::Sample&)> is_stalled = nullptr) {
    watchdog_ = std::thread([this, is_stalled, progress = channel->shared_progress()] {
      for (Progress::Sample sample; !is_closed_;) {
        progress->sample(&sample);
        if (is_stalled && is_stalled(sample)) progress->fail({Code::kDeadlineExceeded, "stalled"});
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
      }
    });
  }

  Plan plan(Operation operation, TransportKind transport = TransportKind::kHostCollectives) const {
    PlanHeader header{};
    header.channel = id;
    header.prescale = header.postscale = 1;
    header.timeout_seconds = -1;
    header.hierarchy_from = UINT64_MAX;
    header.operation = operation;
    header.transport = transport;
    Plan plan(reinterpret_cast<const std::byte*>(&header), sizeof header);
    plan.title = "a call";
    return plan;
  }

  uint64_t id;
  std::shared_ptr<Channel> channel;

 private:
  Communicator communicator_;
  std::atomic<bool> is_closed_{false};
  std::thread watchdog_;
};

// A call on one tensor, in which every element is `value`.
struct ValuesCall : Call {
  ValuesCall(const Plan& plan, int64_t length, int32_t value) : Call(plan), input(length, value) {
    inputs = {{DType::kInt32, 4, {length}, reinterpret_cast<const std::byte*>(input.data())}};
    is_on_device = plan.transport == TransportKind::kVendorOnDevice;
  }

  std::byte* allocate(size_t, const Shape& shape) override {
    result.resize(shape[0]);
    return reinterpret_cast<std::byte*>(result.data());
  }

  bool has_sum_of_ranks(int added) const {
    return result == Values(input.size(), kRanks * (kRanks - 1) / 2 + kRanks * added);
  }

  Values input, result;
};

// Runs queued work in order, as a GPU's stream does.
class Device {
 public:
  ~Device() { synchronize(); }

  std::shared_future<void> queue(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    return last_ = std::async(std::launch::async, [before = last_, work]() mutable {
             if (before.valid()) std::exchange(before, {}).wait();
             work();
           });
  }

  void synchronize() {
    queue([] {}).wait();
  }

 private:
  std::mutex mutex_;
  std::shared_future<void> last_;
};

// A vendor's transport whose allreduce runs on the device, and blocks it until all peers are there.
// Groups that share a device therefore deadlock unless all ranks launch in the same order.
class DeviceTransport {
 public:
  DeviceTransport(World& world, const std::string& name, int rank, Device& device)
      : links_(world, name, kOneNode, rank), device_(device) {}

  TransportTable table() {
    TransportTable table{};
    table.self = this;
    table.allreduce = call_method<DeviceTransport, &DeviceTransport::allreduce>;
    table.wait = [](void*, void* token, char* error) {
      const std::unique_ptr<Launch> launch(static_cast<Launch*>(token));
      launch->done.wait();
      std::strcpy(error, launch->error);
      return launch->status;
    };
    // TensorFlow's stream is the device's only one, so it waits without being told.
    table.queue_wait = [](void*, void*, char*) { return 0; };
    table.abort = [](void* self) { static_cast<DeviceTransport*>(self)->abort(); };
    return table;
  }

 private:
  struct Launch {
    std::shared_future<void> done;
    int status;
    char error[kErrorBytes];
  };

  void allreduce(const Transfer& transfer) {
    auto* launch = new Launch{};
    launch->done = device_.queue([this, launch, buffer = *transfer.buffers] {
      const Transfer single{&buffer, 1, nullptr, nullptr, ReduceOp::kSum, 0, nullptr};
      const TransportTable& host = links_.channel->host_table();
      launch->status = host.allreduce(host.self, &single, launch->error);
    });
    *transfer.pending = launch;
  }

  void abort() {
    links_.channel->shared_progress()->fail({Code::kAborted, "aborted"});
    device_.synchronize();
  }

  Group links_;
  Device& device_;
};

}  // namespace rankwise::test
