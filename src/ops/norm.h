// RMS norm and layer norm. The weight's width may divide the input's: each head is normed alone.
#pragma once

#include "ops/linear.h"

namespace treadle::ops {

struct NormBase : Op {
  double eps;
  bool centered;  // Layer norm subtracts the mean.

  NormBase(double eps, bool centered) : eps(eps), centered(centered) {}
  std::string attributes() const override {
    return (centered ? "layer " : "rms ") + number_text(eps);
  }
};

// (dy, x, weight) -> (dx, dweight)
struct NormGrad final : NormBase {
  using NormBase::NormBase;
  std::string_view name() const override { return "norm_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {in[1], in[2].with_dtype(wide(in[0].dtype()))};
  }
};

// (x[T, H * D], weight[D], [bias[D]]) -> y
struct Norm final : NormBase {
  using NormBase::NormBase;
  std::string_view name() const override { return "norm"; }
  bool is_row_wise() const override { return true; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2, 3);
    require(in[0].width() % in[1].width() == 0, *this, in, "the weight must divide the width");
    require(in[1] == in.back(), *this, in, "weight and bias differ");
    return {in[0]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Values grads = graph.add_all(NormGrad(eps, centered), {dy[0], node.inputs[0], node.inputs[1]});
    if (node.inputs.size() == 3) {
      grads.push_back(graph.add(BiasGrad(graph.type(node.inputs[2]).width()), {dy[0]}));
    }
    return grads;
  }
  void shard(Sharder& s, const Node& node) const override {
    const Values& in = node.inputs;
    const bool spans_ranks = s.mesh.tp > 1 && s.state(in[0]) == ShardState::columns &&
                             s.model.type(in[0]).width() == s.model.type(in[1]).width();
    if (!spans_ranks) return s.shard_alike(node);
    Values inputs = {s.all_columns(in[0])};
    for (size_t i = 1; i < in.size(); ++i) inputs.push_back(s.whole(in[i]));
    s.define(node.outputs[0], s.own_columns(s.graph.append(node.op, inputs)[0]),
             ShardState::columns);
  }
  bool is_cheap() const override { return true; }
};

}  // namespace treadle::ops
