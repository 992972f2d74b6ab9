// Attention over a forest. The batch's AttentionLayout says which keys each query sees.
#pragma once

#include "batch/symbols.h"
#include "ops/collectives.h"
#include "ops/movement.h"

namespace treadle::ops {

// (x[tokens, D]) -> [keys, D]: marks what later tokens read from earlier ones. With the whole
// forest at hand it is the identity; use_kv_cache turns it into a CacheWrite.
struct Keys final : Op {
  int64_t window;  // That of its readers.

  explicit Keys(int64_t window = 0) : window(window) {}
  LayerState layer_state(const Types&) const override { return {.window = window}; }
  std::string_view name() const override { return "keys"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dim(0, Dim::symbol(symbols::kKeys))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(View(graph.type(node.inputs[0])), {dy[0]})};
  }
  void shard(Sharder& s, const Node& node) const override {
    s.replace(node, node.op, {s.key_rows(s.local(node.inputs[0]))}, s.state(node.inputs[0]));
  }
  OutputMemory output_memory() const override { return OutputMemory::first_input; }
};

// (cache[keys, D], x[tokens, D], slots[tokens]) -> the cache, after cache[slots] = x in place.
struct CacheWrite final : Op {
  std::string_view name() const override { return "cache_write"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(in[0].dim(1) == in[1].dim(1) && is_index_list(in[2]) && in[2].dim(0) == in[1].dim(0),
            *this, in, "needs a slot for each row");
    return {in[0]};
  }
  bool has_effects() const override { return true; }
  OutputMemory output_memory() const override { return OutputMemory::first_input; }
  OpCost cost(const Operands& o) const override { return {.moved_bytes = 2 * o.in_bytes[1]}; }
};

struct AttentionBase : Op {
  int64_t head_dim;
  double scale;
  int64_t window;  // A query sees so many keys at most, its own among them; 0 for all.

  AttentionBase(int64_t head_dim, double scale, int64_t window = 0)
      : head_dim(head_dim), scale(scale), window(window) {}
  LayerState layer_state(const Types&) const override { return {.window = window}; }
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), OpCost::Rate::attention);
  }
  double pairs(const Type& q, const Sizes& sizes) const {
    const int64_t all = sizes.at(symbols::kPairs);
    return window == 0 ? all : std::min(all, q.dim(0).size(sizes) * window);
  }
};

// (dout, out, lse, sinks) -> dsinks
struct SinksGrad final : Op {
  std::string_view name() const override { return "sinks_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 4);
    return {in[3]};
  }
};

// (dout, q, k, v, out, lse) -> (dq, dk, dv)
struct AttentionGrad final : AttentionBase {
  using AttentionBase::AttentionBase;
  std::string_view name() const override { return "attention_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6);
    return {in[1], in[2], in[3]};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 8 * pairs(in[1], sizes) * in[1].width();
  }
};

// (q[T, H * D], k[S, G * D], v[S, G * D], [sinks[H]]) -> (out[T, H * D], lse[T, H]); G divides H.
// A head's sink is one more score, whose value is zero.
struct Attention final : AttentionBase {
  using AttentionBase::AttentionBase;
  std::string_view name() const override { return "attention"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3, 4);
    require(in[1] == in[2] && in[1].width() % head_dim == 0 && in[0].width() % in[1].width() == 0,
            *this, in, "key heads must divide query heads");
    return {in[0], wide(in[0]).with_dim(1, in[0].width() / head_dim)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values &in = node.inputs, &out = node.outputs;
    Values grads = graph.add_all(AttentionGrad(head_dim, scale, window),
                                 {dy[0], in[0], in[1], in[2], out[0], out[1]});
    if (in.size() == 4) grads.push_back(graph.add(SinksGrad(), {dy[0], out[0], out[1], in[3]}));
    return grads;
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 4 * pairs(in[0], sizes) * in[0].width();
  }
};

}  // namespace treadle::ops
