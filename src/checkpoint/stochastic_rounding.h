// Rounding that keeps, on average, a change smaller than the narrow type's resolution.
#pragma once

#include "backends/tensor.h"

namespace treadle {

// Takes each element of the fp32 `x` to one of its two neighbours in bf16 or fp16, with the odds
// that make the mean exact. A value that the type holds stays as it is. The draws depend only on
// `key` and the element's place.
Tensor round_stochastically(const Tensor& x, at::ScalarType dtype, std::string_view key);

}  // namespace treadle
