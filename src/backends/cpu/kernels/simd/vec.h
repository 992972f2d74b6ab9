// The SIMD layer: the compiler's vector types, and the few operations that they lack.
//
// Loads and stores take a count of lanes, so the tail of an array goes through the same arithmetic
// as the rest and touches no memory past its end.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "backends/cpu/kernels/simd/target.h"

#if defined(TREADLE_FEATURES)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

TREADLE_SET_BEGIN

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>();

inline Vec broadcast(float x) { return x - Vec{}; }  // Unlike a sum, this keeps -0.
inline Bits to_bits(Vec v) { return reinterpret_cast<Bits>(v); }
inline Vec from_bits(Bits bits) { return reinterpret_cast<Vec>(bits); }

// a * b + c, rounded once where the set has an instruction for it.
inline Vec fma(Vec a, Vec b, Vec c) {
#if defined(TREADLE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(TREADLE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__) && !defined(TREADLE_WIDE)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Both give b where either is NaN.
#if defined(TREADLE_AVX2)  // Against a constant, GCC 12 would compare and blend.
inline Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
inline Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
inline Vec max(Vec a, Vec b) { return a > b ? a : b; }
inline Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

inline Vec sqrt(Vec v) {
  Vec root = {};
  for (int i = 0; i < kLanes; ++i) root[i] = __builtin_sqrtf(v[i]);
  return root;
}

// The lanes past `count` are zero.
inline Vec load(const float* from, int64_t count = kLanes) {
#if defined(TREADLE_AVX512)
  if (count < kLanes) return _mm512_maskz_loadu_ps((1U << count) - 1, from);
#endif
  Vec v = {};
  std::memcpy(&v, from, count * sizeof(float));
  return v;
}

// From bf16.
inline Vec load(const uint16_t* from, int64_t count = kLanes) {
  Halves halves = {};
  std::memcpy(&halves, from, count * sizeof(uint16_t));
#if defined(TREADLE_AVX512)  // GCC 12 would convert each half of the vector by itself.
  return from_bits(
      reinterpret_cast<Bits>(_mm512_maskz_cvtepu16_epi32(0xffff, reinterpret_cast<__m256i>(halves)))
      << 16);
#elif defined(TREADLE_AVX2)
  return from_bits(reinterpret_cast<Bits>(_mm256_cvtepu16_epi32(reinterpret_cast<__m128i>(halves)))
                   << 16);
#else
  return from_bits(__builtin_convertvector(halves, Bits) << 16);
#endif
}

inline void store(float* to, Vec v, int64_t count = kLanes) {
#if defined(TREADLE_AVX512)
  if (count < kLanes) return _mm512_mask_storeu_ps(to, (1U << count) - 1, v);
#endif
  std::memcpy(to, &v, count * sizeof(float));
}

// Rounds to nearest even.
inline Halves to_bf16(Vec v) {
  const Bits bits = to_bits(v);
  const Bits rounded = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  const Bits quiet_nan = Bits{} + 0x7fc0;
  return __builtin_convertvector((bits & 0x7fffffff) > 0x7f800000 ? quiet_nan : rounded, Halves);
}

inline void store(uint16_t* to, Vec v, int64_t count = kLanes) {
  const Halves halves = to_bf16(v);
  std::memcpy(to, &halves, count * sizeof(uint16_t));
}

// Calls body(i, count) for each vector of [begin, end); count is a constant but for the tail.
template <class Body>
[[gnu::always_inline]] inline void for_each_vector(int64_t begin, int64_t end, const Body& body) {
  int64_t i = begin;
  for (; i + kLanes <= end; i += kLanes) body(i, std::integral_constant<int64_t, kLanes>());
  if (i < end) body(i, (end - i) & (kLanes - 1));
}

template <int... kLane>
Vec lane_numbers(std::integer_sequence<int, kLane...>) {
  return Vec{kLane...};
}

// v in the first `count` lanes and `rest` in the others.
inline Vec first_lanes(Vec v, int64_t count, float rest = 0) {
  if (count >= kLanes) return v;
  return lane_numbers(kEachLane) < static_cast<float>(count) ? v : broadcast(rest);
}

// Zeros in the first `count` lanes, and v in the others.
inline Vec later_lanes(Vec v, int64_t count) {
  if (count <= 0) return v;
  return lane_numbers(kEachLane) < static_cast<float>(count) ? Vec{} : v;
}

// Lane i of the result is lane kSource(i) of a and b laid end to end.
template <auto kSource, int... kLane>
Vec shuffle(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
  return __builtin_shufflevector(a, b, kSource(kLane)...);
}

template <int kDistance>
constexpr int partner_lane(int lane) {
  return lane ^ kDistance;
}

// Exchanges the lanes that lie kDistance apart, a power of two.
template <int kDistance>
Vec swap_lanes(Vec v) {
  return shuffle<partner_lane<kDistance>>(v, v, kEachLane);
}

template <int kDistance = kLanes / 2>
float sum_of_lanes(Vec v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return sum_of_lanes<kDistance / 2>(v + swap_lanes<kDistance>(v));
  }
}

template <int kDistance = kLanes / 2>
float max_of_lanes(Vec v) {
  if constexpr (kDistance == 0) {
    return v[0];
  } else {
    return max_of_lanes<kDistance / 2>(max(v, swap_lanes<kDistance>(v)));
  }
}

// The largest of x[n] that is not NaN, or minus infinity.
inline float max_of(const float* x, int64_t n) {
  Vec even = broadcast(-kInfinity), odd = even;
  int64_t done = 0;
  for (; done + 2 * kLanes <= n; done += 2 * kLanes) {
    even = max(load(x + done), even);
    odd = max(load(x + done + kLanes), odd);
  }
  for_each_vector(done, n, [&](int64_t i, auto count) {
    even = max(first_lanes(load(x + i, count), count, -kInfinity), even);
  });
  return max_of_lanes(max(even, odd));
}

constexpr int64_t kLineBytes = 64;

// Asks for a cache line, into L2. The address is a number because it may lie past an array's end.
inline void prefetch(uintptr_t address) {
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);  // NOLINT(*-int-to-ptr)
}

inline uintptr_t address_of(const void* data) { return reinterpret_cast<uintptr_t>(data); }

TREADLE_SET_END
