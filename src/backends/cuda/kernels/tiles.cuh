// Matrices in shared memory, and a warp's products of them: on the tensor cores for bf16, and with
// plain arithmetic in the same layout for fp32.
#pragma once

#include "backends/cuda/kernels/reductions.cuh"

namespace treadle::cuda::TREADLE_TARGET {

using Bf16 = uint16_t;
constexpr int kSquare = 16;  // Products go in squares of this size.

// Its width is padded to whole squares. One more run of 16 bytes between rows puts eight
// neighbouring rows in different banks.
template <typename T>
struct Tile {
  static constexpr bool kIsBf16 = sizeof(T) == sizeof(Bf16);
  static constexpr int kRun = sizeof(Words<4>) / sizeof(T);

  T* data;
  int stride;

  DEVICE T* at(int row, int column) const { return data + (row * stride + column); }
  DEVICE Tile from(int row, int column) const { return {at(row, column), stride}; }
  DEVICE void set(int row, int column, float value) const {
    store_one({at(row, column), kIsBf16}, value);
  }

  // Fills a row with `width` elements and then zeros, or with zeros alone if `source` is null.
  // `lanes` threads share the work, and each must then wait for its copies.
  DEVICE void fill_row(int row, const T* source, int width, int lane, int lanes) const {
    const int padded = stride - kRun, present = source ? width : 0;
    if (present % kRun != 0 || reinterpret_cast<uintptr_t>(source) % sizeof(Words<4>) != 0) {
#pragma unroll 1
      for (int c = lane; c < padded; c += lanes) *at(row, c) = c < present ? source[c] : T{};
      return;
    }
#pragma unroll 1
    for (int c = lane * kRun; c < padded; c += lanes * kRun) {
      if (c < present) {
        start_copy(at(row, c), source + c);
      } else {
        write_words(at(row, c), Words<4>{});
      }
    }
  }

  // By the whole block, from `present` consecutive rows.
  DEVICE void fill(int rows, const T* source, int present, int width) const {
    constexpr int kLanes = 8;
    for (int row = thread_index() / kLanes; row < rows; row += block_threads() / kLanes) {
      fill_row(row, row < present ? source + int64_t{row} * width : nullptr, width,
               thread_index() % kLanes, kLanes);
    }
  }
};

// Cuts shared memory into parts. The host runs the same cuts to learn their size.
class Carver {
 public:
  EITHER explicit Carver(char* memory = nullptr) : memory_(memory) {}

  EITHER int64_t bytes() const { return bytes_; }

  template <typename T>
  EITHER T* array(int64_t count) {
    const int64_t start = bytes_;
    bytes_ += ceil_div(count * int64_t{sizeof(T)}, sizeof(Words<4>)) * int64_t{sizeof(Words<4>)};
#ifdef __CUDA_ARCH__
    return reinterpret_cast<T*>(memory_ + start);
#else
    return memory_ ? reinterpret_cast<T*>(memory_ + start) : nullptr;
#endif
  }

  template <typename T>
  EITHER Tile<T> tile(int rows, int width) {
    const int stride = round_up(width, kSquare) + Tile<T>::kRun;
    return {array<T>(int64_t{rows} * stride), stride};
  }

 private:
  char* memory_;
  int64_t bytes_ = 0;
};

template <typename Memory, typename Args>
int64_t bytes_of(const Args& args) {
  Carver carver;
  const Memory memory(carver, args);
  return carver.bytes();
}

// A lane's part of a square of sums: neighbouring pairs, in two rows.
struct Square {
  static constexpr int kOwn = 8;
  float at[kOwn];

  static DEVICE int row(int e) { return lane_index() / 4 + e / 2 % 2 * 8; }
  static DEVICE int column(int e) { return lane_index() % 4 * 2 + e % 2 + e / 4 * 8; }
};

// How a factor lies in its tile: with the summed dimension along the rows, or down the columns.
enum class Depth { across, down };

template <Depth kDepth>
DEVICE Words<4> load_square(Tile<Bf16> tile, int outer, int depth) {
  const int lane = lane_index();
  if constexpr (kDepth == Depth::across) {
    return load_matrices<false>(tile.at(outer + lane % 16, depth + lane / 16 * 8));
  } else {
    return load_matrices<true>(tile.at(depth + lane % 8 + lane / 16 * 8, outer + lane / 8 % 2 * 8));
  }
}

// sums[m][n] += the 16 vectors of a from 16 * m, times the 16 of b from b_step * n, for n < count.
template <Depth kA, Depth kB, int M, int N>
DEVICE void multiply(Square (&sums)[M][N], Tile<Bf16> a, Tile<Bf16> b, int depth,
                     int b_step = kSquare, int count = N) {
#pragma unroll 2
  for (int k = 0; k < depth; k += kSquare) {
    Words<4> left[M];
#pragma unroll
    for (int m = 0; m < M; ++m) left[m] = load_square<kA>(a, m * kSquare, k);
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (n >= count) continue;
      const Words<4> right = load_square<kB>(b, n * b_step, k);
#pragma unroll
      for (int m = 0; m < M; ++m) {
        multiply_matrices(sums[m][n].at, left[m], right.at[0], right.at[2]);
        multiply_matrices(sums[m][n].at + 4, left[m], right.at[1], right.at[3]);
      }
    }
  }
}

template <Depth kDepth>
DEVICE float element(Tile<float> tile, int outer, int depth) {
  return kDepth == Depth::across ? *tile.at(outer, depth) : *tile.at(depth, outer);
}

template <Depth kA, Depth kB, int M, int N>
DEVICE void multiply(Square (&sums)[M][N], Tile<float> a, Tile<float> b, int depth,
                     int b_step = kSquare, int count = N) {
#pragma unroll 1
  for (int k = 0; k < depth; ++k) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (n >= count) continue;
#pragma unroll
      for (int m = 0; m < M; ++m) {
#pragma unroll
        for (int e = 0; e < Square::kOwn; ++e) {
          sums[m][n].at[e] += element<kA>(a, m * kSquare + Square::row(e), k) *
                              element<kB>(b, n * b_step + Square::column(e), k);
        }
      }
    }
  }
}

}  // namespace treadle::cuda::TREADLE_TARGET
