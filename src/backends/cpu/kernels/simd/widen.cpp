#include "backends/cpu/kernels/simd/widen.h"

#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/codes.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

template <class Format>
void unpack(const uint8_t* block, int64_t count, float* to) {
  constexpr int64_t kRuns = block_size(Format::kDType) / kRun;
  for (const float* const end = to + count; to < end; block += dtype_bytes(Format::kDType)) {
    const Vec scale = broadcast(Format::scale(block));
    TREADLE_UNROLL
    for (int64_t run = 0; run < kRuns; ++run, to += kRun) {
      Vec values[kRun / kLanes];
      look_up_run<Format>(block + Format::kScaleBytes + run * kRunBytes, values);
      TREADLE_UNROLL
      for (int64_t i = 0; i < kRun / kLanes; ++i) store(to + i * kLanes, values[i] * scale);
    }
  }
}

}  // namespace

void widen_run(const Matrix& w, int64_t first, int64_t count, float* to) {
  const uint8_t* const from = static_cast<const uint8_t*>(w.data) + byte_size(w.dtype, first);
  if (w.dtype == DType::nf4) return unpack<Nf4>(from, count, to);
  if (w.dtype == DType::mxfp4) return unpack<Mxfp4>(from, count, to);
  if (w.dtype == DType::f32)
    return void(std::copy_n(static_cast<const float*>(w.data) + first, count, to));
  const uint16_t* const halves = static_cast<const uint16_t*>(w.data) + first;
  for_each_vector(0, count, [&](int64_t i, auto n) { store(to + i, load(halves + i, n), n); });
}

void widen(const Matrix& w, float* y) {
  const int64_t size = block_size(w.dtype), count = w.rows * w.columns;
  parallel_for(count / size, count / kLanes, [&](int64_t begin, int64_t end) {
    widen_run(w, begin * size, (end - begin) * size, y + begin * size);
  });
}

TREADLE_SET_END
