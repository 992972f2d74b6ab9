// y = x * w^T for so few tokens that they would leave most lanes idle.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/simd/gemm/strided_linear.h"
#include "backends/cpu/kernels/simd/gemm/words.h"
#include "backends/cpu/kernels/simd/register_tile.h"

TREADLE_SET_BEGIN

// AMX sums in an order that no other instruction has, and wastes little time on idle lanes.
#if defined(TREADLE_AMX)
constexpr int64_t kMaxNarrowTokens = 0;
#else
constexpr int64_t kMaxNarrowTokens = kLanes / 2;
#endif
// The rows of w that it likes to get at a time.
constexpr int64_t kNarrowGroups = kLanes == 16 ? 4 : 3, kNarrowStrip = kNarrowGroups * kLanes;

// Bit for bit as the tile kernel would, for 1 to kMaxNarrowTokens rows of words in x, and whole
// vectors of rows in w.
void linear_narrow(Input x, int64_t m, const Matrix& w, Output y);
// Its case for packed weights.
void linear_narrow_packed(Input x, int64_t m, const Matrix& w, Output y);

// The latency of one chain of sums would bound the speed, so up to kGroups vectors of rows take
// turns. Calls body(vectors as a constant, those rows of w, their columns of y).
template <int kGroups, class Body>
void for_each_row_group(const Matrix& w, Output y, const Body& body) {
  int64_t row = 0;
  const auto cover = [&](auto groups) {
    for (const int64_t rows = groups() * kLanes; row + rows <= w.rows; row += rows) {
      body(groups, row_block(w, row, rows), Output{y.data + row, y.stride});
    }
  };
  cover(std::integral_constant<int, kGroups>());
  cover(std::integral_constant<int, 1>());
}

#if !defined(TREADLE_AMX)
// `column` has a word of each row, which goes with word k of x.
template <int kTokens>
[[gnu::always_inline]] inline void add_column(Vec column, Input x, int64_t k,
                                              Vec (&sums)[kTokens]) {
  TREADLE_UNROLL
  for (int t = 0; t < kTokens; ++t)
    sums[t] = multiply_add(column, broadcast_word(x.row(t) + k), sums[t]);
}
#endif

template <int kGroups, int kTokens>
[[gnu::always_inline]] inline void store_sums(Vec (&sums)[kGroups][kTokens], Output y) {
  for_each_sum(sums, [&](int64_t g, int t, Vec sum) { store(y.row(t) + g * kLanes, sum); });
}

TREADLE_SET_END
