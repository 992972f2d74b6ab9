// Ops that treat each element alike.
#pragma once

#include "ops/rules.h"

namespace treadle::ops {

// A tensor that holds one number.
struct Fill final : Op {
  Type type;
  double value;

  Fill(Type type, double value) : type(std::move(type)), value(value) {}
  std::string_view name() const override { return "fill"; }
  std::string attributes() const override { return number_text(value); }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 0);
    return {type};
  }
};

struct Add final : Op {
  std::string_view name() const override { return "add"; }
  bool is_row_wise() const override { return true; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0] == in[1], *this, in, "needs equal types");
    return {in[0]};
  }
  Values backward(Graph&, const Node&, const Values& dy) const override { return {dy[0], dy[0]}; }
  void shard(Sharder& s, const Node& node) const override {
    const Value a = node.inputs[0], b = node.inputs[1];
    if (s.state(a) != s.state(b)) return Op::shard(s, node);
    s.replace(node, node.op, {s.local(a), s.local(b)}, s.state(a));
  }
};

// (dy, x, factor) -> dfactor
struct MultiplyGrad final : Op {
  std::string_view name() const override { return "multiply_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    return {in[2]};
  }
};

// (x, factor) -> x * factor. The factor is like x, a column with a number for each row, or one
// number.
struct Multiply final : Op {
  std::string_view name() const override { return "multiply"; }
  bool is_row_wise() const override { return true; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    const std::vector<Dim>&x = in[0].dims(), &factor = in[1].dims();
    require(factor == x || factor.empty() || factor == std::vector<Dim>{1} ||
                (x.size() == 2 && factor == std::vector<Dim>{x[0], 1}),
            *this, in, "the factor does not fit");
    return {in[0]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values& in = node.inputs;
    return {graph.add(Multiply(), {dy[0], in[1]}),
            graph.add(MultiplyGrad(), {dy[0], in[0], in[1]})};
  }
  void shard(Sharder& s, const Node& node) const override {
    const Values& in = node.inputs;
    if (s.state(in[0]) != ShardState::partial) return s.shard_alike(node);
    s.replace(node, node.op, {s.local(in[0]), s.varying(in[1])}, ShardState::partial);
  }
  bool is_cheap() const override { return true; }
};

struct Scale final : Op {
  double factor;

  explicit Scale(double factor) : factor(factor) {}
  std::string_view name() const override { return "scale"; }
  bool is_row_wise() const override { return true; }
  std::string attributes() const override { return number_text(factor); }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return in;
  }
  Values backward(Graph& graph, const Node&, const Values& dy) const override {
    return {graph.add(*this, dy)};
  }
  void shard(Sharder& s, const Node& node) const override {
    s.replace(node, node.op, {s.local(node.inputs[0])}, s.state(node.inputs[0]));
  }
};

enum class Nonlinearity { silu, gelu, gelu_tanh, relu, sigmoid };

struct ActivationBase : Op {
  Nonlinearity f;

  explicit ActivationBase(Nonlinearity f) : f(f) {}
  std::string attributes() const override {
    constexpr const char* kNames[] = {"silu", "gelu", "gelu_tanh", "relu", "sigmoid"};
    return kNames[static_cast<int>(f)];
  }
};

// (dy, x, [up]) -> (dx, [dup])
struct ActivationGrad final : ActivationBase {
  using ActivationBase::ActivationBase;
  std::string_view name() const override { return "activation_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2, 3);
    return Types(in.begin() + 1, in.end());
  }
};

// (x) -> f(x), or gated, (x, up) -> f(x) * up
struct Activation final : ActivationBase {
  using ActivationBase::ActivationBase;
  std::string_view name() const override { return "activation"; }
  bool is_row_wise() const override { return true; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1, 2);
    require(in.front() == in.back(), *this, in, "needs equal types");
    return {in[0]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Values inputs = node.inputs;
    inputs.insert(inputs.begin(), dy[0]);
    return graph.add_all(ActivationGrad(f), inputs);
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  bool is_cheap() const override { return true; }
};

// (x) -> cap * tanh(x / cap), for logits that are sampled from.
struct SoftCap final : Op {
  double cap;

  explicit SoftCap(double cap) : cap(cap) {}
  std::string_view name() const override { return "soft_cap"; }
  std::string attributes() const override { return number_text(cap); }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return in;
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
};

struct ClampedSwigluBase : Op {
  double alpha, limit;

  ClampedSwigluBase(double alpha, double limit) : alpha(alpha), limit(limit) {}
};

// (dy[T, W], x[T, 2W]) -> dx
struct ClampedSwigluGrad final : ClampedSwigluBase {
  using ClampedSwigluBase::ClampedSwigluBase;
  std::string_view name() const override { return "clamped_swiglu_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {in[1]};
  }
};

// (x[T, 2W]) -> (u + 1) * g * sigmoid(alpha * g), where g is each even column, cut to at most
// `limit`, and u the column after it, cut to within `limit` of 0.
struct ClampedSwiglu final : ClampedSwigluBase {
  using ClampedSwigluBase::ClampedSwigluBase;
  std::string_view name() const override { return "clamped_swiglu"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    require(in[0].width() % 2 == 0, *this, in, "needs an even width");
    return {in[0].with_dim(1, in[0].width() / 2)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(ClampedSwigluGrad(alpha, limit), {dy[0], node.inputs[0]})};
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  bool is_cheap() const override { return true; }
};

}  // namespace treadle::ops
