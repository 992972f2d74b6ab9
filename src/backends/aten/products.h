// Matrix products as tensor cores do them: operands in their own precision, sums in fp32.
//
// `a` and `b` are matrices, or equally many of them, and `b` is rounded to a's dtype. On the CPU,
// where ATen has no such products, the operands are widened instead, which sums the same terms.
#pragma once

#include "backends/tensor.h"

namespace treadle::aten {

Tensor product(const Tensor& a, const Tensor& b, at::ScalarType dtype);
// For single matrices.
void write_product(const Tensor& out, const Tensor& a, const Tensor& b);
void add_product(const Tensor& sum, const Tensor& a, const Tensor& b);

// The same in a dtype for sums: fp32 for bf16.
inline Tensor widened(const Tensor& x) {
  return x.scalar_type() == at::kBFloat16 ? x.to(at::kFloat) : x;
}

// cuBLAS's grouped products and flash attention want rows that begin at multiples of 16 bytes.
// Pads the last `dims` dimensions of a contiguous bf16 tensor with zeros until they do.
Tensor aligned(const Tensor& x, int64_t dims = 1);

}  // namespace treadle::aten
