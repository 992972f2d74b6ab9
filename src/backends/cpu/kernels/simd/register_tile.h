// The inner loop of the products whose operands are not plain strided matrices. As in tile.h, each
// sum is one chain in order of depth, whatever the shape of its tile.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

// A tile with as many sums as tile.h's, in a shape that divides the usual numbers of heads.
constexpr int64_t kFlatRows = 4, kFlatVectors = kTileRows * kTileVectors / kFlatRows;

// sums[i] += the sum over k of the vector a(i, k) times each of the vectors at b(k).
template <int kRows, int kVectors, class A, class B>
[[gnu::always_inline]] inline void accumulate(int64_t depth, const A& a, const B& b,
                                              Vec (&sums)[kRows][kVectors]) {
  TREADLE_PRAGMA(GCC unroll 2)
  for (int64_t k = 0; k < depth; ++k) {
    const float* const row = b(k);
    Vec columns[kVectors];
    TREADLE_UNROLL
    for (int j = 0; j < kVectors; ++j) columns[j] = load(row + j * kLanes);
    TREADLE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec factor = a(i, k);
      TREADLE_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = fma(factor, columns[j], sums[i][j]);
    }
  }
}

// Calls body(i, j, sums[i][j]) for each sum, row by row.
template <int kRows, int kVectors, class Body>
[[gnu::always_inline]] inline void for_each_sum(Vec (&sums)[kRows][kVectors], const Body& body) {
  TREADLE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    TREADLE_UNROLL
    for (int j = 0; j < kVectors; ++j) body(i, j, sums[i][j]);
  }
}

template <int kRows, int kVectors>
[[gnu::always_inline]] inline void clear(Vec (&sums)[kRows][kVectors]) {
  for_each_sum(sums, [](int, int, Vec& sum) { sum = Vec{}; });
}

// Calls body(value) with a value from 1 to kMost as a constant.
template <int kMost, class Body>
void with_constant(int64_t value, const Body& body) {
  if constexpr (kMost > 1) {
    if (value < kMost) return with_constant<kMost - 1>(value, body);
  }
  body(std::integral_constant<int, kMost>());
}

// Covers `vectors` with calls to body(first column, vectors as a constant up to kMost).
template <int kMost, class Body>
void for_each_panel(int64_t vectors, const Body& body) {
  for (int64_t done = 0, width = 0; done < vectors; done += width) {
    const int64_t left = vectors - done;
    // The last two are even, since a narrow tile is slow.
    width =
        left > kMost && left < int64_t{2} * kMost ? (left + 1) / 2 : std::min<int64_t>(left, kMost);
    with_constant<kMost>(width, [&](auto constant) { body(done * kLanes, constant); });
  }
}

TREADLE_SET_END
