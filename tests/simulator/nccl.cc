// libnccl.so.2, with non-blocking communicators: a group's work is queued only once the caller
// has polled for it.
#include <cstring>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "network.h"

using namespace sim;

SIM_EXPORT int cuCtxGetCurrent(const Unit** context);

namespace {

constexpr int kCudaError = 1, kSystemError = 2, kInvalidArgument = 4, kInvalidUsage = 5,
              kRemoteError = 6, kInProgress = 7;

const std::map<int, Type> kTypes{{0, Type::kInt8},    {1, Type::kUint8},   {2, Type::kInt32},
                                 {4, Type::kInt64},   {6, Type::kFloat16}, {7, Type::kFloat32},
                                 {8, Type::kFloat64}, {9, Type::kBfloat16}};
const Op kOps[]{Op::kSum, Op::kProduct, Op::kMax, Op::kMin, Op::kAverage};

struct UniqueId {
  char internal[128];
};

struct Config {
  size_t size;
  unsigned magic, version;
  int blocking;
};

struct Comm : Communicator {
  using Communicator::Communicator;
  std::atomic<int> state{kInProgress};
  Stream* unlaunched = nullptr;
  int polls_until_launch = 0;
};

const char* last_error = "";
thread_local int group_depth = 0;
thread_local Comm* grouped = nullptr;

template <class Body>
int enqueue(std::vector<const void*> addresses, int dtype, Comm* comm, Stream* stream, Body body) {
  if (!comm || !stream || !kTypes.count(dtype)) return kInvalidArgument;
  if (comm->state) return last_error = "The communicator is not ready", kInvalidUsage;
  for (const void* address : addresses)
    if (!is_device(address)) return last_error = "Not a device pointer", kInvalidArgument;
  body(kTypes.at(dtype));
  comm->unlaunched = stream;
  grouped = comm;
  return 0;
}

}  // namespace

SIM_EXPORT int ncclGetVersion(int* version) {
  return *version = std::stoi(env("SIM_NCCL_VERSION", "21605")), 0;
}
SIM_EXPORT const char* ncclGetErrorString(int) { return "simulated failure"; }
SIM_EXPORT const char* ncclGetLastError(Comm*) { return last_error; }

// After a NUL, so that an id which is treated as a string does not survive.
SIM_EXPORT int ncclGetUniqueId(UniqueId* id) {
  *id = {};
  return strcpy(id->internal + 100, fresh_id().c_str()), 0;
}

SIM_EXPORT int ncclCommInitRankConfig(Comm** result, int size, UniqueId id, int rank,
                                      Config* config) {
  const Unit* unit;
  cuCtxGetCurrent(&unit);
  if (!unit || unit->part >= 0) return kCudaError;
  if (config->magic != 0xcafebeef || config->size < sizeof(Config) || config->blocking ||
      !id.internal[100])
    return kInvalidArgument;
  if (env("SIM_FAILING_RANK") == std::to_string(rank))
    return last_error = "No route to host", kSystemError;
  Comm* comm = *result = new Comm(id.internal + 100, rank, size);
  std::thread([=] {
    const auto uuids = comm->meet(unit->uuid());
    comm->state = std::set(uuids.begin(), uuids.end()).size() == uuids.size() ? 0 : kInvalidUsage;
  }).detach();
  return kInProgress;
}

SIM_EXPORT int ncclCommGetAsyncError(Comm* comm, int* state) {
  if (!comm) return kInvalidArgument;
  if (comm->polls_until_launch && !--comm->polls_until_launch) {
    comm->launch(comm->unlaunched);
    comm->state = 0;
  } else if (value("link_is_down") && !comm->state) {
    comm->state = kRemoteError;
  }
  return *state = comm->state, 0;
}

SIM_EXPORT int ncclCommFinalize(Comm* comm) { return comm->state; }
SIM_EXPORT int ncclCommDestroy(Comm*) { return ++value("communicators_destroyed"), 0; }
SIM_EXPORT int ncclCommAbort(Comm* comm) { return comm ? (comm->is_aborted = true, 0) : 0; }
SIM_EXPORT int ncclGroupStart() { return ++group_depth, 0; }

SIM_EXPORT int ncclGroupEnd() {
  if (!group_depth) return kInvalidUsage;
  if (--group_depth || !grouped) return 0;
  grouped->polls_until_launch = 2;
  return std::exchange(grouped, nullptr)->state = kInProgress;
}

SIM_EXPORT int ncclAllReduce(const void* send, void* recv, size_t count, int dtype, int op,
                             Comm* comm, Stream* stream) {
  return enqueue({send, recv}, dtype, comm, stream,
                 [&](Type type) { comm->reduce(send, recv, count, type, kOps[op]); });
}

SIM_EXPORT int ncclReduce(const void* send, void* recv, size_t count, int dtype, int op, int root,
                          Comm* comm, Stream* stream) {
  return enqueue({send}, dtype, comm, stream,
                 [&](Type type) { comm->reduce(send, recv, count, type, kOps[op], root); });
}

SIM_EXPORT int ncclReduceScatter(const void* send, void* recv, size_t count, int dtype, int op,
                                 Comm* comm, Stream* stream) {
  return enqueue({send, recv}, dtype, comm, stream,
                 [&](Type type) { comm->reduce_scatter(send, recv, count, type, kOps[op]); });
}

SIM_EXPORT int ncclBroadcast(const void* send, void* recv, size_t count, int dtype, int root,
                             Comm* comm, Stream* stream) {
  return enqueue({recv}, dtype, comm, stream,
                 [&](Type type) { comm->broadcast(send, recv, count * width(type), root); });
}

SIM_EXPORT int ncclAllGather(const void* send, void* recv, size_t count, int dtype, Comm* comm,
                             Stream* stream) {
  return enqueue({send, recv}, dtype, comm, stream,
                 [&](Type type) { comm->all_gather(send, recv, count * width(type)); });
}

SIM_EXPORT int ncclSend(const void* from, size_t count, int dtype, int peer, Comm* comm,
                        Stream* stream) {
  return enqueue({from}, dtype, comm, stream,
                 [&](Type type) { comm->send(from, count * width(type), peer); });
}

SIM_EXPORT int ncclRecv(void* to, size_t count, int dtype, int peer, Comm* comm, Stream* stream) {
  return enqueue({to}, dtype, comm, stream,
                 [&](Type type) { comm->recv(to, count * width(type), peer); });
}
