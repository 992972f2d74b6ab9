// Neighbouring ops that a kernel does in one pass over memory. They enter a graph that is otherwise
// finished, so they have no rules for sharding.
#pragma once

#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/linear.h"
#include "ops/norm.h"
#include "ops/rope.h"

namespace treadle::ops {

// (x, a weight for each output, [a bias for each]) -> what Linear gives for each.
struct Linears final : Op {
  size_t count;

  explicit Linears(size_t count) : count(count) {}
  std::string_view name() const override { return "linears"; }
  Types infer(const Types& in) const override {
    require(in.size() == 1 + count || in.size() == 1 + 2 * count, *this, in,
            "needs a bias for every weight or for none");
    Types out;
    for (size_t i = 0; i < count; ++i) out.push_back(Linear().infer(inputs_of(i, in))[0]);
    return out;
  }

  // Those of Linear.
  template <typename List>
  std::vector<typename List::value_type> inputs_of(size_t output, const List& in) const {
    if (in.size() == 1 + count) return {in[0], in[1 + output]};
    return {in[0], in[1 + output], in[1 + count + output]};
  }
};

// (addend, the product's inputs) -> addend + the product
template <typename Product>
struct ProductAdd final : Op {
  Product product;

  explicit ProductAdd(Product product) : product(std::move(product)) {}
  std::string_view name() const override {
    return std::is_same_v<Product, Linear> ? "linear_add" : "linear_input_grad_add";
  }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3, 4);
    return Add().infer({in[0], product.infer({in.begin() + 1, in.end()})[0]});
  }
};
using LinearAdd = ProductAdd<Linear>;
using LinearInputGradAdd = ProductAdd<LinearInputGrad>;

// (a, b, weight, [bias]) -> (a + b, its norm)
struct AddNorm final : Op {
  Norm norm;

  explicit AddNorm(Norm norm) : norm(std::move(norm)) {}
  std::string_view name() const override { return "add_norm"; }
  std::string attributes() const override { return norm.attributes(); }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3, 4);
    return {Add().infer({in[0], in[1]})[0], norm.infer({in.begin() + 1, in.end()})[0]};
  }
};

// (dy, x, weight, dresidual) -> (dx + dresidual, dweight)
struct NormGradAdd final : Op {
  NormGrad norm_grad;

  explicit NormGradAdd(NormGrad norm_grad) : norm_grad(std::move(norm_grad)) {}
  std::string_view name() const override { return "norm_grad_add"; }
  std::string attributes() const override { return norm_grad.attributes(); }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4);
    require(in[1] == in[3], *this, in, "needs a residual like x");
    return norm_grad.infer({in[0], in[1], in[2]});
  }
};

// (cache, x, slots, table) -> the cache, after cache[slots] = rope(x, table) in place.
struct RopeCacheWrite final : Op {
  Rope rope;

  explicit RopeCacheWrite(Rope rope) : rope(std::move(rope)) {}
  std::string_view name() const override { return "rope_cache_write"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4);
    return CacheWrite().infer({in[0], rope.infer({in[1], in[3]})[0], in[2]});
  }
  bool has_effects() const override { return true; }
};

// (dy[T, W], x[T, 2W]) -> dx
struct GatedHalvesGrad final : ActivationBase {
  using ActivationBase::ActivationBase;
  std::string_view name() const override { return "gated_halves_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {in[1]};
  }
};

// (x[T, 2W]) -> f(the left half) * the right half
struct GatedHalves final : ActivationBase {
  using ActivationBase::ActivationBase;
  std::string_view name() const override { return "gated_halves"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    require(in[0].width() % 2 == 0, *this, in, "needs an even width");
    return {in[0].with_dim(1, in[0].width() / 2)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(GatedHalvesGrad(f), {dy[0], node.inputs[0]})};
  }
};

}  // namespace treadle::ops
