// Losses over the targets' log-probabilities. Each is a weighted sum; the trainer divides by the
// step's count, so no result depends on how a step is cut into micro-batches.
#pragma once

#include <array>
#include <optional>

#include "ops/elementwise.h"

namespace treadle::ops {

// A loss's outputs begin with its value and with its slope in the first input.
struct Loss : Op {
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(Multiply(), {node.outputs[1], dy[0]})};
  }

 protected:
  // The rule for a loss of whole sequences, each of which may lie on several ranks.
  static void shard_by_sequence(Sharder& s, const Node& node) {
    Values inputs;
    for (Value input : node.inputs) inputs.push_back(s.all_rows(s.whole(input)));
    const Values out = s.graph.append(node.op, inputs);
    const Dim targets = s.model.type(node.inputs[0]).dim(0);
    for (size_t i = 0; i < out.size(); ++i) {
      const bool is_sum = s.graph.type(out[i]).rank() == 0;
      s.define(node.outputs[i], is_sum ? s.over_cp(out[i]) : s.own_rows(out[i], targets),
               ShardState::whole);
    }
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
  // If set, the second term is min(ratio, this), detached, times A * logprobs.
  std::optional<double> cispo_cap;
  // If set, a negative A counts as 0 in a sequence whose mean of old - logprobs is above this.
  std::optional<double> off_policy_threshold;

  std::string_view name() const override { return "policy_loss"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6);
    for (size_t i = 1; i < 5; ++i) require(in[i] == in[0], *this, in, "needs equal lists");
    require(in[5] == in[0].with_dtype(DType::i32), *this, in, "needs each target's sequence");
    return {Type(in[0].dtype(), {}), in[0], in[0], in[0]};
  }
  void shard(Sharder& s, const Node& node) const override {
    per_sequence || off_policy_threshold ? shard_by_sequence(s, node) : Op::shard(s, node);
  }
};

// (logprobs, ref, sequences) -> (loss, slope[N], the sums over pairs that kMetrics names)
//
// Sequence 2i is a pair's chosen answer, and 2i + 1 its rejected one. `ref` gives each target the
// reference's sum over its sequence. With x and y the two sums of logprobs less that,
// h = beta * (x - y), n = x / its length - y / its length, and s the sigmoid, a pair's loss is the
// weighted sum of these.
struct PreferenceLoss final : Loss {
  static constexpr std::array kMetrics = {"rewards/chosen",  "rewards/rejected",
                                          "rewards/margins", "rewards/accuracies",
                                          "logps/chosen",    "logps/rejected"};
  double beta = 0.1;
  double sigmoid = 0;       // -ln s(h)
  double sigmoid_norm = 0;  // -ln s(beta * n)
  double ipo = 0;           // (n - 1 / (2 beta))^2
  double hinge = 0;         // max(0, 1 - h)
  double robust = 0;        // (e ln s(-h) - (1 - e) ln s(h)) / (1 - 2e), for e = smoothing
  double apo_zero = 0;      // 1 - s(beta * x) + s(beta * y)
  double smoothing = 0;

  std::string_view name() const override { return "preference_loss"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(in[1] == in[0] && in[2] == in[0].with_dtype(DType::i32), *this, in,
            "needs each target's reference and sequence");
    Types out(2 + kMetrics.size(), Type(in[0].dtype(), {}));
    out[1] = in[0];
    return out;
  }
  void shard(Sharder& s, const Node& node) const override { shard_by_sequence(s, node); }
};

}  // namespace treadle::ops
