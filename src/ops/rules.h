// What the ops' rules have in common.
#pragma once

#include <string>
#include <string_view>

#include "graph/sharder.h"

namespace treadle::ops {

// The dtype of sums over values of this one, and of whatever else bf16 is too coarse for: logits,
// log-probabilities, losses and the parameters' gradients.
inline DType wide(DType dtype) { return dtype == DType::bf16 ? DType::f32 : dtype; }
inline Type wide(const Type& type) { return type.with_dtype(wide(type.dtype())); }

// Throws GraphError, naming the op, the rule and the input types, unless `holds`.
void require(bool holds, const Op& op, const Types& in, std::string_view rule);
// Requires from `least` to `most` inputs.
void require_inputs(const Op& op, const Types& in, size_t least, size_t most);
inline void require_inputs(const Op& op, const Types& in, size_t count) {
  require_inputs(op, in, count, count);
}

inline bool is_index_list(const Type& type) {
  return type.dtype() == DType::i32 && type.rank() == 1;
}

// The arithmetic of taking each row of `x` through a matrix with the last two dimensions of `w`.
inline double product_flops(const Type& x, const Type& w, const Sizes& sizes) {
  return 2.0 * x.dim(0).size(sizes) * w.dim(w.rank() - 2).size() * w.width();
}
// Of dy^T * x.
inline double weight_grad_flops(const Type& dy, const Type& x, const Sizes& sizes) {
  return 2.0 * dy.dim(0).size(sizes) * dy.width() * x.width();
}

inline OpCost at_rate(OpCost cost, OpCost::Rate rate) {
  cost.rate = rate;
  return cost;
}

// The sharding rule of (x, w, ...) -> x * w^T. Returns the first two inputs and the product's
// shard state.
std::pair<Values, ShardState> shard_product(Sharder& s, const Node& node);

// The shortest text that reads back as the same float.
std::string number_text(double value);

}  // namespace treadle::ops
