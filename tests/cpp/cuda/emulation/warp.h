// The instructions in which a warp's lanes exchange registers, as PTX defines them.
#pragma once

#include "backends/cuda/kernels/grid.h"

namespace treadle::cuda::host {

void meet_lanes();
uint64_t value_of_lane(uint64_t own, int lane);
uint32_t lanes_that_pass(bool passes);

// ldmatrix, once each lane has read the row that it names.
Words<4> deal_matrices(const Words<4>& row, bool transposed);
// mma.m16n8k16
void multiply_matrices(float* c, const Words<4>& a, uint32_t b0, uint32_t b1);

}  // namespace treadle::cuda::host
