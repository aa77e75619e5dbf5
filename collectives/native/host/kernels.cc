// Plain loops over blocks that stay in the first-level cache. The compiler vectorises them once
// per instruction set: `Isa::run` inlines a whole kernel into a function built for that set.
#include "host/kernels.h"

#include <algorithm>
#include <limits>
#include <type_traits>

#include "base/error.h"
#include "host/half.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace rankwise {
namespace {

constexpr size_t kBlock = 512;

template <class From, class To>
void cast(const From* from, To* to, size_t count) {
  for (size_t i = 0; i < count; ++i) to[i] = static_cast<To>(from[i]);
}

// Other cores may not see these stores until `finish_streaming`.
void stream(std::byte* to, const std::byte* from, size_t bytes) {
#if defined(__x86_64__)
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % 16);
  std::copy_n(from, head, to);
  for (to += head, from += head, bytes -= head; bytes >= 16; to += 16, from += 16, bytes -= 16)
    _mm_stream_si128((__m128i*)to, _mm_loadu_si128((const __m128i*)from));
#endif
  std::copy_n(from, bytes, to);
}

void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

struct Portable {
  template <class Body>
  [[gnu::flatten, gnu::noinline]] static void run(Body body) {
    body();
  }
  static void widen(const Float16* from, float* to, size_t count) { cast(from, to, count); }
  static void narrow(const float* from, Float16* to, size_t count) { cast(from, to, count); }
};

#if defined(__x86_64__)
struct Avx2 {
  template <class Body>
  [[gnu::flatten, gnu::target("avx2,f16c")]] static void run(Body body) {
    body();
  }
  [[gnu::target("avx2,f16c")]] static void widen(const Float16* from, float* to, size_t count) {
    for (; count >= 8; count -= 8, from += 8, to += 8)
      _mm256_storeu_ps(to, _mm256_cvtph_ps(_mm_loadu_si128((const __m128i*)from)));
    for (size_t i = 0; i < count; ++i) to[i] = _cvtsh_ss(from[i].bits);
  }
  [[gnu::target("avx2,f16c")]] static void narrow(const float* from, Float16* to, size_t count) {
    constexpr int kRound = _MM_FROUND_TO_NEAREST_INT;
    for (; count >= 8; count -= 8, from += 8, to += 8)
      _mm_storeu_si128((__m128i*)to, _mm256_cvtps_ph(_mm256_loadu_ps(from), kRound));
    for (size_t i = 0; i < count; ++i) to[i].bits = _cvtss_sh(from[i], kRound);
  }
};

struct Avx512 {
  template <class Body>
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,avx512vl,f16c")]] static void run(
      Body body) {
    body();
  }
  [[gnu::target("avx512f,f16c")]] static void widen(const Float16* from, float* to, size_t count) {
    for (; count >= 16; count -= 16, from += 16, to += 16)
      _mm512_storeu_ps(to, _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256((const __m256i*)from)));
    Avx2::widen(from, to, count);
  }
  [[gnu::target("avx512f,f16c")]] static void narrow(const float* from, Float16* to, size_t count) {
    constexpr int kRound = _MM_FROUND_TO_NEAREST_INT;
    for (; count >= 16; count -= 16, from += 16, to += 16)
      _mm256_storeu_si256((__m256i*)to,
                          _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from), kRound));
    Avx2::narrow(from, to, count);
  }
};
#elif defined(__aarch64__)
// Every 64-bit Arm processor has NEON, so the compiler needs no attribute to vectorise with it.
struct Neon : Portable {
  static void widen(const Float16* from, float* to, size_t count) {
    for (; count >= 8; count -= 8, from += 8, to += 8) {
      const float16x8_t halves = vreinterpretq_f16_u16(vld1q_u16(&from->bits));
      vst1q_f32(to, vcvt_f32_f16(vget_low_f16(halves)));
      vst1q_f32(to + 4, vcvt_high_f32_f16(halves));
    }
    cast(from, to, count);
  }
  static void narrow(const float* from, Float16* to, size_t count) {
    for (; count >= 8; count -= 8, from += 8, to += 8) {
      const float16x4_t low = vcvt_f16_f32(vld1q_f32(from));
      vst1q_u16(&to->bits, vreinterpretq_u16_f16(vcvt_high_f16_f32(low, vld1q_f32(from + 4))));
    }
    cast(from, to, count);
  }
};
#endif

// Returns `count` values as type Wide. If those at `from` have another type, they are converted
// into `spare`.
template <class Isa, class T, class Wide>
const Wide* widened(const T* from, Wide* spare, size_t count) {
  if constexpr (std::is_same_v<T, Wide>) {
    return from;
  } else {
    if constexpr (std::is_same_v<T, Float16>) Isa::widen(from, spare, count);
    else cast(from, spare, count);
    return spare;
  }
}

template <class Isa, class Wide, class T>
void store(const Wide* from, T* to, size_t count) {
  if constexpr (std::is_same_v<T, Float16>) Isa::narrow(from, to, count);
  else cast(from, to, count);
}

template <class Isa, class Wide, class T>
const T* narrowed(const Wide* from, T* spare, size_t count) {
  if constexpr (std::is_same_v<T, Wide>) {
    return from;
  } else {
    store<Isa>(from, spare, count);
    return spare;
  }
}

// Integers wrap around, as TensorFlow's do. Unsigned arithmetic makes that defined behaviour.
template <class T>
auto wrapping(T value) {
  if constexpr (std::is_integral_v<T> && sizeof(T) <= 8) return std::make_unsigned_t<T>(value);
  else return value;
}

template <class T>
void combine(ReduceOp op, const T* left, const T* right, T* out, size_t count) {
  const auto apply = [&](auto function) {
    for (size_t i = 0; i < count; ++i) out[i] = static_cast<T>(function(left[i], right[i]));
  };
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kMean:
      return apply([](T a, T b) { return wrapping(a) + wrapping(b); });
    case ReduceOp::kProduct:
      return apply([](T a, T b) { return wrapping(a) * wrapping(b); });
    case ReduceOp::kMin:  // A NaN on either side is the result.
      return apply([](T a, T b) { return (b < a) | (b != b) ? b : a; });
    case ReduceOp::kMax:
      return apply([](T a, T b) { return (b > a) | (b != b) ? b : a; });
  }
}

template <class T>
const T* scaled(const T* from, T* spare, size_t count, double factor) {
  if constexpr (std::is_floating_point_v<T>) {
    if (factor == 1) return from;
    for (size_t i = 0; i < count; ++i) spare[i] = from[i] * static_cast<T>(factor);
    return spare;
  }
  return from;
}

template <class T>
bool is_finite(T value) {
  return value - value == 0;
}

// A mean can fit its type although the sum overflowed. This computes such elements again, scaled
// down by a power of two. A `long double` would not do, since on Power it has a double's range.
template <class T, class Wide>
[[gnu::noinline, gnu::cold]] void redo_overflows(const Reduction& args, size_t start, Wide* means,
                                                 size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (is_finite(means[i])) continue;
    double sum = 0;
    for (int s = 0; s < args.source_count; ++s)
      sum += 0x1p-32 * (args.reads_partials
                            ? reinterpret_cast<const Wide*>(args.sources[s])[start + i]
                            : Wide(reinterpret_cast<const T*>(args.sources[s])[start + i]));
    means[i] = static_cast<Wide>(sum / args.divisor * args.prescale * 0x1p32);
  }
}

template <class T, class Wide>
void sums_to_means(const Reduction& args, size_t start, const Wide* sums, Wide* means,
                   size_t count) {
  const auto divisor = static_cast<Wide>(args.divisor);
  if constexpr (std::is_floating_point_v<Wide>) {
    int overflows = 0;
    for (size_t i = 0; i < count; ++i) {
      overflows |= !is_finite(sums[i]);
      means[i] = sums[i] / divisor;
    }
    if (overflows) redo_overflows<T>(args, start, means, count);
  } else {
    for (size_t i = 0; i < count; ++i) means[i] = sums[i] / divisor;
  }
}

template <class Isa, class T, class Wide>
void reduce_as(const Reduction& args) {
  Isa::run([&] {
    alignas(64) Wide total[kBlock], spare[kBlock];
    alignas(64) T narrow[kBlock];
    for (size_t start = 0; start < args.count; start += kBlock) {
      const size_t count = std::min(kBlock, args.count - start);
      const Wide* so_far = nullptr;
      for (int s = 0; s < args.source_count; ++s) {
        Wide* destination = s == 0 ? total : spare;
        const Wide* term = args.reads_partials
                               ? reinterpret_cast<const Wide*>(args.sources[s]) + start
                               : widened<Isa>(reinterpret_cast<const T*>(args.sources[s]) + start,
                                              destination, count);
        term = scaled(term, destination, count, args.prescale);
        if (s > 0) combine(args.op, so_far, term, total, count);
        so_far = s == 0 ? term : total;
      }
      if (args.op == ReduceOp::kMean) {
        sums_to_means<T>(args, start, so_far, total, count);
        so_far = total;
      }
      if (args.writes_partials) {
        std::memmove(args.result + start * sizeof(Wide), so_far, count * sizeof(Wide));
        continue;
      }
      so_far = scaled(so_far, total, count, args.postscale);
      const T* results = narrowed<Isa>(so_far, narrow, count);
      const size_t offset = start * sizeof(T);
      for (int c = 0; c < args.copy_count; ++c)
        cast(results, reinterpret_cast<T*>(args.copies[c] + offset), count);
      if (args.result_store == Store::kPastCache)
        stream(args.result + offset, reinterpret_cast<const std::byte*>(results),
               count * sizeof(T));
      else cast(results, reinterpret_cast<T*>(args.result + offset), count);
    }
  });
  if (args.result_store == Store::kPastCache) finish_streaming();
}

template <class Isa, class T, class MeanSum>
void reduce_integers(const Reduction& args) {
  // Division of wide integers does not vectorise, so all instruction sets share the portable mean.
  args.op == ReduceOp::kMean ? reduce_as<Portable, T, MeanSum>(args) : reduce_as<Isa, T, T>(args);
}

template <class Isa>
void reduce(const Reduction& args) {
  switch (args.dtype) {
    case DType::kFloat16:
      return reduce_as<Isa, Float16, float>(args);
    case DType::kBfloat16:
      return reduce_as<Isa, Bfloat16, float>(args);
    case DType::kFloat32:
      return reduce_as<Isa, float, float>(args);
    case DType::kFloat64:
      return reduce_as<Isa, double, double>(args);
    case DType::kInt8:
      return reduce_integers<Isa, int8_t, int64_t>(args);
    case DType::kUint8:
      return reduce_integers<Isa, uint8_t, int64_t>(args);
    case DType::kInt32:
      return reduce_integers<Isa, int32_t, int64_t>(args);
    case DType::kInt64:
      return reduce_integers<Isa, int64_t, __int128>(args);
    default:
      throw Error(Code::kInternal, "no reduction for dtype " + std::to_string(int(args.dtype)));
  }
}

// Scaling is done in the full type, so that it can bring a value into the narrow type's range.
template <class Isa, class Full, class Narrow>
void convert_as(const Conversion& args) {
  Isa::run([&] {
    alignas(64) Full full[kBlock];
    alignas(64) float single[kBlock];
    for (size_t start = 0; start < args.count; start += kBlock) {
      const size_t count = std::min(kBlock, args.count - start);
      if (size_of(args.to_dtype) == sizeof(Narrow)) {
        const Full* values =
            scaled(reinterpret_cast<const Full*>(args.from) + start, full, count, args.scale);
        store<Isa>(widened<Isa>(values, single, count), reinterpret_cast<Narrow*>(args.to) + start,
                   count);
      } else {
        const float* values =
            widened<Isa>(reinterpret_cast<const Narrow*>(args.from) + start, single, count);
        cast(scaled(widened<Isa>(values, full, count), full, count, args.scale),
             reinterpret_cast<Full*>(args.to) + start, count);
      }
    }
  });
}

template <class Isa>
void convert(const Conversion& args) {
  const auto involves = [&](DType dtype) {
    return args.from_dtype == dtype || args.to_dtype == dtype;
  };
  if (involves(DType::kFloat64))
    involves(DType::kFloat16) ? convert_as<Isa, double, Float16>(args)
                              : convert_as<Isa, double, Bfloat16>(args);
  else
    involves(DType::kFloat16) ? convert_as<Isa, float, Float16>(args)
                              : convert_as<Isa, float, Bfloat16>(args);
}

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // flush-to-zero and denormals-are-zero in MXCSR
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FZ in FPCR
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushBits = 0;  // TensorFlow flushes subnormals on no other processor.
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
#endif

}  // namespace

void copy(std::byte* to, const std::byte* from, size_t bytes, Store store) {
  constexpr size_t kWorthAFence = 4096;
  if (bytes == 0 || to == from) return;  // An empty tensor may have no address.
  if (store == Store::kCached || bytes < kWorthAFence) {
    std::memcpy(to, from, bytes);
  } else {
    stream(to, from, bytes);
    finish_streaming();
  }
}

const std::vector<Kernels>& available_kernels() {
  static const auto available = [] {
    std::vector<Kernels> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      found.push_back({"AVX-512", reduce<Avx512>, convert<Avx512>});
    // Every processor with AVX2 has F16C, which older compilers cannot ask about.
    if (__builtin_cpu_supports("avx2")) found.push_back({"AVX2", reduce<Avx2>, convert<Avx2>});
#endif
#if defined(__aarch64__)
    found.push_back({"NEON", reduce<Neon>, convert<Neon>});
#else
    found.push_back({"portable", reduce<Portable>, convert<Portable>});
#endif
    return found;
  }();
  return available;
}

KeepSubnormals::KeepSubnormals() : saved_mode_(float_mode()) {
  if (saved_mode_ & kFlushBits) set_float_mode(saved_mode_ & ~kFlushBits);
}

KeepSubnormals::~KeepSubnormals() {
  if (saved_mode_ & kFlushBits) set_float_mode(saved_mode_);
}

}  // namespace rankwise
