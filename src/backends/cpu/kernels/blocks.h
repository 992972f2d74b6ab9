// The packed dtypes in memory. An element is its code's value times its block's scale, in fp32.
//
// A block is its scale and then its codes, in runs of 32. Byte j of a run has the code of element j
// in its low half, and that of element j + 16 in its high half.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "graph/type.h"

namespace treadle::cpu {

constexpr int64_t kRun = 32, kRunBytes = kRun / 2;

// The scale is the block's largest magnitude. The values are quantiles of a normal distribution.
struct Nf4 {
  static constexpr DType kDType = DType::nf4;
  static constexpr int64_t kScaleBytes = 4;
  static constexpr std::array<float, 16> kValues = {
      -1.0F,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F,
      -0.091050036F, 0.0F,        0.0795803F,   0.1609302F,  0.2461123F,   0.33791524F,
      0.44070983F,   0.562617F,   0.72295684F,  1.0F};

  static float scale(const uint8_t* block) {
    float value = 0;
    std::memcpy(&value, block, sizeof(value));
    return value;
  }
};

// The scale is a power of two, given by its exponent plus 127. The values are floats of 4 bits.
struct Mxfp4 {
  static constexpr DType kDType = DType::mxfp4;
  static constexpr int64_t kScaleBytes = 1;
  static constexpr std::array<float, 16> kValues = {0,     0.5,  1,  1.5,  2,  3,  4,  6,
                                                    -0.0F, -0.5, -1, -1.5, -2, -3, -4, -6};

  static float scale(const uint8_t* block) { return std::bit_cast<float>(uint32_t{*block} << 23); }
};

// Writes the codes of one block of `size` elements, where code(i) is that of element i.
template <class Code>
void write_codes(uint8_t* codes, int64_t size, const Code& code) {
  for (int64_t first = 0; first < size; first += kRun) {
    for (int64_t i = first; i < first + kRunBytes; ++i)
      *codes++ = code(i) | code(i + kRunBytes) << 4;
  }
}

// With the codes and scales that bitsandbytes gives. Zeros fill the last block.
void quantize_nf4(const float* values, int64_t count, uint8_t* blocks);

}  // namespace treadle::cpu
