// The way of routed rows to the ranks that hold their experts, and back.
#pragma once

#include "ops/collectives.h"
#include "ops/movement.h"
#include "ops/sources.h"

namespace treadle::ops {

// offsets[E + 1] -> each expert's number of rows.
struct CountRows final : Op {
  std::string_view name() const override { return "count_rows"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dim(0, in[0].width() - 1)};
  }
};

// (leaving[E], arriving[E]) -> (sent[n], received[n], order[R], inverse[R], offsets[E / n + 1])
// Rows leave sorted by expert, and arrive sorted by rank and then by this rank's experts. `order`
// sorts those by expert, as `offsets` describes, and `inverse` undoes it.
struct PlanRoute final : Op {
  int64_t ranks;
  Dim rows;

  PlanRoute(int64_t ranks, Dim rows) : ranks(ranks), rows(std::move(rows)) {}
  std::string_view name() const override { return "plan_route"; }
  Types infer(const Types& in) const override {
    require(in.size() == 2 && in[0] == in[1], *this, in, "needs two lists of counts");
    const Type per_rank = in[0].with_dim(0, ranks), per_row = in[0].with_dim(0, rows);
    return {per_rank, per_rank, per_row, per_row, in[0].with_dim(0, in[0].width() / ranks + 1)};
  }
};

// (x[R, D], offsets[E + 1]) -> the same. It marks where rows go to their experts; only its sharded
// form is ever run.
struct Dispatch final : Op {
  std::string_view name() const override { return "dispatch"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return in;
  }
  void shard(Sharder& s, const Node& node) const override {
    Graph& graph = s.graph;
    const SharedGroups& ep = s.groups(Axis::ep);
    Value x = s.whole(node.inputs[0]), offsets = s.whole(node.inputs[1]);
    Values route;
    if (s.mesh.ep == 1) {
      x = graph.add(AllToAll(ep, graph.type(x).dim(0)), {x});
    } else {
      const std::string symbol = "routed." + std::to_string(node.outputs[0].id);
      const Value leaving = graph.add(CountRows(), {offsets});
      Value arriving = graph.add(AllToAll(ep, graph.type(leaving).dim(0)), {leaving});
      arriving = graph.add(BindSize(symbol), {arriving});
      route = graph.add_all(PlanRoute(s.mesh.ep, Dim::symbol(symbol)), {leaving, arriving});
      x = graph.add(AllToAll(ep, Dim::symbol(symbol)), {x, route[0], route[1]});
      x = graph.add(Gather(graph.type(x).dtype()), {x, route[2]});
      offsets = route[4];
    }
    s.define(node.outputs[0], x, ShardState::whole);
    s.define(node.outputs[1], offsets, ShardState::whole);
    s.notes(node.outputs[1]) = route;
  }
};

// (y[R, D], the offsets that Dispatch gave) -> y, marking the way back.
struct Collect final : Op {
  std::string_view name() const override { return "collect"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {in[0]};
  }
  void shard(Sharder& s, const Node& node) const override {
    const Value y = node.inputs[0];
    Values inputs = {s.local(y)};
    if (const Values& route = s.notes(node.inputs[1]); !route.empty()) {
      const Gather by_rank(s.model.type(y).dtype());
      inputs = {s.graph.add(by_rank, {inputs[0], route[3]}), route[1], route[0]};
    }
    s.replace(node, std::make_shared<AllToAll>(s.groups(Axis::ep), s.model.type(y).dim(0)), inputs,
              s.state(y));
  }
};

}  // namespace treadle::ops
