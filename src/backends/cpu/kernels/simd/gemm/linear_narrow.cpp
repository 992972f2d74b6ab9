// The lanes are rows of w, transposed in registers as they are read. Each sum is still one chain
// in order of column, as in the tile kernel.
#include "backends/cpu/kernels/simd/gemm/linear_narrow.h"

#include <type_traits>

#include "backends/cpu/kernels/simd/gemm/words.h"
#include "backends/cpu/kernels/simd/pack.h"

#if !defined(TREADLE_AMX)
TREADLE_SET_BEGIN
namespace {

constexpr int64_t kStreams = 2;

// Adds `count` words of x from word k on. `columns` are 32-bit columns of w.
template <class Element, int kTokens>
[[gnu::always_inline]] inline void add_columns(const Vec* columns, Input x, int64_t k,
                                               int64_t count, Vec (&sums)[kTokens]) {
  TREADLE_UNROLL
  for (int64_t j = 0; j < kColumnsAtOnce; ++j) {
    if constexpr (std::is_same_v<Element, Operand>) {
      if (j < count) add_column(columns[j], x, k + j, sums);
    } else {
      if (2 * j < count) add_column(low_halves(columns[j]), x, k + 2 * j, sums);
      if (2 * j + 1 < count) add_column(high_halves(columns[j]), x, k + 2 * j + 1, sums);
    }
  }
}

template <class Element, int kTokens, int kGroups>
void multiply_rows(Input x, const Element* w, int64_t in, Output y) {
  constexpr int64_t kRows = kGroups * kLanes, kBytes = kColumnsAtOnce * sizeof(float);
  constexpr int64_t kStep = kBytes / sizeof(Element);
  Vec sums[kGroups][kTokens] = {}, columns[kColumnsAtOnce];
  // The next rows are fetched in several streams, which memory serves faster than one.
  const uintptr_t ahead = address_of(w + kRows * in);
  const int64_t stream_bytes = kRows * in * sizeof(Element) / kStreams;
  int64_t k = 0, fetched = 0;
  for (; k + kStep <= in; k += kStep) {
    TREADLE_UNROLL
    for (int64_t g = 0; g < kGroups; ++g) {
      TREADLE_UNROLL
      for (int64_t line = 0; line < kLanes * kBytes / kLineBytes; ++line, ++fetched) {
        prefetch(ahead + fetched % kStreams * stream_bytes + fetched / kStreams * kLineBytes);
      }
      load_columns([=](int i) { return w + k + (g * kLanes + i) * in; }, columns);
      add_columns<Element>(columns, x, k / kWordDepth, kStep / kWordDepth, sums[g]);
    }
  }
  TREADLE_UNROLL
  for (int64_t g = 0; g < kGroups; ++g) {
    if (k == in) break;
    Vec last[kColumnsAtOnce];
    load_last_columns([=](int i) { return w + k + (g * kLanes + i) * in; },
                      (in - k) * sizeof(Element), last);
    add_columns<Element>(last, x, k / kWordDepth, words_for(in - k), sums[g]);
  }
  store_sums(sums, y);
}

template <class Element>
void multiply_all(Input x, int64_t m, const Matrix& w, Output y) {
  with_constant<kMaxNarrowTokens>(m, [&](auto tokens) {
    constexpr int kGroups = kLanes == 4 ? 3 : 1;
    for_each_row_group<kGroups>(w, y, [&](auto groups, const Matrix& rows, Output own) {
      multiply_rows<Element, decltype(tokens)::value, decltype(groups)::value>(
          x, static_cast<const Element*>(rows.data), w.columns, own);
    });
  });
}

}  // namespace

void linear_narrow(Input x, int64_t m, const Matrix& w, Output y) {
  if (is_packed(w.dtype)) return linear_narrow_packed(x, m, w, y);
  (w.dtype == DType::bf16 ? multiply_all<uint16_t> : multiply_all<Operand>)(x, m, w, y);
}

TREADLE_SET_END
#endif
