// Attention over a forest. The batch's AttentionLayout says which keys each query sees.
#pragma once

#include "batch/symbols.h"
#include "ops/collectives.h"
#include "ops/movement.h"

namespace treadle::ops {

// (x[tokens, D]) -> [keys, D]: marks what later tokens read from earlier ones. With the whole
// forest at hand it is the identity; use_kv_cache turns it into a CacheWrite.
struct Keys final : Op {
  std::string_view name() const override { return "keys"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dim(0, Dim::symbol(symbols::kKeys))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(View(graph.type(node.inputs[0])), {dy[0]})};
  }
  // A rank has some of the forest's queries, and needs all of its keys.
  void shard(Sharder& s, const Node& node) const override {
    Value x = s.local(node.inputs[0]);
    if (s.splits_context) {
      if (s.mesh.cp > 1) x = s.resize(x, 0, Dim::symbol(symbols::kShare));
      x = s.graph.add(AllGather(s.groups(Axis::cp)), {x});
    }
    s.replace(node, node.op, {x}, s.state(node.inputs[0]));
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

  AttentionBase(int64_t head_dim, double scale) : head_dim(head_dim), scale(scale) {}
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), OpCost::Rate::attention);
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
    return 8.0 * sizes.at(symbols::kPairs) * in[1].width();
  }
};

// (q[T, H * D], k[S, G * D], v[S, G * D]) -> (out[T, H * D], lse[T, H]); G divides H.
struct Attention final : AttentionBase {
  using AttentionBase::AttentionBase;
  std::string_view name() const override { return "attention"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require(in[1] == in[2] && in[1].width() % head_dim == 0 && in[0].width() % in[1].width() == 0,
            *this, in, "key heads must divide query heads");
    return {in[0], wide(in[0]).with_dim(1, in[0].width() / head_dim)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values &in = node.inputs, &out = node.outputs;
    return graph.add_all(AttentionGrad(head_dim, scale),
                         {dy[0], in[0], in[1], in[2], out[0], out[1]});
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 4.0 * sizes.at(symbols::kPairs) * in[0].width();
  }
};

}  // namespace treadle::ops
