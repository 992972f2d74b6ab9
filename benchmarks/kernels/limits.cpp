// What the machine can do at best, and the forward product, as C functions for limits.py.
#include <algorithm>
#include <bit>

#include "backends/cpu/kernels/kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace treadle::cpu {
namespace {

// Enough independent chains to hide the latency, and few enough for sixteen registers.
constexpr int kChains = 12, kSteps = 100'000;

template <class T>
void keep(const T& value) {
  asm volatile("" : : "m"(value));
}

// Each of these returns the operations it did. The chains start apart, or the compiler would
// merge them.
#if defined(__x86_64__)
[[gnu::target("avx512f,avx512bf16")]] int64_t spin_avx512_bf16() {
  __m512 sums[kChains];
  const auto factor = reinterpret_cast<__m512bh>(_mm512_set1_epi16(0x3c01));
  for (int i = 0; i < kChains; ++i) sums[i] = _mm512_set1_ps(static_cast<float>(i + 2));
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (__m512& sum : sums) sum = _mm512_dpbf16_ps(sum, factor, factor);
  }
  keep(sums);
  return int64_t{2} * 32 * kChains * kSteps;
}

[[gnu::target("avx512f")]] int64_t spin_avx512() {
  __m512 sums[kChains], factor = _mm512_set1_ps(0.5f);
  for (int i = 0; i < kChains; ++i) sums[i] = _mm512_set1_ps(static_cast<float>(i + 2));
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (__m512& sum : sums) sum = _mm512_fmadd_ps(sum, factor, factor);
  }
  keep(sums);
  return int64_t{2} * 16 * kChains * kSteps;
}

[[gnu::target("avx2,fma")]] int64_t spin_avx2() {
  __m256 sums[kChains], factor = _mm256_set1_ps(0.5f);
  for (int i = 0; i < kChains; ++i) sums[i] = _mm256_set1_ps(static_cast<float>(i + 2));
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (__m256& sum : sums) sum = _mm256_fmadd_ps(sum, factor, factor);
  }
  keep(sums);
  return int64_t{2} * 8 * kChains * kSteps;
}
#endif

int64_t spin_portable() {
  using Quad = float __attribute__((vector_size(16)));
  Quad sums[kChains], factor = Quad{} + 0.5f;
  for (int i = 0; i < kChains; ++i) sums[i] = Quad{} + static_cast<float>(i + 2);
  for (int step = 0; step < kSteps; ++step) {
#pragma GCC unroll 12
    for (Quad& sum : sums) {
#if defined(__aarch64__)
      sum = vfmaq_f32(sum, factor, factor);
#else
      sum = sum * factor + factor;
#endif
    }
  }
  keep(sums);
  return int64_t{2} * 4 * kChains * kSteps;
}

const Kernels& fastest(bool in_bf16) {
  return **std::ranges::find_if(
      available_kernels(), [=](const Kernels* set) { return in_bf16 || !set->multiplies_in_bf16; });
}

int64_t spin([[maybe_unused]] std::string_view set) {
#if defined(__x86_64__)
  if (set == "amx") return 0;
  if (set == "avx512_bf16") return spin_avx512_bf16();
  if (set == "avx512") return spin_avx512();
  if (set == "avx2") return spin_avx2();
#endif
  return spin_portable();
}

}  // namespace
}  // namespace treadle::cpu

#pragma GCC visibility push(default)
extern "C" {

// Multiply-adds from registers, on every thread. Returns the operations done, or 0 for AMX, which
// is not measured.
int64_t multiply_add(bool in_bf16) {
  int64_t flops = 0;
#pragma omp parallel reduction(+ : flops)
  flops += treadle::cpu::spin(treadle::cpu::fastest(in_bf16).name);
  return flops;
}

// Touches each cache line, in several streams on every thread.
uint32_t read_lines(const float* data, int64_t floats) {
  constexpr int64_t kLine = 16, kStreams = 4;
  const int64_t stream = floats / kStreams;
  uint32_t mixed = 0;
#pragma omp parallel for reduction(^ : mixed)
  for (int64_t i = 0; i < stream; i += kLine) {
    for (int64_t s = 0; s < kStreams; ++s) mixed ^= std::bit_cast<uint32_t>(data[s * stream + i]);
  }
  return mixed;
}

void linear(const float* x, int64_t m, const float* w, int64_t out, int64_t in, float* y) {
  treadle::cpu::fastest(false).linear(x, m, {w, treadle::DType::f32, out, in}, nullptr, y);
}
}
#pragma GCC visibility pop
