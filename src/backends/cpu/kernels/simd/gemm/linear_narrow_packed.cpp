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

// One block of each of four rows, which have a quarter of a vector each.
template <class Format>
struct FourBlocks {
  static constexpr int64_t kRuns = block_size(Format::kDType) / kRun;

  __m512i tables[2];  // For each row, the 16 values that its codes stand for, scaled and in bf16.
  Bits codes[kRuns];

  [[gnu::always_inline]] void read(const uint8_t* block, int64_t stride) {
    const Vec values = load(Format::kValues.data());
    __m512i pairs[2];
    TREADLE_UNROLL
    for (int64_t i = 0; i < 2; ++i) {
      const uint8_t *const first = block + 2 * i * stride, *const second = first + stride;
      const Vec scaled[] = {values * Format::scale(first), values * Format::scale(second)};
      tables[i] = integers(words_along(scaled));
      if constexpr (kRuns == 2) {
        pairs[i] = _mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(codes_of(first)),
                                            codes_of(second), 1);
      }
    }
    if constexpr (kRuns == 2) {
      codes[0] =
          reinterpret_cast<Bits>(_mm512_maskz_shuffle_i32x4(0xffff, pairs[0], pairs[1], 0x88));
      codes[1] =
          reinterpret_cast<Bits>(_mm512_maskz_shuffle_i32x4(0xffff, pairs[0], pairs[1], 0xdd));
    } else {
      codes[0] = to_bits(
          load_quads([=](int row) { return block + Format::kScaleBytes + row / 4 * stride; }, 0));
    }
  }

  // In each quarter, the words of that row's 16 elements from 16 * part on.
  [[gnu::always_inline]] void look_up(int64_t part, Vec& first, Vec& last) const {
    const Bits rows = Bits{0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3} * 0x10101010;
    const auto places =
        reinterpret_cast<__m512i>((codes[part / 2] >> part % 2 * 4 & 0x0f0f0f0f) | rows);
    first = reinterpret_cast<Vec>(
        _mm512_permutex2var_epi16(tables[0], _mm512_unpacklo_epi8(places, places), tables[1]));
    last = reinterpret_cast<Vec>(
        _mm512_permutex2var_epi16(tables[0], _mm512_unpackhi_epi8(places, places), tables[1]));
  }

 private:
  static __m256i codes_of(const uint8_t* block) {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(block + Format::kScaleBytes));
  }
};

// The next blocks are read between the products of these, whose chains leave time for that.
template <class Format, int kTokens, int kGroups>
void multiply_rows(Input x, const Matrix& w, Output y) {
  constexpr int64_t kBytes = dtype_bytes(Format::kDType), kParts = block_size(Format::kDType) / 16;
  const int64_t row_bytes = byte_size(Format::kDType, w.columns);
  const auto* const rows = static_cast<const uint8_t*>(w.data);
  uintptr_t ahead = address_of(rows) + kGroups * kLanes * row_bytes;
  FourBlocks<Format> buffers[2][kGroups][4];
  auto *now = buffers[0], *next = buffers[1];
  for (int64_t i = 0; row_bytes > 0 && i < int64_t{4} * kGroups; ++i)
    now[i / 4][i % 4].read(rows + (i / 4 * kLanes + i % 4) * row_bytes, 4 * row_bytes);
  Vec sums[kGroups][kTokens] = {};
  for (int64_t at = 0, k = 0; at < row_bytes; at += kBytes, std::swap(now, next)) {
    const uint8_t* const coming = rows + std::min(at + kBytes, row_bytes - kBytes);
    TREADLE_PRAGMA(GCC unroll 1)
    for (int64_t part = 0; part < kParts; ++part, k += 8) {
      TREADLE_UNROLL
      for (int64_t g = 0; g < kGroups; ++g) {
        TREADLE_UNROLL
        for (int64_t i = 0; i < 4 / kParts; ++i, ahead += 4 * kBytes) {
          const int64_t q = part * 4 / kParts + i;
          next[g][q].read(coming + (g * kLanes + q) * row_bytes, 4 * row_bytes);
          TREADLE_UNROLL
          for (int64_t line = 0; line < 4 * kBytes; line += kLineBytes) prefetch(ahead + line);
        }
        Vec first[4], last[4], columns[8];
        TREADLE_UNROLL
        for (int q = 0; q < 4; ++q) now[g][q].look_up(part, first[q], last[q]);
        transpose_quads(first[0], first[1], first[2], first[3], columns);
        transpose_quads(last[0], last[1], last[2], last[3], columns + 4);
        TREADLE_UNROLL
        for (int64_t j = 0; j < 8; ++j) add_column(columns[j], x, k + j, sums[g]);
      }
    }
  }
  store_sums(sums, y);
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

template <class Format, int kTokens, int kGroups>
void multiply_rows(Input x, const Matrix& w, Output y) {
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
  store_sums(sums, y);
}

#endif

}  // namespace

void linear_narrow_packed(Input x, int64_t m, const Matrix& w, Output y) {
  with_constant<kMaxNarrowTokens>(m, [&](auto tokens) {
    constexpr int kTokens = tokens();
    for_each_row_group<kTokens <= 4 ? kNarrowGroups : 1>(
        w, y, [&](auto groups, const Matrix& rows, Output own) {
          constexpr int kGroups = groups();
          (w.dtype == DType::nf4 ? multiply_rows<Nf4, kTokens, kGroups>
                                 : multiply_rows<Mxfp4, kTokens, kGroups>)(x, rows, own);
        });
  });
}

TREADLE_SET_END
#endif
