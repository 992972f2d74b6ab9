// As linear_narrow.cpp, with the codes transposed and then looked up in registers. That is bound by
// the lookups and not by memory, so several vectors of rows take turns, to hide their chains'
// latency.
#include "backends/cpu/kernels/simd/codes.h"
#include "backends/cpu/kernels/simd/linear_narrow.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/register_tile.h"
#include "backends/cpu/kernels/simd/tile.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kGroups = 3, kRows = kGroups * kLanes;
static_assert(kStrip % kRows == 0);

// Adds a run of columns, whose codes in the first row lie at `run`.
template <class Format, int kTokens>
[[gnu::always_inline]] inline void add_run(const uint8_t* run, int64_t row_bytes,
                                           const float* scales, Input x,
                                           Vec (&sums)[kGroups][kTokens]) {
  Bits words[8][kGroups];  // The low halves of the bytes, and then the high ones.
  TREADLE_UNROLL
  for (int64_t g = 0; g < kGroups; ++g) {
    Vec own[4];
    load_four_columns([=](int i) { return run + (g * kLanes + i) * row_bytes; }, own);
    TREADLE_UNROLL
    for (int j = 0; j < 4; ++j) {
      words[j][g] = arrange_words(to_bits(own[j]));
      words[j + 4][g] = words[j][g] >> 4;
    }
  }
  TREADLE_PRAGMA(GCC unroll 1)
  for (int64_t word = 0; word < 8; ++word) {
    TREADLE_UNROLL
    for (int64_t g = 0; g < kGroups; ++g) {
      Vec values[4];
      look_up_bytes<Format>(words[word][g], values);
      TREADLE_UNROLL
      for (int64_t j = 0; j < 4; ++j) {
        const Vec column = values[j] * load(scales + g * kLanes);
        TREADLE_UNROLL
        for (int t = 0; t < kTokens; ++t)
          sums[g][t] = fma(column, broadcast(x.row(t)[4 * word + j]), sums[g][t]);
      }
    }
  }
}

// kRows columns of y.
template <class Format, int kTokens>
void multiply_rows(Input x, const Matrix& w, const float* bias, Output y) {
  constexpr int64_t kSize = block_size(Format::kDType), kBytes = dtype_bytes(Format::kDType);
  const int64_t row_bytes = byte_size(Format::kDType, w.columns);
  const auto* block = static_cast<const uint8_t*>(w.data);
  uintptr_t ahead = address_of(block) + kRows * row_bytes;
  Vec sums[kGroups][kTokens] = {};
  for (int64_t k = 0; k < w.columns; k += kSize, block += kBytes, ahead += kRows * kBytes) {
    TREADLE_UNROLL
    for (int64_t at = 0; at < kRows * kBytes; at += kLineBytes) prefetch(ahead + at);
    float scales[kRows];
    TREADLE_PRAGMA(GCC unroll 1)
    for (int64_t i = 0; i < kRows; ++i) scales[i] = Format::scale(block + i * row_bytes);
    for (int64_t run = 0; run < kSize / kRun; ++run) {
      add_run<Format>(block + Format::kScaleBytes + run * kRunBytes, row_bytes, scales,
                      {x.data + k + run * kRun, x.stride}, sums);
    }
  }
  for_each_sum(sums, [&](int64_t g, int t, Vec sum) {
    store(y.row(t) + g * kLanes, bias == nullptr ? sum : sum + load(bias + g * kLanes));
  });
}

}  // namespace

int64_t linear_narrow_packed(Input x, int64_t m, const Matrix& w, int64_t begin, int64_t end,
                             const float* bias, Output y) {
  with_constant<kMaxNarrowTokens>(m, [&](auto tokens) {
    const auto multiply =
        w.dtype == DType::nf4 ? multiply_rows<Nf4, tokens()> : multiply_rows<Mxfp4, tokens()>;
    for (; begin + kRows <= end; begin += kRows) {
      multiply(x, row_block(w, begin, kRows), bias == nullptr ? nullptr : bias + begin,
               {y.data + begin, y.stride});
    }
  });
  return begin;
}

TREADLE_SET_END
