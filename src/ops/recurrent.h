// Ops that hand a state of a fixed size along each path of the forest.
//
// With the whole forest at hand, a segment starts from what its parent ended with. In decoding,
// use_kv_cache appends three inputs: (states[S, width], from[T], to[T]). A segment whose first row
// is t starts from the state from[t], or from zeros if that is -1, and leaves its own in to[t].
#pragma once

#include <optional>

#include "batch/symbols.h"
#include "ops/linear.h"

namespace treadle::ops {

inline constexpr size_t kStateInputs = 3;

// (dy, x, w) -> (dx, dw)
struct ShortConvGrad final : Op {
  std::string_view name() const override { return "short_conv_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {in[1], in[2].with_dtype(wide(in[0].dtype()))};
  }
  LayerState layer_state(const Types& in) const override { return {.window = in[2].width()}; }
};

// (x[T, C], w[C, taps], [bias[C]]) -> y[T, C]: each channel's sum over the last `taps` rows of the
// path, the last tap on the token's own. Its state is the rows before the next token.
struct ShortConv final : Op {
  std::optional<Dim> rows;  // Those of y, where x has the rows of a whole cp group.

  std::string_view name() const override { return "short_conv"; }
  Types infer(const Types& in) const override {
    require(in.size() >= 2 && in.size() <= 3 + kStateInputs && in[0].dim(1) == in[1].dim(0), *this,
            in, "needs taps for each channel");
    return {in[0].with_dim(0, rows.value_or(in[0].dim(0)))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values& in = node.inputs;
    Values grads = graph.add_all(ShortConvGrad(), {dy[0], in[0], in[1]});
    if (in.size() == 3) grads.push_back(graph.add(BiasGrad(graph.type(in[2]).width()), {dy[0]}));
    return grads;
  }
  void shard(Sharder& s, const Node& node) const override {
    if (!s.splits_context || s.mesh.cp == 1) return s.shard_alike(node);
    Values inputs;
    for (Value input : node.inputs) inputs.push_back(s.local(input));
    const auto own = std::make_shared<ShortConv>();
    own->rows = s.graph.type(inputs[0]).dim(0);
    inputs[0] = s.key_rows(inputs[0]);
    s.replace(node, own, inputs, s.state(node.inputs[0]));
  }
  LayerState layer_state(const Types& in) const override {
    return {.window = in[1].width(), .width = (in[1].width() - 1) * in[0].width()};
  }
  bool is_cheap() const override { return true; }
  OpCost cost(const Operands& o) const override {
    return {.moved_bytes = o.in_bytes[0] + o.in_bytes[1] + o.out_bytes[0]};
  }
};

// (dg, a, log_rate, bias) -> (da, dlog_rate, dbias)
struct LogDecayGrad final : Op {
  std::string_view name() const override { return "log_decay_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4);
    return Types(in.begin() + 1, in.end());
  }
};

// (a[T, H], log_rate[H], bias[H]) -> -exp(log_rate) * softplus(a + bias)
struct LogDecay final : Op {
  std::string_view name() const override { return "log_decay"; }
  Types infer(const Types& in) const override {
    require(in.size() == 3 && in[1] == in[2] && in[0].dim(1) == in[1].dim(0), *this, in,
            "needs a rate and a bias for each head");
    return {wide(in[0])};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return graph.add_all(LogDecayGrad(), {dy[0], node.inputs[0], node.inputs[1], node.inputs[2]});
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
};

struct DeltaRuleBase : Op {
  int64_t key_dim;

  explicit DeltaRuleBase(int64_t key_dim) : key_dim(key_dim) {}
  double state_elements(const Type& v, const Sizes& sizes) const {
    return 1.0 * v.dim(0).size(sizes) * v.width() * key_dim;
  }
};

// (dout, q, k, v, g, beta) -> (dq, dk, dv, dg, dbeta). It computes the states again.
struct DeltaRuleGrad final : DeltaRuleBase {
  using DeltaRuleBase::DeltaRuleBase;
  std::string_view name() const override { return "delta_rule_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6);
    return Types(in.begin() + 1, in.end());
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 28 * state_elements(in[3], sizes);
  }
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), OpCost::Rate::attention);
  }
};

// The gated delta rule: (q[T, G * K], k[T, G * K], v[T, H * V], g[T, H], beta[T, H]) -> out[T, H *
// V] Value head h reads key head h / (H / G), and has a state S[K, V]. For each token:
//
//   A = exp(g) * S      u = beta * (v - A^T k)      S = A + k u^T      out = S^T q
struct DeltaRule final : DeltaRuleBase {
  static constexpr size_t kInputs = 5;

  using DeltaRuleBase::DeltaRuleBase;
  std::string_view name() const override { return "delta_rule"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, kInputs, kInputs + kStateInputs);
    require(in[0] == in[1] && in[3] == in[4] && in[0].width() % key_dim == 0 &&
                in[3].width() % (in[0].width() / key_dim) == 0 &&
                in[2].width() % in[3].width() == 0,
            *this, in, "key heads must divide value heads");
    return {in[2]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Values inputs = node.inputs;
    inputs.insert(inputs.begin(), dy[0]);
    return graph.add_all(DeltaRuleGrad(key_dim), inputs);
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  LayerState layer_state(const Types& in) const override {
    return {.width = key_dim * in[2].width(), .needs_whole_path = true};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 8 * state_elements(in[2], sizes);
  }
  // In decoding, the states that are in use are read and written.
  OpCost cost(const Operands& o) const override {
    OpCost cost = at_rate(Op::cost(o), OpCost::Rate::attention);
    if (o.in.size() > kInputs) cost.moved_bytes += o.in_bytes[kInputs];
    return cost;
  }
};

}  // namespace treadle::ops
