// Losses over the targets' log-probabilities. Each is a weighted sum; the trainer divides by the
// step's count, so no result depends on how a step is cut into micro-batches.
#pragma once

#include "ops/elementwise.h"

namespace treadle::ops {

// A loss's outputs begin with its value and with its slope in the first input.
struct Loss : Op {
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(Multiply(), {node.outputs[1], dy[0]})};
  }
};

// (logprobs[N], weights[N]) -> (-sum(weights * logprobs), slope[N])
struct CrossEntropy final : Loss {
  std::string_view name() const override { return "cross_entropy"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0] == in[1], *this, in, "needs a weight for each target");
    return {Type(in[0].dtype(), {}), in[0]};
  }
};

// (logprobs, weights, old, ref, advantages, sequences) -> (loss, slope, kl, clipped), all [N] but
// the loss, which is
//
//   sum(weights * (beta * kl - min(ratio * A, clip(ratio, 1 - low, 1 + high) * A)))
//
// with ratio = exp(logprobs - old), and kl = exp(d) - d - 1 for d = ref - logprobs. Where `old` is
// NaN, the log-probability itself stands in, detached. `sequences` numbers each target's sequence
// below N; with `per_sequence` the exponent of the ratio is its mean over that sequence.
struct PolicyLoss final : Loss {
  double low = 0.2;
  double high = 0.2;
  double beta = 0;
  bool per_sequence = false;

  std::string_view name() const override { return "policy_loss"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6);
    for (size_t i = 1; i < 5; ++i) require(in[i] == in[0], *this, in, "needs equal lists");
    require(in[5] == in[0].with_dtype(DType::i32), *this, in, "needs each target's sequence");
    return {Type(in[0].dtype(), {}), in[0], in[0], in[0]};
  }
  // A sequence may lie on several ranks.
  void shard(Sharder& s, const Node& node) const override {
    if (!per_sequence) return Op::shard(s, node);
    Values inputs;
    for (Value input : node.inputs) inputs.push_back(s.all_rows(s.whole(input)));
    const Values out = s.graph.append(node.op, inputs);
    const Dim targets = s.model.type(node.inputs[0]).dim(0);
    for (size_t i = 0; i < out.size(); ++i) {
      s.define(node.outputs[i], i == 0 ? s.over_cp(out[i]) : s.own_rows(out[i], targets),
               ShardState::whole);
    }
  }
};

}  // namespace treadle::ops
