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

// Within each four lanes: lane i of to[j] becomes lane j of the i-th argument.
[[gnu::always_inline]] inline void transpose_quads(Vec r0, Vec r1, Vec r2, Vec r3, Vec* to) {
  const Vec low01 = shuffle<zip_lane<0>>(r0, r1, kEachLane);
  const Vec low23 = shuffle<zip_lane<0>>(r2, r3, kEachLane);
  const Vec high01 = shuffle<zip_lane<2>>(r0, r1, kEachLane);
  const Vec high23 = shuffle<zip_lane<2>>(r2, r3, kEachLane);
  to[0] = shuffle<join_lane<0>>(low01, low23, kEachLane);
  to[1] = shuffle<join_lane<2>>(low01, low23, kEachLane);
  to[2] = shuffle<join_lane<0>>(high01, high23, kEachLane);
  to[3] = shuffle<join_lane<2>>(high01, high23, kEachLane);
}

// Lane i of columns[j] becomes the j-th 32-bit word at row(i).
template <class Row>
[[gnu::always_inline]] inline void load_four_columns(const Row& row, Vec* columns) {
  transpose_quads(load_quads(row, 0), load_quads(row, 1), load_quads(row, 2), load_quads(row, 3),
                  columns);
}

// Every other four lanes of a and then of b, from the kFirst-th on.
template <int kFirst>
constexpr int alternate_quads(int lane) {
  return (lane / 4 * 2 + kFirst) * 4 + lane % 4;
}

// Sixteen rows whose stride is a power of two do not stay in L1 together, so where a vector has so
// many lanes, each row's cache line is read at once.
constexpr int64_t kColumnsAtOnce = kLanes == 16 ? 16 : 4;

// As load_four_columns, for kColumnsAtOnce.
template <class Row>
[[gnu::always_inline]] inline void load_columns(const Row& row, Vec* columns) {
  if constexpr (kColumnsAtOnce == 4) {
    load_four_columns(row, columns);
  } else {
    const auto line = [&](int i) { return load(reinterpret_cast<const float*>(row(i))); };
    Vec quads[4][4];
    TREADLE_UNROLL
    for (int i = 0; i < 16; i += 4)
      transpose_quads(line(i), line(i + 1), line(i + 2), line(i + 3), quads[i / 4]);
    TREADLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      const Vec even01 = shuffle<alternate_quads<0>>(quads[0][j], quads[1][j], kEachLane);
      const Vec odd01 = shuffle<alternate_quads<1>>(quads[0][j], quads[1][j], kEachLane);
      const Vec even23 = shuffle<alternate_quads<0>>(quads[2][j], quads[3][j], kEachLane);
      const Vec odd23 = shuffle<alternate_quads<1>>(quads[2][j], quads[3][j], kEachLane);
      columns[j] = shuffle<alternate_quads<0>>(even01, even23, kEachLane);
      columns[j + 4] = shuffle<alternate_quads<0>>(odd01, odd23, kEachLane);
      columns[j + 8] = shuffle<alternate_quads<1>>(even01, even23, kEachLane);
      columns[j + 12] = shuffle<alternate_quads<1>>(odd01, odd23, kEachLane);
    }
  }
}

// The same where the rows end after `bytes` bytes. Zeros stand for the rest.
template <class Row>
void load_last_columns(const Row& row, int64_t bytes, Vec* columns) {
  float padded[kLanes][kColumnsAtOnce] = {};
  for (int i = 0; i < kLanes; ++i) std::memcpy(padded[i], row(i), bytes);
  load_columns([&](int i) { return padded[i]; }, columns);
}

// to[j * to_stride + i] = row(i)[j] for i < rows and j < width. Whole vectors are written, so the
// last row is repeated up to a multiple of kLanes.
template <class Row>
void transpose(const Row& row, int64_t rows, int64_t width, float* to, int64_t to_stride) {
  for (int64_t first = 0; first < rows; first += kLanes) {
    const float* from[kLanes];
    for (int i = 0; i < kLanes; ++i) from[i] = row(std::min(first + i, rows - 1));
    int64_t j = 0;
    for (; j + kColumnsAtOnce <= width; j += kColumnsAtOnce) {
      Vec columns[kColumnsAtOnce];
      load_columns([&](int i) { return from[i] + j; }, columns);
      TREADLE_UNROLL
      for (int c = 0; c < kColumnsAtOnce; ++c) store(to + (j + c) * to_stride + first, columns[c]);
    }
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
