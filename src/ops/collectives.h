// Ops that communicate. They mean what XLA's mean, and gather or scatter along the first dimension.
// Given several operands, a collective treats each as it would treat one alone.
#pragma once

#include "graph/mesh.h"
#include "ops/rules.h"

namespace treadle::ops {

struct Collective : Op {
  // How its bytes travel, for the planner.
  struct Pattern {
    int rounds = 1;            // Of the ring.
    bool sums = false;         // Whether it adds the members' terms.
    bool is_pairwise = false;  // Whether each member sends every other a piece of its first input.
  };

  SharedGroups groups;

  explicit Collective(SharedGroups groups) : groups(std::move(groups)) {}
  std::string attributes() const override { return groups->label; }
  int64_t group_size() const { return std::ssize(groups->groups.at(0)); }
  virtual Pattern pattern() const { return {}; }
};

// Sums over each group. The sum is one value that the group shares, so each member gets its whole
// gradient.
struct AllReduce final : Collective {
  using Collective::Collective;
  std::string_view name() const override { return "all_reduce"; }
  Types infer(const Types& in) const override { return in; }
  Values backward(Graph&, const Node&, const Values& dy) const override { return dy; }
  Pattern pattern() const override { return {.rounds = 2, .sums = true}; }
};

// Marks where a value that a group shares enters work that differs among its members. It is the
// identity, and its gradient is the sum of theirs.
struct Vary final : Op {
  SharedGroups groups;

  explicit Vary(SharedGroups groups) : groups(std::move(groups)) {}
  std::string_view name() const override { return "vary"; }
  std::string attributes() const override { return groups->label; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return in;
  }
  Values backward(Graph& graph, const Node&, const Values& dy) const override {
    return {graph.add(AllReduce(groups), dy)};
  }
};

// [n * R, ...] -> [R, ...]: member i gets the sum of everyone's i-th run of rows.
struct ReduceScatter final : Collective {
  using Collective::Collective;
  std::string_view name() const override { return "reduce_scatter"; }
  Types infer(const Types& in) const override {
    Types out;
    for (const Type& type : in) out.push_back(type.with_dim(0, type.dim(0).over(group_size())));
    return out;
  }
  Pattern pattern() const override { return {.sums = true}; }
};

// [R, ...] -> [n * R, ...]
struct AllGather final : Collective {
  using Collective::Collective;
  std::string_view name() const override { return "all_gather"; }
  Types infer(const Types& in) const override {
    Types out;
    for (const Type& type : in) out.push_back(type.with_dim(0, type.dim(0).times(group_size())));
    return out;
  }
  Values backward(Graph& graph, const Node&, const Values& dy) const override {
    return graph.add_all(ReduceScatter(groups), dy);
  }
};

// (x[R, ...], sent[n], received[n]) -> [rows, ...]: member i is sent the next sent[i] rows, and
// received[i] rows come from it. Without the counts the runs are equal.
struct AllToAll final : Collective {
  Dim rows;

  AllToAll(SharedGroups groups, Dim rows) : Collective(std::move(groups)), rows(std::move(rows)) {}
  std::string_view name() const override { return "all_to_all"; }
  Types infer(const Types& in) const override {
    require(in.size() == 1 || in.size() == 3, *this, in, "needs both lists of counts, or neither");
    return {in[0].with_dim(0, rows)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Values& in = node.inputs;
    return {graph.add(AllToAll(groups, graph.type(in[0]).dim(0)),
                      in.size() == 1 ? dy : Values{dy[0], in[2], in[1]})};
  }
  Pattern pattern() const override { return {.is_pairwise = true}; }
  // Routing is taken to be even: a rank is sent as many rows as it sends.
  void assume_sizes(const Types& in, Sizes& sizes) const override {
    if (in.size() == 3) sizes.try_emplace(rows.str(), in[0].dim(0).size(sizes));
  }
};

}  // namespace treadle::ops
