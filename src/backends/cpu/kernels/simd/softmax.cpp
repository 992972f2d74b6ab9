// Softmax over the vocabulary, for the log-prob head.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kCostPerVector = 25;

// Sums move to fp64 this often, or one likely token would swallow the many unlikely ones.
constexpr int64_t kBlock = 32 * kLanes;

void row_stats(const float* logits, int64_t width, float inverse_temperature, float* lse,
               float* entropy) {
  const float peak = max_of(logits, width) * inverse_temperature;
  double total = 0, weighted = 0;
  for (int64_t begin = 0; begin < width; begin += kBlock) {
    Vec block_total = {}, block_weighted = {};
    for_each_vector(begin, std::min(begin + kBlock, width), [&](int64_t i, auto count) {
      // The floor keeps a logit of minus infinity from giving 0 * infinity.
      const Vec z = max(broadcast(-100), load(logits + i, count) * inverse_temperature - peak);
      const Vec weights = first_lanes(exp(z), count);
      block_total += weights;
      block_weighted = fma(weights, z, block_weighted);
    });
    total += sum_of_lanes(block_total);
    weighted += sum_of_lanes(block_weighted);
  }
  const double log_total = std::log(total);
  *lse = static_cast<float>(peak + log_total);
  *entropy = static_cast<float>(log_total - weighted / total);
}

}  // namespace

void softmax_stats(const float* logits, int64_t rows, int64_t width, float inverse_temperature,
                   float* lse, float* entropy) {
  parallel_for(rows, rows * width / kLanes * kCostPerVector, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      row_stats(logits + row * width, width, inverse_temperature, lse + row, entropy + row);
    }
  });
}

void scaled_softmax(const float* logits, int64_t rows, int64_t width, float inverse_temperature,
                    const float* lse, const float* scales, float* y) {
  parallel_for(rows, rows * width / kLanes * kCostPerVector, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float shift = lse[row], scale = scales[row];
      for_each_vector(row * width, (row + 1) * width, [=](int64_t i, auto count) {
        store(y + i, scale * exp(load(logits + i, count) * inverse_temperature - shift), count);
      });
    }
  });
}

TREADLE_SET_END
