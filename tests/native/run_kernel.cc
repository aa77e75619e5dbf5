// Runs one kernel of any instruction set, from standard input to standard output. Unlike a library,
// a program can also be run by an emulator.
//
//   run_kernel                                                 prints the names of the sets
//   run_kernel SET COUNT FROM TO                               converts
//   run_kernel SET COUNT DTYPE OP SOURCES PRESCALE POSTSCALE   reduces
#include <cstdio>
#include <cstdlib>

#include "host/kernels.h"

using namespace rankwise;
using Bytes = std::vector<std::byte>;

namespace {

// This is the state in which TensorFlow leaves the threads that call kernels.
void flush_subnormals() {
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  __builtin_aarch64_set_fpcr(__builtin_aarch64_get_fpcr() | 1 << 24);
#endif
}

Bytes read(size_t bytes) {
  Bytes data(bytes);
  if (std::fread(data.data(), 1, bytes, stdin) != bytes) std::abort();
  return data;
}

Bytes convert(const Kernels& set, size_t count, char** words) {
  const auto from = DType(std::atoi(words[0])), to = DType(std::atoi(words[1]));
  Bytes values = read(count * size_of(from)), result(count * size_of(to));
  set.convert({from, to, values.data(), result.data(), count, 1});
  return result;
}

Bytes reduce(const Kernels& set, size_t count, char** words) {
  const auto dtype = DType(std::atoi(words[0]));
  std::vector<Bytes> rows(std::atoi(words[2]));
  std::vector<const std::byte*> sources;
  for (Bytes& row : rows) sources.push_back((row = read(count * size_of(dtype))).data());
  Bytes result(count * size_of(dtype));
  set.reduce({dtype, ReduceOp(std::atoi(words[1])), std::atof(words[3]), std::atof(words[4]),
              sources.data(), int(sources.size()), count, result.data(), Store::kPastCache, nullptr,
              0, double(sources.size())});
  return result;
}

}  // namespace

int main(int length, char** words) {
  if (length == 1) {
    for (const Kernels& set : available_kernels()) std::puts(set.name);
    return 0;
  }
  flush_subnormals();
  const KeepSubnormals kept;
  const Kernels& set = available_kernels().at(std::atoi(words[1]));
  const Bytes result = (length == 5 ? convert : reduce)(set, std::atol(words[2]), words + 3);
  std::fwrite(result.data(), 1, result.size(), stdout);
}
