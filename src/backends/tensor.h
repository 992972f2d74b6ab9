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

inline at::ScalarType scalar_type(DType dtype) {
  switch (dtype) {
    case DType::i32: return at::kInt;
    case DType::bf16: return at::kBFloat16;
    case DType::f32: return at::kFloat;
    case DType::f64: return at::kDouble;
  }
  return at::kFloat;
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
