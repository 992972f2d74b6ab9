// The three GEMMs of kernels.h, on activations that are some of the columns of wider tensors.
// Inside a parallel region they keep to the calling thread.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/simd/target.h"

TREADLE_SET_BEGIN

// Rows that begin `stride` floats apart.
template <class Float>
struct Strided {
  Float* data = nullptr;
  int64_t stride = 0;

  Float* row(int64_t index) const { return data + index * stride; }
  Strided from_row(int64_t index) const { return {row(index), stride}; }
};

using Input = Strided<const float>;
using Output = Strided<float>;

// Both are invariant. An addend is laid out like dx.
void strided_linear(Input x, int64_t m, const Matrix& w, const float* bias, Output y);
void strided_linear_input_grad(Input dy, int64_t m, const Matrix& w, const float* addend,
                               Output dx);

void strided_linear_weight_grad(Input dy, Input x, int64_t m, int64_t out, int64_t in, float* dw);

// `rows` rows of w from row `first` on, which may lie in the matrices that follow w.
inline Matrix row_block(const Matrix& w, int64_t first, int64_t rows) {
  return {static_cast<const char*>(w.data) + byte_size(w.dtype, first * w.columns), w.dtype, rows,
          w.columns};
}

TREADLE_SET_END
