// A rank of a simulated job. It sums float32 tensors with the core and with MPI_Allreduce:
//
//   allreduce HIERARCHY_FROM_BYTES BYTES...
//
// It prints a line of JSON for each size and contender. All ranks are coroutines of one process, so
// they share its static variables, through which they set up and report at no simulated cost.
#include <simgrid/actor.h>
#include <simgrid/engine.h>
#include <simgrid/host.h>
#include <smpi/smpi.h>
#include <sys/mman.h>
#include <xbt/asserts.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "core/operations.h"
#include "requests.h"

namespace rankwise::test {
namespace {

bool is_hollow() { return kernels().name == std::string_view("hollow"); }

// Sleeps until the next whole second, at which all ranks go on at once. Unlike a barrier, this
// sends no messages that would compete with a slower rank's call.
void start_together() {
  const double now = simgrid_get_clock(), last_start = std::round(now);
  xbt_assert(now > last_start - 1e-9, "A call took more than half a simulated second.");
  sg_actor_sleep_for(last_start + 1 - now);
}

struct SumCall final : Call {
  SumCall(const Plan& plan, const float* input, float* sums, int64_t count)
      : Call(plan), result(reinterpret_cast<std::byte*>(sums)) {
    inputs = {{DType::kFloat32, sizeof(float), {count}, reinterpret_cast<const std::byte*>(input)}};
  }

  std::byte* allocate(size_t, const Shape&) override { return result; }
  bool can_hold_tensors() const override { return true; }  // as TensorFlow's ops can

  std::byte* const result;
};

// The core of one rank, set up as Python does it.
class Core {
 public:
  Core(int rank, int size, uint64_t hierarchy_from)
      : members_(join(rank, size)), operations_(members_, window(), &mpi_) {
    header_.prescale = header_.postscale = 1;
    header_.operation = Operation::kAllreduce;
    header_.op = ReduceOp::kSum;
    header_.hierarchy_from = UINT64_MAX;
    if (members_.leaders.size() == 1 || members_.largest_node == 1) return;
    header_.hierarchy_from = hierarchy_from;
    attach_hierarchy();
  }

  void allreduce(const float* input, float* sums, int count) {
    SumCall call({reinterpret_cast<std::byte*>(&header_), sizeof header_}, input, sums, count);
    operations_.run(call, members_.progress->begin(call));
  }

 private:
  static Membership join(int rank, int size) {
    static std::vector<int32_t> ranks(size), nodes(size);
    static std::map<sg_host_t, int> numbers;
    ranks[rank] = rank;
    nodes[rank] = numbers.try_emplace(sg_host_self(), numbers.size()).first->second;
    start_together();
    return {rank, size, ranks.data(), nodes.data(), false};
  }

  std::byte* window() const {
    static std::map<int, void*> by_leader;
    void*& memory = by_leader[members_.node.ranks.front()];
    if (!memory)
      memory = mmap(nullptr, Window::bytes_for(members_.node.size()), PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return static_cast<std::byte*>(memory);
  }

  // This is the layout of `devices/comm/topology.py`. Only a mean needs its weight.
  void attach_hierarchy() {
    std::vector<int> sizes(members_.leaders.size());
    for (const int node : members_.nodes) ++sizes[node];
    const int shards = *std::min_element(sizes.begin(), sizes.end()), place = members_.node.place;
    std::vector<int32_t> cross;
    if (place < shards)
      for (const int leader : members_.leaders.ranks)
        cross.push_back(members_.all.ranks[members_.places[leader] + place]);
    operations_.attach_hierarchy({place, members_.node.size(), shards, members_.leaders.size(), 0,
                                  cross.empty() ? nullptr : cross.data()});
  }

  const MpiLibrary mpi_ = simulated_mpi();
  const Members members_;
  Operations operations_;
  PlanHeader header_{};
};

// Each rank's elements are `rank + 1 + index % kPeriod`. Up to 4,096 ranks, all sums of those are
// below 2^24, and so exact in any order.
constexpr int kPeriod = 1021;

class Tensors {
 public:
  Tensors(int rank, int count) : count(count) {
    if (is_hollow()) {
      // SimGrid maps one small block over and over, and all ranks use it.
      static std::map<int, float*> by_count;
      float*& memory = by_count[count];
      if (!memory) memory = static_cast<float*>(SMPI_SHARED_MALLOC(2 * sizeof(float) * count));
      input = memory;
    } else {
      storage_.resize(2 * count);
      input = storage_.data();
      for (int index = 0; index < count; ++index) input[index] = rank + 1 + index % kPeriod;
    }
    sums = input + count;
  }

  int right_sums(int ranks) const {
    int right = 0;
    for (size_t index = 0; index < storage_.size() / 2; ++index)
      right += sums[index] == ranks * (ranks + 1) / 2 + ranks * (index % kPeriod);
    return right;
  }

  const int count;
  float *input, *sums;

 private:
  std::vector<float> storage_;
};

// A call lasts from the common start until its last rank returns.
template <class Allreduce>
void measure(const char* contender, int rank, int size, int bytes, Allreduce allreduce) {
  static struct {
    int ranks;
    long right_sums;
  } finished;
  const Tensors tensors(rank, bytes / sizeof(float));
  start_together();
  const double start = simgrid_get_clock();
  allreduce(tensors.input, tensors.sums, tensors.count);
  finished.right_sums += tensors.right_sums(size);
  if (++finished.ranks == size) {
    std::printf("{\"contender\": \"%s\", \"bytes\": %d, \"seconds\": %.9f, \"right_sums\": %ld}\n",
                contender, bytes, simgrid_get_clock() - start, finished.right_sums);
    finished = {};
  }
}

// Makes SimGrid move no tensor either, and returns an op that adds nothing.
MPI_Op hollow_out_mpi() {
  smpi_comm_set_copy_data_callback([](smx_activity_t activity, void* from, size_t bytes) {
    constexpr size_t kLargestHandshake = 128;  // of ranks that agree
    auto* const message = reinterpret_cast<simgrid::kernel::activity::CommImpl*>(activity);
    if (bytes <= kLargestHandshake) smpi_comm_copy_buffer_callback(message, from, bytes);
  });
  MPI_Op op;
  MPI_Op_create([](void*, void*, int*, MPI_Datatype*) {}, true, &op);
  return op;
}

void run_rank(uint64_t hierarchy_from, const std::vector<int>& sizes) {
  int rank, size;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  const MPI_Op sum = is_hollow() ? hollow_out_mpi() : MPI_SUM;
  Core core(rank, size, hierarchy_from);
  for (const int bytes : sizes) {
    measure("rankwise", rank, size, bytes, [&](const float* input, float* sums, int count) {
      core.allreduce(input, sums, count);
    });
    measure("mpi", rank, size, bytes, [&](const float* input, float* sums, int count) {
      MPI_Allreduce(input, sums, count, MPI_FLOAT, sum, MPI_COMM_WORLD);
    });
  }
  start_together();  // The end of MPI sends messages too.
}

}  // namespace
}  // namespace rankwise::test

int main(int count, char** words) {
  MPI_Init(&count, &words);
  std::vector<int> sizes;
  for (int index = 2; index < count; ++index) sizes.push_back(std::stoi(words[index]));
  rankwise::test::run_rank(std::stoull(words[1]), sizes);
  return MPI_Finalize();
}
