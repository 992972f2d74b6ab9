// The divergence of a student's next-token distribution P from a teacher's T, over the whole
// vocabulary. Both are softmax(h * w^T / temperature), and are made a chunk of rows at a time.
#pragma once

#include "ops/head.h"

namespace treadle::ops {

// For `beta` 1 it is KL(P || T), and for 0 KL(T || P). Between them it is
// beta KL(T || M) + (1 - beta) KL(P || M), with M = beta T + (1 - beta) P.
//
// A row's statistics are the two log-sum-exps, and the sum of P times the slope in P. Where ranks
// divide the vocabulary, all their statistics come as one input, rank after rank.
struct DivergenceBase : HeadBase {
  static constexpr int64_t kStatistics = 3;
  double beta;
  double teacher_soft_cap = 0;

  DivergenceBase(double temperature, double beta) : HeadBase(temperature), beta(beta) {}
  OpCost cost(const Operands& o) const override {
    OpCost cost = with_logits(Op::cost(o), o.in[0], o.in[1], o.sizes);
    cost.scratch_bytes *= 4;  // Both models' logits, and two tensors that are made of them.
    return cost;
  }
};

// (h, w, teacher's h, teacher's w, statistics, ddivergence) -> (dh, dw)
struct DivergenceGrad final : DivergenceBase {
  explicit DivergenceGrad(const DivergenceBase& op) : DivergenceBase(op) {}
  std::string_view name() const override { return "divergence_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6);
    return {in[0], in[1].with_dtype(wide(in[0].dtype()))};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 3 * product_flops(in[0], in[1], sizes) + product_flops(in[2], in[3], sizes);
  }
};

// (h[N, D], w[V, D], teacher's h[N, E], teacher's w[V, E]) -> (divergence[N], statistics[N, 3])
// Given every share's statistics as a fifth input, it gives its own share's terms.
struct Divergence final : DivergenceBase {
  SharedGroups shares;  // Null if w is the whole vocabulary.

  using DivergenceBase::DivergenceBase;
  std::string_view name() const override { return "divergence"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4, 5);
    require(in[0].dim(1) == in[1].dim(1) && in[2].dim(1) == in[3].dim(1), *this, in,
            "input and weight differ in width");
    require(in[0].dim(0) == in[2].dim(0) && in[1].dim(0) == in[3].dim(0), *this, in,
            "student and teacher differ in rows or vocabulary");
    const DType dtype = wide(in[0].dtype());
    return {Type(dtype, {in[0].dim(0)}), Type(dtype, {in[0].dim(0), kStatistics})};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values& in = node.inputs;
    const Value own = node.outputs[1], all = shares ? graph.add(AllGather(shares), {own}) : own;
    return graph.add_all(DivergenceGrad(*this), {in[0], in[1], in[2], in[3], all, dy[0]});
  }
  void shard(Sharder& s, const Node& node) const override {
    const Values& old = node.inputs;
    Values in = {s.varying(old[0]), s.local(old[1]), s.whole(old[2]), s.local(old[3])};
    const auto own = std::make_shared<Divergence>(*this);
    if (s.mesh.tp > 1) {
      own->shares = s.groups(Axis::tp);
      in.push_back(s.graph.add(AllGather(own->shares), {s.graph.append(node.op, in)[1]}));
    }
    s.replace(node, own, in, ShardState::partial);
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return product_flops(in[0], in[1], sizes) + product_flops(in[2], in[3], sizes);
  }
};

}  // namespace treadle::ops
