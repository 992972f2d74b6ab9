// The local steps that sharding puts around collectives.
#pragma once

#include "ops/elementwise.h"

namespace treadle::ops {

// Cuts a dimension to `size`, or pads it with zeros.
struct Resize final : Op {
  size_t dim;
  Dim size;

  Resize(size_t dim, Dim size) : dim(dim), size(std::move(size)) {}
  std::string_view name() const override { return "resize"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dim(dim, size)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(Resize(dim, graph.type(node.inputs[0]).dim(dim)), dy)};
  }
};

// [shares * T, W] -> [T, width]: lays gathered even shares side by side, without their padding.
struct JoinColumns final : Op {
  int64_t shares;
  int64_t width;

  JoinColumns(int64_t shares, int64_t width) : shares(shares), width(width) {}
  std::string_view name() const override { return "join_columns"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {Type(in[0].dtype(), {in[0].dim(0).over(shares), width})};
  }
};

// (x[R, ...], places[N]) -> x[places]
struct TakeRows final : Op {
  std::string_view name() const override { return "take_rows"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {in[0].with_dim(0, in[1].dim(0))};
  }
};

// (x[N, ...], places[N]) -> [rows, ...], with x at its places, which all differ, and zeros between.
struct PlaceRows final : Op {
  Dim rows;

  explicit PlaceRows(Dim rows) : rows(std::move(rows)) {}
  std::string_view name() const override { return "place_rows"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(is_index_list(in[1]) && in[0].dim(0) == in[1].dim(0), *this, in, "needs a place a row");
    return {in[0].with_dim(0, rows)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(TakeRows(), {dy[0], node.inputs[1]})};
  }
};

// Ids within a rank's share of a table, and -1 for the others.
struct OwnIds final : Op {
  Interval share;

  explicit OwnIds(Interval share) : share(share) {}
  std::string_view name() const override { return "own_ids"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return in;
  }
  bool depends_on_rank() const override { return true; }
};

// Of the rows of `table`, a value of the model's graph.
inline Interval own_table_rows(const Sharder& s, Value table) {
  return even_share(s.model.type(table).dim(0).size(), s.mesh.tp, s.index(Axis::tp));
}
inline Value own_ids(Sharder& s, Value table, Value ids) {
  return s.mesh.tp > 1 ? s.graph.add(OwnIds(own_table_rows(s, table)), {ids}) : ids;
}

// Makes a whole value a term of a sum: itself on the first rank, and zeros on the others.
struct OnFirstRank final : Op {
  bool is_first;

  explicit OnFirstRank(bool is_first) : is_first(is_first) {}
  std::string_view name() const override { return "on_first_rank"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return in;
  }
  Values backward(Graph& graph, const Node&, const Values& dy) const override {
    return {graph.add(*this, dy)};
  }
  bool depends_on_rank() const override { return true; }
};

// What a rank adds of `bias`, a value of the model's graph, to a product in this state.
inline Value own_bias(Sharder& s, Value bias, ShardState state) {
  if (state == ShardState::whole) return s.whole(bias);
  const Value own = s.varying(bias);
  if (state != ShardState::partial || s.mesh.tp == 1) return own;
  return s.graph.add(OnFirstRank(s.index(Axis::tp) == 0), {own});
}

// [n * R, ...] -> [R, ...]: the run of rows at this rank's place in its group.
struct OwnRun final : Op {
  SharedGroups groups;

  explicit OwnRun(SharedGroups groups) : groups(std::move(groups)) {}
  std::string_view name() const override { return "own_run"; }
  std::string attributes() const override { return groups->label; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dim(0, in[0].dim(0).over(std::ssize(groups->groups.at(0))))};
  }
  bool depends_on_rank() const override { return true; }
};

}  // namespace treadle::ops
