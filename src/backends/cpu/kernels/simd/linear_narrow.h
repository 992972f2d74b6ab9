// y = x * w^T for so few tokens that they would leave most lanes idle.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/simd/strided_linear.h"

TREADLE_SET_BEGIN

constexpr int64_t kMaxNarrowTokens = kLanes == 4 ? 2 : 4;

// Computes columns of y from `begin` on, bit for bit as the tile kernel would, for m from 1 to
// kMaxNarrowTokens. It takes whole vectors only, and returns where it stopped, at `end` or before.
int64_t linear_narrow(Input x, int64_t m, const Matrix& w, int64_t begin, int64_t end,
                      const float* bias, Output y);
// Its case for packed weights.
int64_t linear_narrow_packed(Input x, int64_t m, const Matrix& w, int64_t begin, int64_t end,
                             const float* bias, Output y);

TREADLE_SET_END
