#include "backends/cpu/kernels/blocks.h"

#include <algorithm>

#include "backends/cpu/kernels/parallel.h"

namespace treadle::cpu {
namespace {

constexpr int64_t kSize = block_size(DType::nf4);

void quantize_block(const float* values, int64_t count, uint8_t* block) {
  constexpr float kLeastScale = 1e-38F;
  std::array<float, kSize> scaled{};
  std::copy_n(values, count, scaled.begin());
  // As integers, magnitudes keep their order and NaN is the largest, so that it is not lost.
  int32_t largest = 0;
  for (float value : scaled) largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  std::memcpy(block, &largest, sizeof(largest));

  const float inverse = largest == 0 ? 0 : 1 / std::max(std::bit_cast<float>(largest), kLeastScale);
  for (float& value : scaled) value *= inverse;
  std::array<int32_t, kSize> codes{};
  for (size_t code = 1; code < Nf4::kValues.size(); ++code) {
    const float bound = (Nf4::kValues[code - 1] + Nf4::kValues[code]) / 2;
    for (int64_t i = 0; i < kSize; ++i) codes[i] += scaled[i] > bound;
  }
  write_codes(block + Nf4::kScaleBytes, kSize, [&](int64_t i) { return codes[i]; });
}

}  // namespace

void quantize_nf4(const float* values, int64_t count, uint8_t* blocks) {
  parallel_for(ceil_div(count, kSize), 8 * count, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      quantize_block(values + i * kSize, std::min(kSize, count - i * kSize),
                     blocks + i * dtype_bytes(DType::nf4));
    }
  });
}

}  // namespace treadle::cpu
