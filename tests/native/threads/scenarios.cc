// Work for every thread that the core has, with known answers. It runs under ThreadSanitizer, and
// on emulated processors.
#include <sys/mman.h>
#include <unistd.h>

#include <list>

#include "host/pool.h"
#include "rank.h"
#include "tf1/engine.h"

namespace rankwise::timeline {
extern "C" void rankwise_record_timeline(bool on);
extern "C" const char* rankwise_take_timeline(uint64_t* dropped);
}  // namespace rankwise::timeline

namespace rankwise::test {
namespace {

constexpr auto kOnDevice = TransportKind::kVendorOnDevice;

void host_collectives(World& world, int rank, const Nodes& nodes) {
  timeline::rankwise_record_timeline(true);
  Group group(world, "host", nodes, rank);
  group.start_watchdog([](const Progress::Sample&) {
    uint64_t dropped;
    timeline::rankwise_take_timeline(&dropped);
    return false;
  });
  const auto run = [&](Operation operation, int64_t length, int32_t value) {
    auto call = std::make_unique<ValuesCall>(group.plan(operation), length, value);
    group.channel->run(*call);
    return call;
  };
  // The first fits into the handshake, and the last takes several rounds.
  for (const int64_t length : {4, 4, 4, 1200, 1200, 1200, 300'000}) {
    expect(run(Operation::kAllreduce, length, rank)->has_sum_of_ranks(0), "a sum");
    expect(run(Operation::kBroadcast, length, rank + 7)->result == Values(length, 7), "rank 0's");
    expect(run(Operation::kReducescatter, length, 1)->result == Values(length / kRanks, kRanks),
           "a share of the sum");
    for (const Operation operation : {Operation::kAllgather, Operation::kAlltoall}) {
      const Values parts = run(operation, length, rank)->result;
      for (int peer = 0; peer < kRanks; ++peer)
        expect(parts[parts.size() / kRanks * peer] == peer, "a part from each rank");
    }
  }
  expect_error<RecoverableError>("disagree", [&] { run(Operation::kAllreduce, 1 + rank, 0); });
  if (rank == 0) group.channel->count_skipped_call();
  else expect_error<RecoverableError>("invalid", [&] { run(Operation::kAllreduce, 1, 0); });
  expect(run(Operation::kAllreduce, 1, rank)->has_sum_of_ranks(0), "a sum after the errors");
}

// MPI may use its tensors directly, as it may TensorFlow's. The input is read-only.
struct LendingCall final : ValuesCall {
  LendingCall(const Plan& plan, int64_t length, int32_t value) : ValuesCall(plan, length, value) {
    const size_t bytes = input_bytes();
    void* const pages = mmap(nullptr, bytes, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    inputs[0].data = static_cast<std::byte*>(std::memcpy(pages, input.data(), bytes));
    mprotect(pages, bytes, PROT_READ);
  }
  ~LendingCall() { munmap(const_cast<std::byte*>(inputs[0].data), input_bytes()); }

  bool can_hold_tensors() const override { return true; }
};

void lent_tensors(World& world, int rank) {
  Group group(world, "lent", kFourNodes, rank);
  LendingCall sum(group.plan(Operation::kAllreduce), 8192, rank);
  group.channel->run(sum);
  expect(sum.has_sum_of_ranks(0), "a sum");

  const auto steps_of_broadcast = [&](int64_t length) {
    Progress::Sample before, after;
    LendingCall call(group.plan(Operation::kBroadcast), length, rank + 7);
    group.channel->shared_progress()->sample(&before);
    group.channel->run(call);
    group.channel->shared_progress()->sample(&after);
    expect(call.result == Values(length, 7), "rank 0's");
    return after.steps - before.steps;
  };
  const uint64_t for_one_chunk = steps_of_broadcast(8192);
  expect(steps_of_broadcast((1 << 20) + 8192) > for_one_chunk, "a sign of progress for each chunk");
}

// A node of 148 ranks has smaller areas than one of 181. No round runs, so the others are absent.
void large_nodes(World& world, int rank) {
  Nodes nodes(148, 0);
  nodes.resize(148 + 181, 1);
  const Members members({rank, int32_t(nodes.size()), nodes.data(), nodes.data(), true});
  const MpiLibrary mpi{};
  HostCollectives host(members, world.wires("large", kRanks).window(0, 148), &mpi);
  const Buffer half{nullptr, nullptr, host.window().area_bytes / 2, DType::kUint8};
  const Packing numbers({&half, 1, nullptr, nullptr, ReduceOp::kSum, 0, nullptr});
  expect(!CombiningTree(host).takes(numbers), "room for as many bytes of records as of numbers");
}

// There is enough data for the phases of several chunks to overlap.
void hierarchy(World& world, int rank) {
  Group group(world, "all", kTwoNodes, rank);
  const int32_t cross[] = {rank % 2, rank % 2 + 2};
  group.channel->attach_hierarchy({rank % 2, 2, 2, 2, 0, cross});
  group.start_watchdog();
  Plan plan = group.plan(Operation::kAllreduce);
  plan.hierarchy_from = 0;
  ValuesCall call(plan, 1'100'000, rank);
  group.channel->run(call);
  expect(call.has_sum_of_ranks(0), "a hierarchical sum");
}

// Two threads, each with a group of its own, launch on one device.
void vendor(World& world, int rank) {
  Device device;
  const auto work = [&](const std::string& name, void* stream) {
    DeviceTransport transport(world, name + "'s links", rank, device);
    Group group(world, name, kOneNode, rank);
    group.channel->attach_vendor(transport.table(), false);
    group.start_watchdog();
    const Plan plan = group.plan(Operation::kAllreduce, kOnDevice);
    for (int step = 0; step < 10; ++step) {
      std::list<ValuesCall> buckets;
      for (int index = 0; index < 3; ++index) {
        ValuesCall& call = buckets.emplace_back(plan, 100, rank + step);
        call.stream = stream;
        call.wait_mode = stream && index == 0 ? WaitMode::kStream : WaitMode::kFinish;
        group.channel->run(call);
      }
      group.channel->finish(plan, stream);
      if (stream) device.synchronize();
      for (const ValuesCall& call : buckets) expect(call.has_sum_of_ranks(step), "a device's sum");
    }
  };
  // Without a stream, the host waits for the transfers through the waiter thread.
  std::thread other(work, "without a stream", nullptr);
  work("with a stream", &device);
  other.join();
}

// The last rank never calls, and the others' watchdogs fail the group.
void stalled_handshake(World& world, int rank) {
  Group group(world, "stalled", kOneNode, rank);
  if (rank == kRanks - 1) return;
  group.start_watchdog([](const Progress::Sample& sample) { return sample.is_busy; });
  ValuesCall call(group.plan(Operation::kAllreduce), 1, rank);
  expect_error<Error>("stalled", [&] { group.channel->run(call); });
}

// Each rank's transfer is on links of its own, so it can end only by an abort.
void aborted_transfer(World& world, int rank) {
  Device device;
  DeviceTransport transport(world, "links of " + std::to_string(rank), rank, device);
  std::atomic<bool> is_launched{false};
  Group group(world, "aborted", kOneNode, rank);
  group.channel->attach_vendor(transport.table(), false);
  group.start_watchdog([&](const Progress::Sample&) { return is_launched.load(); });
  ValuesCall call(group.plan(Operation::kAllreduce, kOnDevice), 100, rank);
  call.wait_mode = WaitMode::kFinish;
  group.channel->run(call);
  is_launched = true;
  expect_error<Error>("stalled", [&] { group.channel->finish(call.plan, nullptr); });
}

struct SessionRequest final : tf1::Request {
  SessionRequest(const Plan& plan, int name, int64_t run, int value) : values(plan, 50, value) {
    key = name;
    step = run;
  }

  Call& call() override { return values; }
  void finish(const Error* failure) override { outcome.set_value(failure ? failure->what() : ""); }
  std::shared_ptr<std::byte> scratch(size_t) override { throw std::logic_error("no device"); }

  ValuesCall values;
  std::promise<std::string> outcome;
  std::future<std::string> error = outcome.get_future();
};

// Two executor threads start the names of each run in an order that differs between the ranks.
void session(World& world, int rank) {
  Group group(world, "session", kOneNode, rank);
  group.start_watchdog();
  tf1::Queue::open(group.id, rank);
  const auto queue = tf1::Queue::find(group.id);
  std::thread engine([&] {
    const int32_t global_ranks[] = {0, 1, 2, 3};
    const tf1::Engine::Settings settings{rank, kRanks, global_ranks, 0, 0, nullptr, nullptr};
    expect_error<Error>(
        "closed", [&] { tf1::Engine(queue, group.plan(Operation::kAllgather), settings).serve(); });
  });
  const Plan plan = group.plan(Operation::kAllreduce);
  const auto start = [&](int name, int64_t run) {
    const auto request = std::make_shared<SessionRequest>(plan, name, run, rank + name);
    queue->submit(request);
    return request;
  };
  for (int64_t run = 1; run <= 10; ++run) {
    const auto execute = [&](int first_name) {
      std::vector<std::shared_ptr<SessionRequest>> requests;
      for (int index = 0; index < 8; ++index)
        requests.push_back(start(first_name + (index + 3 * rank) % 8, run));
      for (const auto& request : requests)
        expect(request->error.get().empty() && request->values.has_sum_of_ranks(request->key),
               "each name's own sum");
    };
    // No other rank starts this name, so it waits until its run is cancelled.
    const auto unmatched = start(100 + rank, -run);
    std::thread other(execute, 8);
    execute(0);
    tf1::Queue::cancel_step(-run, {Code::kCancelled, "cancelled"});
    expect(unmatched->error.get() == "cancelled", "a cancelled request");
    other.join();
  }
  world.wires("end", kRanks).barrier();
  const Error closed(Code::kCancelled, "closed");
  queue->fail(closed);
  group.channel->shared_progress()->fail(closed);
  engine.join();
}

// The pool counts what its blocks really take, and keeps the head of one that is above its cap.
void large_pages(World&, int rank) {
  constexpr size_t kPage = 64 << 10;
  expect(sysconf(_SC_PAGESIZE) == kPage, "an emulator with pages of 64 KiB");
  for (const size_t bytes : {pool::kSmallestBytes + 1, pool::kIdleCapBytes + 1}) {
    for (int turn = 0; turn < 2; ++turn) {
      std::byte* const block = pool::take(bytes);
      expect(int(*block) == turn * (rank + 1), "a fresh block, and then the same");
      block[0] = block[bytes - 1] = std::byte(rank + 1);
      pool::give_back(block, bytes);
      expect(pool::idle_bytes() % kPage == 0, "whole pages");
    }
  }
}

// A mistake, which the sanitizer must report: another thread changes the input during the call.
void race(World& world, int rank) {
  Group group(world, "race", kOneNode, rank);
  ValuesCall call(group.plan(Operation::kAllreduce), 1200, rank);
  // A relaxed flag keeps the writer alive without ordering it against the call.
  std::atomic<bool> is_over{false};
  std::thread writer([&] {
    std::fill(call.input.begin(), call.input.end(), 1);
    while (!is_over.load(std::memory_order_relaxed)) std::this_thread::yield();
  });
  group.channel->run(call);
  is_over.store(true, std::memory_order_relaxed);
  writer.join();
}

}  // namespace

RANKWISE_EXPORT World* make_world() { return new World; }

RANKWISE_EXPORT int rank_count() { return kRanks; }

RANKWISE_EXPORT void run_rank(World* world, int rank, const char* scenario) {
  const std::map<std::string, std::function<void(World&, int)>> scenarios = {
      {"shared_memory", [](World& w, int r) { host_collectives(w, r, kOneNode); }},
      {"mpi", [](World& w, int r) { host_collectives(w, r, kFourNodes); }},
      {"unequal_nodes", [](World& w, int r) { host_collectives(w, r, kThreeNodes); }},
      {"lent_tensors", lent_tensors},
      {"large_nodes", large_nodes},
      {"hierarchy", hierarchy},
      {"vendor", vendor},
      {"stalled_handshake", stalled_handshake},
      {"aborted_transfer", aborted_transfer},
      {"session", session},
      {"large_pages", large_pages},
      {"race", race},
  };
  scenarios.at(scenario)(*world, rank);
}

}  // namespace rankwise::test
