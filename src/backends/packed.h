// Tensors of the packed dtypes. cpu/kernels/blocks.h has their layout.
#pragma once

#include "backends/device.h"

namespace treadle {

// What the 16 codes of a packed dtype stand for, in fp32.
Tensor code_values(DType dtype, Device device);

inline bool is_packed(const Tensor& x) {
  return x.scalar_type() == scalar_type(DType::nf4) || x.scalar_type() == scalar_type(DType::mxfp4);
}

// `count` elements of a flat tensor of any dtype, from `first` on, with the rest of their last
// block.
Tensor run_of(const Tensor& flat, int64_t first, int64_t count);

// These two take flat tensors on the host.
Tensor quantize_nf4(const Tensor& values);
// The first `count` values, in fp32.
Tensor unpack(const Tensor& blocks, int64_t count);

}  // namespace treadle
