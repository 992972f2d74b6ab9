// Where tensors enter and leave a graph. The executor serves these ops itself.
#pragma once

#include "ops/rules.h"

namespace treadle::ops {

struct Source : Op {
  std::string key;
  Type type;
  // The tensor is the same on all the devices of any one of these groups.
  std::vector<SharedGroups> equal_within;

  Source(std::string key, Type type) : key(std::move(key)), type(std::move(type)) {}
  std::string attributes() const override { return key; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 0);
    return {type};
  }
  OpCost cost(const Operands&) const override { return {.runs_kernel = false}; }
  OutputMemory output_memory() const override { return OutputMemory::outside_the_run; }
};

// A tensor that comes with each batch.
struct Input final : Source {
  using Source::Source;
  std::string_view name() const override { return "input"; }
  void shard(Sharder& s, const Node& node) const override {
    Input own = *this;
    own.equal_within = {s.groups(Axis::tp)};
    s.define(node.outputs[0], s.graph.add(own), ShardState::whole);
  }
};

// A tensor of the model.
struct Parameter final : Source {
  bool trainable;
  ShardSpec shard_spec;

  Parameter(std::string key, Type type, bool trainable = true, ShardSpec shard_spec = {})
      : Source(std::move(key), std::move(type)), trainable(trainable), shard_spec(shard_spec) {}
  std::string_view name() const override { return "parameter"; }
  void shard(Sharder& s, const Node& node) const override {
    const Shape shape = Shard(type.shape({}), shard_spec, s.mesh, s.rank).shape();
    const DType dtype = shard_spec.held_dtype(type.dtype(), type.shape({}), s.mesh);
    Parameter own(key, Type(dtype, {shape.begin(), shape.end()}), trainable);
    own.equal_within = {s.groups(shard_spec.replicas())};
    ShardState state =
        shard_spec.dim(shape.size()) + 1 == shape.size() ? ShardState::columns : ShardState::rows;
    if (shard_spec.side == ShardSpec::Side::none) {
      state = ShardState::whole;
      own.equal_within.push_back(s.groups(Axis::tp));
    }
    if (!trainable) return s.define(node.outputs[0], s.graph.add(own), state);
    s.define_trained(node.outputs[0], s.graph.add(own), state, shard_spec.replicas());
  }
};

// Writes to a tensor of the trainer's.
struct Sink : Op {
  std::string key;

  explicit Sink(std::string key) : key(std::move(key)) {}
  std::string attributes() const override { return key; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {};
  }
  bool has_effects() const override { return true; }
};

// Adds its input to a parameter's gradient.
struct AccumulateGrad final : Sink {
  using Sink::Sink;
  std::string_view name() const override { return "accumulate_grad"; }
  OpCost cost(const Operands& o) const override { return {.moved_bytes = 3 * o.in_bytes[0]}; }
  bool accumulates_gradient() const override { return true; }
};

// Fills a flat tensor with the first elements of its input.
struct Store final : Sink {
  using Sink::Sink;
  std::string_view name() const override { return "store"; }
};

// The values that come from the neighbouring stage.
struct Receive final : Op {
  Types types;

  explicit Receive(Types types) : types(std::move(types)) {}
  std::string_view name() const override { return "receive"; }
  Types infer(const Types&) const override { return types; }
  OpCost cost(const Operands&) const override { return {.runs_kernel = false}; }
};

// Hands its inputs to the neighbouring stage.
struct Send final : Op {
  std::string_view name() const override { return "send"; }
  Types infer(const Types&) const override { return {}; }
  bool has_effects() const override { return true; }
  OpCost cost(const Operands&) const override { return {.runs_kernel = false}; }
};

// counts[N] -> the same, once their sum has become the size of `symbol`.
struct BindSize final : Op {
  std::string symbol;

  explicit BindSize(std::string symbol) : symbol(std::move(symbol)) {}
  std::string_view name() const override { return "bind_size"; }
  std::string attributes() const override { return symbol; }
  Types infer(const Types& in) const override {
    require(in.size() == 1 && is_index_list(in[0]), *this, in, "needs counts");
    return in;
  }
  OutputMemory output_memory() const override { return OutputMemory::first_input; }
};

}  // namespace treadle::ops
