// The type of a value: an element type and dimensions, some known only when a batch arrives.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace treadle {

// The last two are for frozen weights, and are packed: a block of elements is stored as one scale
// and a 4-bit code for each. A row is made of whole blocks.
enum class DType { i32, bf16, f32, f64, nf4, mxfp4 };

std::string_view dtype_name(DType dtype);
constexpr bool is_packed(DType dtype) { return dtype == DType::nf4 || dtype == DType::mxfp4; }
constexpr bool is_floating(DType dtype) { return dtype != DType::i32 && !is_packed(dtype); }

constexpr int64_t block_size(DType dtype) {
  return dtype == DType::nf4 ? 64 : dtype == DType::mxfp4 ? 32 : 1;
}
// Of one element, or if it is packed of one block.
constexpr int64_t dtype_bytes(DType dtype) {
  switch (dtype) {
    case DType::bf16: return 2;
    case DType::f64: return 8;
    case DType::nf4: return 4 + 32;
    case DType::mxfp4: return 1 + 16;
    default: return 4;
  }
}
// Of `count` elements, which make whole blocks.
constexpr int64_t byte_size(DType dtype, int64_t count) {
  return count / block_size(dtype) * dtype_bytes(dtype);
}

using Shape = std::vector<int64_t>;
int64_t element_count(const Shape& shape);
std::string to_string(const Shape& shape);

// The size of each symbol in one batch.
using Sizes = std::map<std::string, int64_t, std::less<>>;

// A fixed size, or `factor * min(symbol, limit)`.
class Dim {
 public:
  Dim(int64_t size) : factor_(size) {}  // Implicit, so that a shape reads {tokens, 576}.
  static Dim symbol(std::string name);

  bool is_fixed() const { return symbol_.empty(); }
  // Throws unless the size is fixed.
  int64_t size() const;
  int64_t size(const Sizes& sizes) const;

  Dim times(int64_t factor) const;
  // Throws unless it is a multiple of `divisor`.
  Dim over(int64_t divisor) const;
  Dim at_most(int64_t limit) const;

  std::string str() const;
  bool operator==(const Dim&) const = default;

 private:
  static constexpr int64_t kNoLimit = std::numeric_limits<int64_t>::max();

  int64_t factor_;
  int64_t limit_ = kNoLimit;
  std::string symbol_;
};

class Type {
 public:
  Type(DType dtype, std::vector<Dim> dims) : dtype_(dtype), dims_(std::move(dims)) {}

  DType dtype() const { return dtype_; }
  size_t rank() const { return dims_.size(); }
  const std::vector<Dim>& dims() const { return dims_; }
  const Dim& dim(size_t index) const;
  // The last dimension, which must be fixed.
  int64_t width() const { return dim(rank() - 1).size(); }
  Shape shape(const Sizes& sizes) const;

  Type with_dtype(DType dtype) const { return {dtype, dims_}; }
  Type with_dim(size_t index, Dim dim) const;

  // Such as "f32[tokens,576]".
  std::string str() const;
  bool operator==(const Type&) const = default;

 private:
  DType dtype_;
  std::vector<Dim> dims_;
};

using Types = std::vector<Type>;

}  // namespace treadle
