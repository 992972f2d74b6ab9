// Picks the largest of a row of scores without sorting.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/simd/target.h"

TREADLE_SET_BEGIN

// Writes the indices of the k largest of scale * scores[n] in ascending order, for 0 < k <= n.
// Ties go to the lower index, -0 equals +0, and NaN ranks last.
void select_top_k(const float* scores, int64_t n, float scale, int64_t k, int32_t* indices);

TREADLE_SET_END
