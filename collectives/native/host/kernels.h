// The arithmetic of reductions. Every instruction set gives the same bits, so the nodes of a job
// may have different processors.
#pragma once

#include <vector>

#include "rankwise_transport.h"

namespace rankwise {

// A store past the cache does not have to read the old contents first, from memory or from another
// core. It is faster for data that this core will not read again soon.
enum class Store { kCached, kPastCache };

constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBfloat16 || dtype == DType::kFloat32 ||
         dtype == DType::kFloat64;
}

void copy(std::byte* to, const std::byte* from, size_t bytes, Store store = Store::kCached);

// The bytes of an element of a partial result: 16-bit floats are added in float32, and the terms of
// an integer mean in a type that their sum cannot overflow.
constexpr size_t partial_size_of(DType dtype, ReduceOp op) {
  if (dtype == DType::kFloat16 || dtype == DType::kBfloat16) return 4;
  if (is_float(dtype) || op != ReduceOp::kMean) return size_of(dtype);
  return dtype == DType::kInt64 ? 16 : 8;
}

// result = postscale * op(prescale * source[0], prescale * source[1], ...), in source order.
struct Reduction {
  DType dtype;
  ReduceOp op;
  double prescale, postscale;  // These are ignored for integers.
  const std::byte* const* sources;
  int source_count;
  size_t count;
  std::byte* result;
  Store result_store;
  // The result is also written to each of these. They and `result` may be among the sources.
  std::byte* const* copies;
  int copy_count;
  double divisor;  // A mean is the sum over this.
  bool reads_partials = false, writes_partials = false;
};

// to = scale * from, between float32 or float64 and a 16-bit float, in either direction.
struct Conversion {
  DType from_dtype, to_dtype;
  const std::byte* from;
  std::byte* to;
  size_t count;
  double scale;
};

struct Kernels {
  const char* name;
  void (*reduce)(const Reduction&);
  void (*convert)(const Conversion&);
};

// Returns the kernels that this processor can run, fastest first.
const std::vector<Kernels>& available_kernels();

inline const Kernels& kernels() { return available_kernels().front(); }

// While this object lives, its thread computes with subnormal numbers. TensorFlow flushes them to
// zero on some of its threads, and a result must not depend on the thread that a rank happened to
// use.
class KeepSubnormals {
 public:
  KeepSubnormals();
  ~KeepSubnormals();
  KeepSubnormals(const KeepSubnormals&) = delete;

 private:
  uint64_t saved_mode_;
};

}  // namespace rankwise
