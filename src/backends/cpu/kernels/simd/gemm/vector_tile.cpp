// tile.h's product, in vector registers.
#include <algorithm>
#include <utility>

#include "backends/cpu/kernels/simd/gemm/tile.h"
#include "backends/cpu/kernels/simd/gemm/words.h"

#if !defined(TREADLE_AMX)
TREADLE_SET_BEGIN
namespace {

template <int kRows, int kVectors>
[[gnu::always_inline]] inline void step(const float* a, int64_t a_row_stride, const float* b,
                                        Vec (&sums)[kRows][kVectors]) {
  Vec columns[kVectors];
  TREADLE_UNROLL
  for (int j = 0; j < kVectors; ++j) columns[j] = load(b + j * kLanes);
  TREADLE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    const Vec factor = broadcast_word(a + i * a_row_stride);
    TREADLE_UNROLL
    for (int j = 0; j < kVectors; ++j) sums[i][j] = multiply_add(factor, columns[j], sums[i][j]);
  }
}

template <int kRows, int kVectors>
void tile(const Product& p) {
  float* const c = p.c;
  const int64_t c_stride = p.c_stride;
  Vec sums[kRows][kVectors];
  TREADLE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    TREADLE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      if (p.chain != Chain::extend) __builtin_prefetch(c + i * c_stride + j * kLanes);
      sums[i][j] = p.chain == Chain::extend ? load(c + i * c_stride + j * kLanes) : Vec{};
    }
  }

  const float *a = p.a, *b = p.b;
  const int64_t a_row_stride = p.a_row_stride, a_depth_stride = p.a_depth_stride;
  const int64_t b_stride = p.b_stride, ahead_step = p.ahead_step;
  uintptr_t ahead = ahead_step == 0 ? address_of(b) : p.ahead;
  for (int64_t pairs = p.depth / 2; pairs > 0; --pairs) {
    prefetch(ahead);
    ahead += ahead_step;
    TREADLE_UNROLL
    for (int half = 0; half < 2; ++half) {
      step(a, a_row_stride, b, sums);
      a += a_depth_stride;
      b += b_stride;
      // Hides the pointer's origin, or each step would want its own registers for row offsets.
      asm("" : "+r"(a));
    }
  }
  if (p.depth % 2 == 1) step(a, a_row_stride, b, sums);

  const bool adds = p.chain == Chain::add;
  TREADLE_UNROLL
  for (int i = 0; i < kRows; ++i) {
    TREADLE_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      float* const to = c + i * c_stride + j * kLanes;
      store(to, adds ? load(to) + sums[i][j] : sums[i][j]);
    }
  }
}

template <int... kShape>
void dispatch(const Product& product, int64_t shape, std::integer_sequence<int, kShape...>) {
  static constexpr void (*kTiles[])(const Product&) = {
      tile<kShape / kTileVectors + 1, kShape % kTileVectors + 1>...};
  kTiles[shape](product);
}

}  // namespace

void multiply_tile(const Product& product, int64_t rows, int64_t vectors) {
  dispatch(product, (rows - 1) * kTileVectors + vectors - 1,
           std::make_integer_sequence<int, kTileRows * kTileVectors>());
}

void multiply(const Product& product, int64_t rows, int64_t vectors) {
  Product part = product;
  for (int64_t j = 0, width = 0; j < vectors; j += width) {
    width = std::min(kTileVectors, vectors - j);
    if (width > 2 && vectors - j == width + 1) --width;  // A tile of one vector is slow.
    part.b = product.b + j * kLanes;
    for (int64_t i = 0; i < rows; i += kTileRows) {
      part.a = product.a + i * product.a_row_stride;
      part.c = product.c + i * product.c_stride + j * kLanes;
      multiply_tile(part, std::min(kTileRows, rows - i), width);
    }
  }
}

TREADLE_SET_END
#endif
