// The narrow part of ATen that the engine uses. This header is precompiled.
#pragma once

#include <ATen/TensorOperators.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/full.h>
#include <ATen/ops/where.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/error.h"
#include "graph/type.h"

namespace treadle {

using Tensor = at::Tensor;
using TensorMap = std::map<std::string, Tensor, std::less<>>;

// A packed value is a tensor of bytes, whose type tells its format.
inline at::ScalarType scalar_type(DType dtype) {
  switch (dtype) {
    case DType::i32: return at::kInt;
    case DType::bf16: return at::kBFloat16;
    case DType::f32: return at::kFloat;
    case DType::f64: return at::kDouble;
    case DType::nf4: return at::kByte;
    case DType::mxfp4: return at::kChar;
  }
  return at::kFloat;
}

inline DType dtype_of(const Tensor& tensor) {
  for (DType dtype : {DType::f32, DType::bf16, DType::nf4, DType::mxfp4, DType::i32, DType::f64}) {
    if (scalar_type(dtype) == tensor.scalar_type()) return dtype;
  }
  throw GraphError("a graph cannot hold {}", c10::toString(tensor.scalar_type()));
}

// Between a number of elements and the length of a tensor that holds them.
inline int64_t length_for(DType dtype, int64_t count) {
  return is_packed(dtype) ? byte_size(dtype, count) : count;
}
inline int64_t elements_in(DType dtype, int64_t length) {
  return is_packed(dtype) ? length / dtype_bytes(dtype) * block_size(dtype) : length;
}

// Of the tensor that holds a value.
inline Shape tensor_shape(const Type& type, const Sizes& sizes = {}) {
  Shape shape = type.shape(sizes);
  if (!shape.empty()) shape.back() = length_for(type.dtype(), shape.back());
  return shape;
}

template <typename T>
Tensor to_tensor(const std::vector<T>& values) {
  Tensor tensor = at::empty({std::ssize(values)}, c10::CppTypeToScalarType<T>::value);
  if (!values.empty()) std::memcpy(tensor.data_ptr(), values.data(), tensor.nbytes());
  return tensor;
}

// The elements of a contiguous CPU tensor.
template <typename T>
std::span<T> elements(const Tensor& tensor) {
  return {tensor.data_ptr<T>(), static_cast<size_t>(tensor.numel())};
}

}  // namespace treadle
