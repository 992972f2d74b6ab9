// Weights of any dtype as fp32.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/simd/target.h"

TREADLE_SET_BEGIN

// to[count] = the elements of w from the one numbered `first` on. Both make whole blocks.
void widen_run(const Matrix& w, int64_t first, int64_t count, float* to);

TREADLE_SET_END
