// The lanes are rows of w, transposed in registers as they are read. Each sum is still one chain
// in order of column, as in the tile kernel.
#include "backends/cpu/kernels/simd/linear_narrow.h"

#include <type_traits>

#include "backends/cpu/kernels/simd/pack.h"

TREADLE_SET_BEGIN
namespace {

// With short vectors, the latency of a single chain could not keep up with memory.
constexpr int64_t kGroups = kLanes == 4 ? 3 : 1, kRows = kGroups * kLanes;
constexpr int64_t kStreams = 2;

template <int kTokens>
[[gnu::always_inline]] inline void add_column(Vec column, Input x, int64_t k, Vec* sums) {
  TREADLE_UNROLL
  for (int t = 0; t < kTokens; ++t) sums[t] = fma(column, broadcast(x.row(t)[k]), sums[t]);
}

// The columns in 16 bytes of each of kLanes rows, from column k on.
template <int kTokens, class Element>
[[gnu::always_inline]] inline void add_columns(const Element* w, int64_t in, Input x, int64_t k,
                                               Vec* sums) {
  Vec words[4];
  load_four_columns([=](int i) { return w + k + i * in; }, words);
  TREADLE_UNROLL
  for (int64_t j = 0; j < 4; ++j) {
    if constexpr (std::is_same_v<Element, float>) {
      add_column<kTokens>(words[j], x, k + j, sums);
    } else {
      add_column<kTokens>(from_bits(to_bits(words[j]) << 16), x, k + 2 * j, sums);
      add_column<kTokens>(from_bits(to_bits(words[j]) & 0xffff0000), x, k + 2 * j + 1, sums);
    }
  }
}

template <class Element>
Vec gather_column(const Element* w, int64_t in) {
  Element column[kLanes];
  for (int i = 0; i < kLanes; ++i) column[i] = w[i * in];
  return load(column);
}

// kRows columns of y.
template <int kTokens, class Element>
void multiply_rows(Input x, const Element* w, int64_t in, const float* bias, Output y) {
  constexpr int64_t kStep = 16 / sizeof(Element);
  Vec sums[kGroups][kTokens] = {};
  // The next rows are fetched in several streams, which memory serves faster than one.
  const uintptr_t ahead = address_of(w + kRows * in);
  const int64_t stream_bytes = kRows * in * sizeof(Element) / kStreams;
  int64_t k = 0, fetched = 0;
  for (; k + kStep <= in; k += kStep) {
    TREADLE_UNROLL
    for (int64_t g = 0; g < kGroups; ++g) {
      TREADLE_UNROLL
      for (int64_t line = 0; line < kLanes / 4; ++line, ++fetched) {
        prefetch(ahead + fetched % kStreams * stream_bytes + fetched / kStreams * kLineBytes);
      }
      add_columns<kTokens>(w + g * kLanes * in, in, x, k, sums[g]);
    }
  }
  TREADLE_UNROLL
  for (int64_t g = 0; g < kGroups; ++g) {
    for (int64_t j = k; j < in; ++j) {
      add_column<kTokens>(gather_column(w + g * kLanes * in + j, in), x, j, sums[g]);
    }
    TREADLE_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      if (bias != nullptr) sums[g][t] += load(bias + g * kLanes);
      store(y.row(t) + g * kLanes, sums[g][t]);
    }
  }
}

template <class Element, int kTokens = kMaxNarrowTokens>
int64_t multiply_range(Input x, int64_t m, const Matrix& w, int64_t begin, int64_t end,
                       const float* bias, Output y) {
  if constexpr (kTokens > 1) {
    if (m < kTokens) return multiply_range<Element, kTokens - 1>(x, m, w, begin, end, bias, y);
  }
  int64_t row = begin;
  for (; row + kRows <= end; row += kRows) {
    multiply_rows<kTokens>(x, static_cast<const Element*>(w.data) + row * w.columns, w.columns,
                           bias == nullptr ? nullptr : bias + row, {y.data + row, y.stride});
  }
  return row;
}

}  // namespace

int64_t linear_narrow(Input x, int64_t m, const Matrix& w, int64_t begin, int64_t end,
                      const float* bias, Output y) {
  if (is_packed(w.dtype)) return linear_narrow_packed(x, m, w, begin, end, bias, y);
  return w.dtype == DType::bf16 ? multiply_range<uint16_t>(x, m, w, begin, end, bias, y)
                                : multiply_range<float>(x, m, w, begin, end, bias, y);
}

TREADLE_SET_END
