// Ops that move rows and do no arithmetic on the way forward.
#pragma once

#include "ops/shares.h"

namespace treadle::ops {

// The same elements under another type. The sizes must agree when it runs.
struct View final : Op {
  Type type;

  explicit View(Type type) : type(std::move(type)) {}
  std::string_view name() const override { return "view"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    require(in[0].dtype() == type.dtype(), *this, in, "cannot change the dtype");
    return {type};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    return {graph.add(View(graph.type(node.inputs[0])), {dy[0]})};
  }
  bool is_cheap() const override { return true; }
  OutputMemory output_memory() const override { return OutputMemory::first_input; }
};

// (dy[N, D], ids[N]) -> [rows, D], each row the sum of those that name it, save row `frozen_row`.
struct ScatterAdd final : Op {
  Dim rows;
  int64_t frozen_row;
  bool widens;

  ScatterAdd(Dim rows, int64_t frozen_row, bool widens = false)
      : rows(std::move(rows)), frozen_row(frozen_row), widens(widens) {}
  std::string_view name() const override { return "scatter_add"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(is_index_list(in[1]) && in[0].dim(0) == in[1].dim(0), *this, in, "needs an id a row");
    return {(widens ? wide(in[0]) : in[0]).with_dim(0, rows)};
  }
  OpCost cost(const Operands& o) const override { return {.moved_bytes = 3 * o.in_bytes[0]}; }
};

// (table[R, D], ids[N]) -> [N, D]: an embedding, or a choice of tokens. The id -1 gives zeros. Row
// `frozen_row` gets no gradient, as the padding row of an embedding in transformers.
struct Gather final : Op {
  DType dtype;
  int64_t frozen_row = -1;
  bool of_parameter = false;  // If so, its gradient is left unrounded.

  explicit Gather(DType dtype) : dtype(dtype) {}
  static Gather embedding(DType dtype, int64_t frozen_row = -1) {
    Gather gather(dtype);
    gather.frozen_row = frozen_row;
    gather.of_parameter = true;
    return gather;
  }
  std::string_view name() const override { return "gather"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0].rank() == 2 && is_index_list(in[1]), *this, in, "needs a matrix and ids");
    return {Type(dtype, {in[1].dim(0), in[0].dim(1)})};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Dim rows = graph.type(node.inputs[0]).dim(0);
    return {graph.add(ScatterAdd(rows, frozen_row, of_parameter), {dy[0], node.inputs[1]})};
  }
  void shard(Sharder& s, const Node& node) const override {
    const Value table = node.inputs[0];
    if (!of_parameter && dtype == s.model.type(table).dtype() && s.state(table) != ShardState::rows)
      return s.replace(node, node.op, {s.local(table), s.whole(node.inputs[1])}, s.state(table));
    if (s.state(table) != ShardState::rows) return Op::shard(s, node);
    const auto own = std::make_shared<Gather>(*this);
    own->frozen_row -= own_table_rows(s, table).begin;
    s.replace(node, own, {s.local(table), own_ids(s, table, s.whole(node.inputs[1]))},
              ShardState::partial);
  }
  bool is_cheap() const override { return true; }
  OpCost cost(const Operands& o) const override { return {.moved_bytes = 2 * o.out_bytes[0]}; }
};

// The identity, through which no gradient passes.
struct StopGradient final : Op {
  std::string_view name() const override { return "stop_gradient"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return in;
  }
  bool is_differentiable() const override { return false; }
  bool is_cheap() const override { return true; }
  OutputMemory output_memory() const override { return OutputMemory::first_input; }
};

// ([T, H * a], [T, H * b], ...) -> [T, H * (a + b + ...)], joining the inputs head by head.
struct Concat final : Op {
  int64_t heads;

  explicit Concat(int64_t heads) : heads(heads) {}
  std::string_view name() const override { return "concat"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2, SIZE_MAX);
    int64_t width = 0;
    for (const Type& type : in) {
      require(type.dim(0) == in[0].dim(0) && type.width() % heads == 0, *this, in,
              "needs equal rows and whole heads");
      width += type.width();
    }
    return {in[0].with_dim(1, width)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override;
  void shard(Sharder& s, const Node& node) const override {
    s.shard_alike(node, std::make_shared<Concat>(heads / s.mesh.tp));
  }
};

// (dy[T, H * D]) -> [T, D]
struct SumHeads final : Op {
  int64_t heads;

  explicit SumHeads(int64_t heads) : heads(heads) {}
  std::string_view name() const override { return "sum_heads"; }
  Types infer(const Types& in) const override {
    require(in.size() == 1 && in[0].width() % heads == 0, *this, in, "needs whole heads");
    return {in[0].with_dim(1, in[0].width() / heads)};
  }
};

// (x[T, D]) -> [T, H * D], the same in every head.
struct RepeatHeads final : Op {
  int64_t heads;

  explicit RepeatHeads(int64_t heads) : heads(heads) {}
  std::string_view name() const override { return "repeat_heads"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {in[0].with_dim(1, heads * in[0].width())};
  }
  Values backward(Graph& graph, const Node&, const Values& dy) const override {
    return {graph.add(SumHeads(heads), dy)};
  }
  bool is_cheap() const override { return true; }
};

// The reverse of Concat; `widths` are those within a head.
struct Split final : Op {
  int64_t heads;
  std::vector<int64_t> widths;

  Split(int64_t heads, std::vector<int64_t> widths) : heads(heads), widths(std::move(widths)) {}
  std::string_view name() const override { return "split"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    Types parts;
    for (int64_t width : widths) parts.push_back(in[0].with_dim(1, heads * width));
    require(Concat(heads).infer(parts) == in, *this, in, "the widths must fill each head");
    return parts;
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Values parts = dy;
    for (size_t i = 0; i < parts.size(); ++i) {
      if (!parts[i]) parts[i] = graph.add(Fill(graph.type(node.outputs[i]), 0));
    }
    return {graph.add(Concat(heads), parts)};
  }
  // Shares are whole heads, or else a share of each of several equal parts.
  void shard(Sharder& s, const Node& node) const override {
    Split own(heads / s.mesh.tp, widths);
    if (own.heads == 0) {
      own.heads = 1;
      for (int64_t& width : own.widths)
        width = even_share(width, s.mesh.tp, s.index(Axis::tp)).size();
    }
    s.shard_alike(node, std::make_shared<Split>(own));
  }
};

inline Values Concat::backward(Graph& graph, const Node& node, const Values& dy) const {
  std::vector<int64_t> widths;
  for (Value input : node.inputs) widths.push_back(graph.type(input).width() / heads);
  return graph.add_all(Split(heads, widths), dy);
}

}  // namespace treadle::ops
