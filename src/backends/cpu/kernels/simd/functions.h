// Transcendental functions on vectors. NaN gives NaN.
#pragma once

#include <cstddef>

#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

// Horner's rule; the coefficient of the highest power comes first.
template <size_t kCount>
[[gnu::always_inline]] inline Vec polynomial(Vec x, const float (&coefficients)[kCount]) {
  Vec sum = broadcast(coefficients[0]);
  TREADLE_UNROLL
  for (size_t i = 1; i < kCount; ++i) sum = fma(sum, x, broadcast(coefficients[i]));
  return sum;
}

// Within about one unit in the last place. Zero below -87.7, infinite above 88.38.
[[gnu::always_inline]] inline Vec exp(Vec x) {
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693145751953125f, kLn2Low = 1.42860682e-6f;
  // Adding this rounds to an integer n, and leaves the biased exponent of 2^n in the lowest bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  constexpr float kTaylor[] = {1 / 5040.f, 1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1, 1};

  x = min(broadcast(89), max(broadcast(-88), x));
  const Vec shifted = fma(x, broadcast(kLog2E), broadcast(kRounder));
  const Vec n = shifted - kRounder;
  const Vec rest = fma(n, broadcast(-kLn2Low), fma(n, broadcast(-kLn2High), x));
  return polynomial(rest, kTaylor) * from_bits(to_bits(shifted) << 23);
}

[[gnu::always_inline]] inline Vec sigmoid(Vec x) { return 1 / (1 + exp(-x)); }

[[gnu::always_inline]] inline Vec tanh(Vec x) {
  // Near zero the general form would cancel, and Taylor's series is exact to fp32.
  constexpr float kTaylor[] = {62 / 2835.f, -17 / 315.f, 2 / 15.f, -1 / 3.f, 1};
  const Vec square = x * x;
  return square < 0.0625f ? x * polynomial(square, kTaylor) : 1 - 2 / (exp(x + x) + 1);
}

// The standard normal distribution function at x, given bell = exp(-x^2 / 2).
[[gnu::always_inline]] inline Vec normal_cdf(Vec x, Vec bell) {
  // The tail beyond |x| is bell * t * p(t - 1/2), with t = 1 / (1 + |x| / 4). p is a least-squares
  // fit for |x| up to 14, where bell underflows, with a relative error below 1e-7.
  constexpr float kFit[] = {0.0261689015f, -0.0502275117f, -0.0586836971f,
                            0.0604477748f, 0.241756707f,   0.373034269f,
                            0.387134075f,  0.303948402f,   0.188821286f};
  const Vec t = 4 / (4 + max(x, -x));
  const Vec tail = bell * t * polynomial(t - 0.5f, kFit);
  return x < 0 ? tail : 1 - tail;
}

TREADLE_SET_END
