// The operands of a set's products are words of 32 bits: a float, or two bf16 that follow each
// other along the depth. Either way a word is stored, moved and transposed as a float.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/gemm/strided_linear.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

#if defined(TREADLE_BF16)
using Operand = uint16_t;
constexpr DType kOperandDType = DType::bf16;
#else
using Operand = float;
constexpr DType kOperandDType = DType::f32;
#endif

// The depth in a word, and the words in the least depth that a tile takes.
constexpr int64_t kWordDepth = dtype_bytes(DType::f32) / dtype_bytes(kOperandDType);
#if defined(TREADLE_AMX)
constexpr int64_t kLeastWords = 16;
#else
constexpr int64_t kLeastWords = 1;
#endif

// Zeros fill them up.
constexpr int64_t words_for(int64_t depth) {
  return round_up(ceil_div(depth, kWordDepth), kLeastWords);
}

inline Vec broadcast_word(const float* word) {
  uint32_t bits = 0;
  std::memcpy(&bits, word, sizeof(bits));
  return from_bits(Bits{} + bits);
}

// The bf16 in the low and the high half of each lane, as floats.
inline Vec low_halves(Vec words) { return from_bits(to_bits(words) << 16); }
inline Vec high_halves(Vec words) { return from_bits(to_bits(words) & 0xffff0000); }

#if !defined(TREADLE_AMX)
// In each lane, c plus the dot product of a's word and b's.
inline Vec multiply_add(Vec a, Vec b, Vec c) {
#if !defined(TREADLE_BF16)
  return fma(a, b, c);
#else
  return _mm512_dpbf16_ps(c, reinterpret_cast<__m512bh>(a), reinterpret_cast<__m512bh>(b));
#endif
}
#endif

// The words of kWordDepth vectors that lie end to end along the depth.
inline Vec words_along(const Vec* values) {
#if !defined(TREADLE_BF16)
  return values[0];
#elif defined(TREADLE_AVX512)
  return reinterpret_cast<Vec>(_mm512_cvtne2ps_pbh(values[1], values[0]));
#else
  const Halves halves[] = {to_bf16(values[0]), to_bf16(values[1])};
  return load(reinterpret_cast<const float*>(halves));
#endif
}

template <int... kHalf>
Vec interleave_halves(Vec v, std::integer_sequence<int, kHalf...>) {
  using Both = uint16_t __attribute__((vector_size(sizeof(Vec))));
  const auto both = reinterpret_cast<Both>(v);
  return reinterpret_cast<Vec>(
      __builtin_shufflevector(both, both, (kHalf / 2 + kHalf % 2 * kLanes)...));
}

// The words of kWordDepth vectors whose lanes lie across the depth.
inline Vec words_across(const Vec* values) {
  if constexpr (kWordDepth == 1) return values[0];
  return interleave_halves(words_along(values), std::make_integer_sequence<int, 2 * kLanes>());
}

// The same for `count` columns of the rows at `from`, of which `depth` are left.
template <class Element>
[[gnu::always_inline]] inline Vec load_across(const Element* from, int64_t stride, int64_t depth,
                                              int64_t count) {
  Vec values[kWordDepth] = {};
  TREADLE_UNROLL
  for (int64_t k = 0; k < kWordDepth; ++k) {
    if (k < depth) values[k] = load(from + k * stride, count);
  }
  return words_across(values);
}

// Fills words_for(count) words with the elements of w from the one numbered `first` on. Both
// make whole blocks.
void read_words(const Matrix& w, int64_t first, int64_t count, float* to);

// The first `depth` columns of so many rows as words: where they lie, or in `scratch`.
Input rows_as_words(Input x, int64_t rows, int64_t depth, Scratch& scratch);

TREADLE_SET_END
