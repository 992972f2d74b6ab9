// As linear_narrow.cpp, with the codes looked up in registers.
#include "backends/cpu/kernels/simd/gemm/codes.h"
#include "backends/cpu/kernels/simd/gemm/linear_narrow.h"
#include "backends/cpu/kernels/simd/gemm/words.h"
#include "backends/cpu/kernels/simd/pack.h"

#if !defined(TREADLE_AMX)
TREADLE_SET_BEGIN
namespace {

#if defined(TREADLE_BF16)

__m512i integers(Vec v) { return reinterpret_cast<__m512i>(v); }

// The low and the high bytes of the 16 values that a block's codes stand for, with its scale and
// in bf16. A byte shuffle looks up in each quarter of a vector by itself, so each has a row's.
struct Tables {
  __m512i low, high;
};

template <class Format>
[[gnu::always_inline]] inline Tables tables_of(const uint8_t* block, int64_t stride) {
  const auto scales = [&](int first) {
    return _mm512_mask_blend_ps(0xff00, broadcast(Format::scale(block + first * stride)),
                                broadcast(Format::scale(block + (first + 1) * stride)));
  };
  const __m512i sorting = _mm512_set4_epi32(0x0f0d0b09, 0x07050301, 0x0e0c0a08, 0x06040200);
  const auto eight = [&](int first) {
    const Vec values =
        _mm512_maskz_broadcast_f32x8(0xffff, _mm256_loadu_ps(&Format::kValues[first]));
    const Vec scaled[] = {values * scales(0), values * scales(2)};
    return _mm512_shuffle_epi8(integers(words_along(scaled)), sorting);
  };
  return {_mm512_maskz_unpacklo_epi64(0xff, eight(0), eight(8)),
          _mm512_maskz_unpackhi_epi64(0xff, eight(0), eight(8))};
}

// Adds the columns of one block of each row.
template <class Format, int kGroups, int kTokens>
[[gnu::always_inline]] inline void add_block(const uint8_t* block, int64_t row_bytes, Input x,
                                             Vec (&sums)[kGroups][kTokens]) {
  constexpr int64_t kRuns = block_size(Format::kDType) / kRun;
  Tables tables[kGroups][4];
  Vec codes[kRuns][kGroups][4];
  TREADLE_PRAGMA(GCC unroll 1)
  for (int64_t i = 0; i < int64_t{4} * kGroups; ++i) {
    const uint8_t* const first = block + (i / 4 * kLanes + i % 4) * row_bytes;
    tables[i / 4][i % 4] = tables_of<Format>(first, 4 * row_bytes);
    TREADLE_UNROLL
    for (int64_t run = 0; run < kRuns; ++run) {
      const uint8_t* const own = first + Format::kScaleBytes + run * kRunBytes;
      codes[run][i / 4][i % 4] = load_quads([=](int row) { return own + row * row_bytes; }, 0);
    }
  }
  TREADLE_PRAGMA(GCC unroll 1)
  for (int64_t half = 0; half < 2 * kRuns; ++half) {
    TREADLE_UNROLL
    for (int64_t g = 0; g < kGroups; ++g) {
      Vec words[2][4], columns[8];
      TREADLE_UNROLL
      for (int q = 0; q < 4; ++q) {
        const __m512i own =
            integers(from_bits(to_bits(codes[half / 2][g][q]) >> half % 2 * 4 & 0x0f0f0f0f));
        const __m512i low = _mm512_shuffle_epi8(tables[g][q].low, own);
        const __m512i high = _mm512_shuffle_epi8(tables[g][q].high, own);
        words[0][q] = reinterpret_cast<Vec>(_mm512_unpacklo_epi8(low, high));
        words[1][q] = reinterpret_cast<Vec>(_mm512_unpackhi_epi8(low, high));
      }
      transpose_quads(words[0][0], words[0][1], words[0][2], words[0][3], columns);
      transpose_quads(words[1][0], words[1][1], words[1][2], words[1][3], columns + 4);
      TREADLE_UNROLL
      for (int64_t j = 0; j < 8; ++j) add_column(columns[j], x, 8 * half + j, sums[g]);
    }
  }
}

#else

// Adds a run of columns, whose codes in the first row lie at `run`.
template <class Format, int kGroups, int kTokens>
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
      for (int64_t j = 0; j < 4; ++j)
        add_column(values[j] * load(scales + g * kLanes), x, 4 * word + j, sums[g]);
    }
  }
}

template <class Format, int kGroups, int kTokens>
[[gnu::always_inline]] inline void add_block(const uint8_t* block, int64_t row_bytes, Input x,
                                             Vec (&sums)[kGroups][kTokens]) {
  float scales[kGroups * kLanes];
  TREADLE_PRAGMA(GCC unroll 1)
  for (int64_t i = 0; i < kGroups * kLanes; ++i) scales[i] = Format::scale(block + i * row_bytes);
  for (int64_t run = 0; run < block_size(Format::kDType) / kRun; ++run) {
    add_run<Format>(block + Format::kScaleBytes + run * kRunBytes, row_bytes, scales,
                    {x.data + run * kRun, x.stride}, sums);
  }
}

#endif

template <class Format, int kTokens, int kGroups>
void multiply_rows(Input x, const Matrix& w, const float* bias, Output y) {
  constexpr int64_t kRows = kGroups * kLanes;
  constexpr int64_t kSize = block_size(Format::kDType), kBytes = dtype_bytes(Format::kDType);
  const int64_t row_bytes = byte_size(Format::kDType, w.columns);
  const auto* block = static_cast<const uint8_t*>(w.data);
  uintptr_t ahead = address_of(block) + kRows * row_bytes;
  Vec sums[kGroups][kTokens] = {};
  for (int64_t k = 0; k < w.columns; k += kSize, block += kBytes, ahead += kRows * kBytes) {
    TREADLE_UNROLL
    for (int64_t at = 0; at < kRows * kBytes; at += kLineBytes) prefetch(ahead + at);
    add_block<Format>(block, row_bytes, {x.data + k / kWordDepth, x.stride}, sums);
  }
  store_sums(sums, bias, y);
}

}  // namespace

void linear_narrow_packed(Input x, int64_t m, const Matrix& w, const float* bias, Output y) {
  with_constant<kMaxNarrowTokens>(m, [&](auto tokens) {
    constexpr int kTokens = tokens();
    for_each_row_group<kTokens <= 4 ? 3 : 1>(
        w, bias, y, [&](auto groups, const Matrix& rows, const float* own_bias, Output own) {
          constexpr int kGroups = groups();
          (w.dtype == DType::nf4 ? multiply_rows<Nf4, kTokens, kGroups>
                                 : multiply_rows<Mxfp4, kTokens, kGroups>)(x, rows, own_bias, own);
        });
  });
}

TREADLE_SET_END
#endif
