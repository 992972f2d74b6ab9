#include "graph/type.h"

#include <algorithm>

#include "base/error.h"

namespace treadle {

std::string_view dtype_name(DType dtype) {
  switch (dtype) {
    case DType::i32: return "i32";
    case DType::bf16: return "bf16";
    case DType::f32: return "f32";
    case DType::f64: return "f64";
    case DType::nf4: return "nf4";
    case DType::mxfp4: return "mxfp4";
  }
  return "?";
}

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}

std::string to_string(const Shape& shape) {
  std::string text;
  for (int64_t size : shape) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

Dim Dim::symbol(std::string name) {
  Dim dim(1);
  dim.symbol_ = std::move(name);
  return dim;
}

int64_t Dim::size() const {
  if (!is_fixed()) throw GraphError("the dimension {} has no fixed size", str());
  return factor_;
}

int64_t Dim::size(const Sizes& sizes) const {
  if (is_fixed()) return factor_;
  const auto found = sizes.find(symbol_);
  if (found == sizes.end()) throw GraphError("the batch gives no size for {}", symbol_);
  return factor_ * std::min(found->second, limit_);
}

Dim Dim::times(int64_t factor) const {
  Dim dim = *this;
  dim.factor_ *= factor;
  return dim;
}

Dim Dim::over(int64_t divisor) const {
  if (factor_ % divisor != 0) throw GraphError("{} is no multiple of {}", str(), divisor);
  Dim dim = *this;
  dim.factor_ /= divisor;
  return dim;
}

Dim Dim::at_most(int64_t limit) const {
  if (is_fixed()) return std::min(factor_, limit);
  Dim dim = *this;
  dim.limit_ = std::min(limit_, limit / factor_);
  return dim;
}

std::string Dim::str() const {
  if (is_fixed()) return std::to_string(factor_);
  const std::string base =
      limit_ == kNoLimit ? symbol_ : "min(" + symbol_ + "," + std::to_string(limit_) + ")";
  return factor_ == 1 ? base : std::to_string(factor_) + "*" + base;
}

const Dim& Type::dim(size_t index) const {
  if (index >= dims_.size()) throw GraphError("{} has too few dimensions", str());
  return dims_[index];
}

Shape Type::shape(const Sizes& sizes) const {
  Shape shape;
  shape.reserve(dims_.size());
  for (const Dim& dim : dims_) shape.push_back(dim.size(sizes));
  return shape;
}

Type Type::with_dim(size_t index, Dim dim) const {
  Type type = *this;
  type.dims_.at(index) = std::move(dim);
  return type;
}

std::string Type::str() const {
  std::string text;
  for (const Dim& dim : dims_) text += (text.empty() ? "" : ",") + dim.str();
  return std::string(dtype_name(dtype_)) + "[" + text + "]";
}

}  // namespace treadle
