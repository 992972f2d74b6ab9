// A frozen table of which a few rows train, as those of new tokens do under LoRA.
#pragma once

#include "ops/shares.h"

namespace treadle::ops {

// (dy[V, D]) -> drows[N, D]
struct ReplaceRowsGrad final : Op {
  std::vector<int32_t> ids;

  explicit ReplaceRowsGrad(std::vector<int32_t> ids) : ids(std::move(ids)) {}
  std::string_view name() const override { return "replace_rows_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    return {Type(wide(in[0].dtype()), {std::ssize(ids), in[0].dim(1)})};
  }
};

// (w[V, D], rows[N, D]) -> w, with rows[i] in the place of its row ids[i]. The id -1 stands for a
// row outside w. No gradient reaches w.
struct ReplaceRows final : Op {
  std::vector<int32_t> ids;

  explicit ReplaceRows(std::vector<int32_t> ids) : ids(std::move(ids)) {}
  std::string_view name() const override { return "replace_rows"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[1].dims() == std::vector{Dim(std::ssize(ids)), in[0].dim(1)}, *this, in,
            "needs a row for each id");
    return {in[0]};
  }
  Values backward(Graph& graph, const Node&, const Values& dy) const override {
    return {{}, graph.add(ReplaceRowsGrad(ids), {dy[0]})};
  }
  // For a table that is only these rows of the whole.
  ReplaceRows within(const Interval& share) const {
    ReplaceRows own = *this;
    for (int32_t& id : own.ids)
      id = id >= share.begin && id < share.end ? static_cast<int32_t>(id - share.begin) : -1;
    return own;
  }
  void shard(Sharder& s, const Node& node) const override {
    const Value table = node.inputs[0];
    s.replace(node, std::make_shared<ReplaceRows>(within(own_table_rows(s, table))),
              {s.local(table), s.varying(node.inputs[1])}, s.state(table));
  }
  bool is_cheap() const override { return true; }
};

}  // namespace treadle::ops
