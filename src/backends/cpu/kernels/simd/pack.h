// Copies that put operands in the order that the tile kernel reads.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

// Rounds up to an odd number of cache lines: rows of that stride fall in different sets.
constexpr int64_t odd_lines(int64_t floats) { return ((floats + 15) / 16 | 1) * 16; }

// to[n] = from[n], widened if it is bf16, and then zeros up to a whole number of vectors.
template <class Element>
void copy_padded(const Element* from, int64_t n, float* to) {
  for_each_vector(0, n, [&](int64_t i, auto count) { store(to + i, load(from + i, count)); });
}

// 16 bytes from each of row(first), row(first + 4), ..., side by side.
template <class Row>
[[gnu::always_inline]] inline Vec load_quads(const Row& row, int first) {
  using Quad = float __attribute__((vector_size(16)));
  Quad quads[kLanes / 4];
  TREADLE_UNROLL
  for (int i = 0; i < kLanes / 4; ++i) std::memcpy(&quads[i], row(first + 4 * i), sizeof(Quad));
#if defined(TREADLE_AVX512)
  Vec v = _mm512_castps128_ps512(quads[0]);
  v = _mm512_insertf32x4(v, quads[1], 1);
  v = _mm512_insertf32x4(v, quads[2], 2);
  return _mm512_insertf32x4(v, quads[3], 3);
#elif defined(TREADLE_AVX2)
  return _mm256_set_m128(quads[1], quads[0]);
#else
  Vec v;
  std::memcpy(&v, quads, sizeof(v));
  return v;
#endif
}

// Within each four lanes: a0 b0 a1 b1 (zip) or a0 a1 b0 b1 (join), from lane kFrom on.
template <int kFrom>
constexpr int zip_lane(int lane) {
  return lane / 4 * 4 + kFrom + lane % 4 / 2 + lane % 2 * kLanes;
}
template <int kFrom>
constexpr int join_lane(int lane) {
  return lane / 4 * 4 + kFrom + lane % 2 + lane % 4 / 2 * kLanes;
}

// Lane i of columns[j] becomes the j-th 32-bit word at row(i).
template <class Row>
[[gnu::always_inline]] inline void load_four_columns(const Row& row, Vec* columns) {
  const Vec r0 = load_quads(row, 0), r1 = load_quads(row, 1);
  const Vec r2 = load_quads(row, 2), r3 = load_quads(row, 3);
  const Vec low01 = shuffle<zip_lane<0>>(r0, r1, kEachLane);
  const Vec low23 = shuffle<zip_lane<0>>(r2, r3, kEachLane);
  const Vec high01 = shuffle<zip_lane<2>>(r0, r1, kEachLane);
  const Vec high23 = shuffle<zip_lane<2>>(r2, r3, kEachLane);
  columns[0] = shuffle<join_lane<0>>(low01, low23, kEachLane);
  columns[1] = shuffle<join_lane<2>>(low01, low23, kEachLane);
  columns[2] = shuffle<join_lane<0>>(high01, high23, kEachLane);
  columns[3] = shuffle<join_lane<2>>(high01, high23, kEachLane);
}

// to[j * to_stride + i] = row(i)[j] for i < rows and j < width. Whole vectors are written, so the
// last row is repeated up to a multiple of kLanes.
template <class Row>
void transpose(const Row& row, int64_t rows, int64_t width, float* to, int64_t to_stride) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    const float* from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = row(std::min(first + i, rows - 1));
    int64_t j = 0;
    for (; j + 4 <= width; j += 4) {
      Vec columns[4];
      load_four_columns([&](int i) { return from[i] + j; }, columns);
      TREADLE_UNROLL
      for (int c = 0; c < 4; ++c) store(to + (j + c) * to_stride + first, columns[c]);
    }
    for (; j < width; ++j) {
      for (int i = 0; i < kLanes; ++i) to[j * to_stride + first + i] = from[i][j];
    }
  }
}

TREADLE_SET_END
