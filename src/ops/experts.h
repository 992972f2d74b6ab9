// A mixture of experts: routing, and products grouped by expert. T tokens each choose k of E
// experts, which makes k * T routed rows. No token is ever dropped.
#pragma once

#include <cmath>

#include "ops/losses.h"
#include "ops/shares.h"

namespace treadle::ops {

// How a router's logits become scores.
enum class Scoring { sigmoid, softmax };

// (logits[T, E], [bias[E]]) -> experts[T, k], ascending: those with the largest score plus bias,
// with ties to the lower one. With `groups` above 1 they come from the `top_groups` runs of experts
// whose two best sum highest.
struct SelectExperts final : Op {
  Scoring scoring;
  int64_t k;
  int64_t groups;
  int64_t top_groups;

  SelectExperts(Scoring scoring, int64_t k, int64_t groups = 1, int64_t top_groups = 1)
      : scoring(scoring), k(k), groups(groups), top_groups(top_groups) {}
  std::string_view name() const override { return "select_experts"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1, 2);
    const int64_t experts = in[0].width();
    require(experts % groups == 0 && k <= experts / groups * top_groups, *this, in,
            "needs k experts in the chosen groups");
    return {Type(DType::i32, {in[0].dim(0), k})};
  }
};

// (experts[T, k], recorded[T, k]) -> `recorded`, save for the rows where it holds -1.
struct ReplayExperts final : Op {
  std::string_view name() const override { return "replay_experts"; }
  Types infer(const Types& in) const override {
    require(in.size() == 2 && in[0] == in[1], *this, in, "needs two choices");
    return {in[0]};
  }
};

struct ExpertWeightsBase : Op {
  Scoring scoring;
  bool normalized;
  double scale;

  ExpertWeightsBase(Scoring scoring, bool normalized, double scale)
      : scoring(scoring), normalized(normalized), scale(scale) {}
};

// (dweights, logits, experts) -> dlogits
struct ExpertWeightsGrad final : ExpertWeightsBase {
  explicit ExpertWeightsGrad(const ExpertWeightsBase& op) : ExpertWeightsBase(op) {}
  std::string_view name() const override { return "expert_weights_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {in[1]};
  }
};

// (logits[T, E], experts[T, k]) -> [T, k]: the chosen scores, over their sum if `normalized`, times
// `scale`. Apart from the choice, so that recomputing it cannot choose anew.
struct ExpertWeights final : ExpertWeightsBase {
  static constexpr double kSumFloor = 1e-20;

  using ExpertWeightsBase::ExpertWeightsBase;
  std::string_view name() const override { return "expert_weights"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0].dim(0) == in[1].dim(0), *this, in, "needs experts for each token");
    return {in[1].with_dtype(in[0].dtype())};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(ExpertWeightsGrad(*this), {dy[0], node.inputs[0], node.inputs[1]})};
  }
};

// (experts[T, k]) -> (tokens[k * T], places[T, k], offsets[E + 1]). Expert e has the routed rows
// from offsets[e] to offsets[e + 1]; `tokens` leads from a row to its token, and `places` back.
struct SortByExpert final : Op {
  int64_t experts;

  explicit SortByExpert(int64_t experts) : experts(experts) {}
  std::string_view name() const override { return "sort_by_expert"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {Type(DType::i32, {in[0].dim(0).times(in[0].width())}), in[0],
            Type(DType::i32, {experts + 1})};
  }
};

// (dy[R, N], w[E, N, K], offsets) -> dx[R, K]
struct GroupedLinearInputGrad final : Op {
  std::string_view name() const override { return "grouped_linear_input_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {in[0].with_dim(1, in[1].dim(2))};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return product_flops(in[0], in[1], sizes);
  }
};

// (dy[R, N], x[R, K], offsets[E + 1]) -> dw[E, N, K]
struct GroupedLinearWeightGrad final : Op {
  std::string_view name() const override { return "grouped_linear_weight_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {Type(wide(in[0].dtype()), {in[2].width() - 1, in[0].dim(1), in[1].dim(1)})};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return weight_grad_flops(in[0], in[1], sizes);
  }
};

// (x[R, K], w[E, N, K], offsets[E + 1]) -> y[R, N], each row through its expert's matrix.
struct GroupedLinear final : Op {
  std::string_view name() const override { return "grouped_linear"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(in[0].dim(1) == in[1].dim(2) && in[2].width() == in[1].dim(0).size() + 1, *this, in,
            "needs a matrix of the input's width for each group");
    return {in[0].with_dim(1, in[1].dim(1))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values& in = node.inputs;
    return {graph.add(GroupedLinearInputGrad(), {dy[0], in[1], in[2]}),
            graph.add(GroupedLinearWeightGrad(), {dy[0], in[0], in[2]})};
  }
  void shard(Sharder& s, const Node& node) const override {
    auto [inputs, state] = shard_product(s, node);
    inputs.push_back(s.whole(node.inputs[2]));
    s.replace(node, node.op, inputs, state);
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return product_flops(in[0], in[1], sizes);
  }
  // An expert that no row reaches is not read.
  OpCost cost(const Operands& o) const override {
    const double experts = o.in[1].dim(0).size(), rows = o.in[0].dim(0).size(o.sizes);
    OpCost cost = Op::cost(o);
    cost.moved_bytes -= o.in_bytes[1] * std::pow(1 - 1 / experts, rows);
    return cost;
  }
};

// (dy[R, N], offsets[E + 1]) -> dbias[E, N]
struct GroupedBiasGrad final : Op {
  std::string_view name() const override { return "grouped_bias_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {wide(in[0]).with_dim(0, in[1].width() - 1)};
  }
};

// (y[R, N], bias[E, N], offsets[E + 1]) -> each row plus its expert's bias.
struct GroupedBias final : Op {
  std::string_view name() const override { return "grouped_bias"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(in[0].dim(1) == in[1].dim(1) && in[2].width() == in[1].dim(0).size() + 1, *this, in,
            "needs a bias of the input's width for each group");
    return {in[0]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {dy[0], graph.add(GroupedBiasGrad(), {dy[0], node.inputs[2]})};
  }
  void shard(Sharder& s, const Node& node) const override {
    const Values& in = node.inputs;
    const ShardState state = s.state(in[0]);
    s.replace(node, node.op, {s.local(in[0]), own_bias(s, in[1], state), s.whole(in[2])}, state);
  }
};

// (dout, y, weights, places) -> (dy, dweights)
struct CombineGrad final : Op {
  std::string_view name() const override { return "combine_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4);
    return {in[1], in[2]};
  }
};

// (y[k * T, D], weights[T, k], places[T, k]) -> [T, D], each token's weighted sum of its rows.
struct Combine final : Op {
  std::string_view name() const override { return "combine"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(in[2] == in[1].with_dtype(DType::i32), *this, in, "needs a place for each weight");
    return {in[0].with_dim(0, in[1].dim(0))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return graph.add_all(CombineGrad(), {dy[0], node.inputs[0], node.inputs[1], node.inputs[2]});
  }
  void shard(Sharder& s, const Node& node) const override {
    const Values& in = node.inputs;
    if (s.state(in[0]) != ShardState::partial) return Op::shard(s, node);
    s.replace(node, node.op, {s.local(in[0]), s.varying(in[1]), s.whole(in[2])},
              ShardState::partial);
  }
};

// (experts[T, k], multiplicity[T]) -> [E]: how many tokens chose each expert.
struct CountExperts final : Op {
  int64_t experts;

  explicit CountExperts(int64_t experts) : experts(experts) {}
  std::string_view name() const override { return "count_experts"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {Type(DType::f64, {experts})};
  }
};

// (logits[T, E], rows[M], sequences[M]) -> (loss, slope[T, E]). Token rows[i] belongs to sequence
// sequences[i], so a shared token counts in each of its sequences. A sequence of n tokens adds
//
//   E / (k * n) * sum over e of (tokens with e among their k best) * (sum of the tokens' shares in
//   e)
//
// where a token's shares are its scores over their sum, without bias or groups.
struct BalanceLoss final : Loss {
  Scoring scoring;
  int64_t k;

  BalanceLoss(Scoring scoring, int64_t k) : scoring(scoring), k(k) {}
  std::string_view name() const override { return "balance_loss"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(is_index_list(in[1]) && in[1] == in[2], *this, in, "needs each row's sequence");
    return {Type(in[0].dtype(), {}), in[0]};
  }
  // A sequence may lie on several ranks; `rows` number those of the whole cp group.
  void shard(Sharder& s, const Node& node) const override {
    const Values& in = node.inputs;
    const Values inputs = {s.all_rows(s.whole(in[0])), s.whole(in[1]), s.whole(in[2])};
    s.define(node.outputs[0], s.over_cp(s.graph.append(node.op, inputs)[0]), ShardState::whole);
  }
};

}  // namespace treadle::ops
