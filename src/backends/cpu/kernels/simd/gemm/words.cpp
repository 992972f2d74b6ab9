#include "backends/cpu/kernels/simd/gemm/words.h"

#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/gemm/codes.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kVectorDepth = kLanes * kWordDepth;

template <class Format>
void unpack(const uint8_t* block, int64_t count, float* to) {
  constexpr int64_t kSize = block_size(Format::kDType);
  for (int64_t done = 0; done < count; done += kSize, block += dtype_bytes(Format::kDType)) {
    const Vec scale = broadcast(Format::scale(block));
    TREADLE_UNROLL
    for (int64_t run = 0; run < kSize / kRun; ++run) {
      Vec values[kRun / kLanes];
      look_up_run<Format>(block + Format::kScaleBytes + run * kRunBytes, scale, values);
      TREADLE_UNROLL
      for (int64_t i = 0; i < kRun / kLanes; i += kWordDepth, to += kLanes)
        store(to, words_along(values + i));
    }
  }
}

template <class Element>
void convert(const Element* from, int64_t count, float* to) {
  const auto words_at = [&](int64_t first, int64_t left) {
    Vec values[kWordDepth] = {};
    TREADLE_UNROLL
    for (int64_t i = 0; i < kWordDepth; ++i) {
      if (left > i * kLanes)
        values[i] = load(from + first + i * kLanes, std::min(left - i * kLanes, kLanes));
    }
    return words_along(values);
  };
  int64_t i = 0;
  for (; i + kVectorDepth <= count; i += kVectorDepth, to += kLanes)
    store(to, words_at(i, kVectorDepth));
  if (i < count) store(to, words_at(i, count - i), words_for(count - i));
}

}  // namespace

void read_words(const Matrix& w, int64_t first, int64_t count, float* to) {
  const uint8_t* const from = static_cast<const uint8_t*>(w.data) + byte_size(w.dtype, first);
  if (w.dtype == DType::nf4) return unpack<Nf4>(from, count, to);
  if (w.dtype == DType::mxfp4) return unpack<Mxfp4>(from, count, to);
  if (w.dtype == DType::f32) return convert(static_cast<const float*>(w.data) + first, count, to);
  convert(static_cast<const uint16_t*>(w.data) + first, count, to);
}

Input rows_as_words(Input x, int64_t rows, int64_t depth, Scratch& scratch) {
  if (kOperandDType == DType::f32) return x;
  const int64_t stride = odd_lines(words_for(depth));
  float* const words = scratch.reserve(rows * stride);
  for (int64_t i = 0; i < rows; ++i) convert(x.row(i), depth, words + i * stride);
  return {words, stride};
}

#if !defined(TREADLE_BF16)
void widen(const Matrix& w, float* y) {
  const int64_t size = block_size(w.dtype), count = w.rows * w.columns;
  parallel_for(count / size, count / kLanes, [&](int64_t begin, int64_t end) {
    read_words(w, begin * size, (end - begin) * size, y + begin * size);
  });
}
#endif

TREADLE_SET_END
