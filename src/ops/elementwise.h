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

// (x, scalar) -> x * scalar
struct TimesScalar final : Op {
  std::string_view name() const override { return "times_scalar"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[1].rank() == 0, *this, in, "needs a scalar");
    return {in[0]};
  }
};

struct Scale final : Op {
  double factor;

  explicit Scale(double factor) : factor(factor) {}
  std::string_view name() const override { return "scale"; }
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

enum class Nonlinearity { silu, gelu, gelu_tanh, relu };

struct ActivationBase : Op {
  Nonlinearity f;

  explicit ActivationBase(Nonlinearity f) : f(f) {}
  std::string attributes() const override {
    constexpr const char* kNames[] = {"silu", "gelu", "gelu_tanh", "relu"};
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

}  // namespace treadle::ops
