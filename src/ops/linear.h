// Matrix products with a weight stored as checkpoints store it, w[N, K].
#pragma once

#include <optional>

#include "ops/shares.h"

namespace treadle::ops {

// (dy[T, N], w[N, K]) -> dx[T, K]
struct LinearInputGrad final : Op {
  std::optional<DType> dtype;  // If it is not dy's.

  explicit LinearInputGrad(std::optional<DType> dtype = {}) : dtype(dtype) {}
  std::string_view name() const override { return "linear_input_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0].dim(1) == in[1].dim(0), *this, in, "gradient and weight differ in width");
    return {in[0].with_dim(1, in[1].dim(1)).with_dtype(dtype.value_or(in[0].dtype()))};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return product_flops(in[0], in[1], sizes);
  }
};

// (dy[T, N], x[T, K]) -> dw[N, K]
struct LinearWeightGrad final : Op {
  std::string_view name() const override { return "linear_weight_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0].dim(0) == in[1].dim(0), *this, in, "gradient and input differ in rows");
    return {Type(wide(in[0].dtype()), {in[0].dim(1), in[1].dim(1)})};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return weight_grad_flops(in[0], in[1], sizes);
  }
};

// (dy[T, H * width]) -> [width], summed over tokens and heads.
struct BiasGrad final : Op {
  int64_t width;

  explicit BiasGrad(int64_t width) : width(width) {}
  std::string_view name() const override { return "bias_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    require(in[0].width() % width == 0, *this, in, "the width must divide the input's");
    return {Type(wide(in[0].dtype()), {width})};
  }
};

// (x[T, K], w[N, K], [bias[N]]) -> y[T, N] = x * w^T + bias
struct Linear final : Op {
  bool widens;  // Whether y is left unrounded, as logits are.

  explicit Linear(bool widens = false) : widens(widens) {}
  std::string_view name() const override { return "linear"; }
  bool is_row_wise() const override { return true; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2, 3);
    require(in[0].dim(1) == in[1].dim(1), *this, in, "input and weight differ in width");
    require(in.size() == 2 || in[2].dim(0) == in[1].dim(0), *this, in, "the bias does not fit");
    return {(widens ? wide(in[0]) : in[0]).with_dim(1, in[1].dim(0))};
  }

  // Separate nodes, so that a schedule can delay dw and a frozen weight can drop it.
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const DType dtype = graph.type(node.inputs[0]).dtype();
    Values grads = {graph.add(LinearInputGrad(dtype), {dy[0], node.inputs[1]}),
                    graph.add(LinearWeightGrad(), {dy[0], node.inputs[0]})};
    if (node.inputs.size() == 3) {
      grads.push_back(graph.add(BiasGrad(graph.type(dy[0]).width()), {dy[0]}));
    }
    return grads;
  }

  void shard(Sharder& s, const Node& node) const override {
    auto [inputs, state] = shard_product(s, node);
    if (node.inputs.size() == 3) inputs.push_back(own_bias(s, node.inputs[2], state));
    s.replace(node, node.op, inputs, state);
  }

  double flops(const Types& in, const Sizes& sizes) const override {
    return product_flops(in[0], in[1], sizes);
  }
};

}  // namespace treadle::ops
