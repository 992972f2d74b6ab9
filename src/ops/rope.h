// Rotary position embedding.
#pragma once

#include "ops/rules.h"

namespace treadle::ops {

// (positions[T]) -> [T, 2F]: scale * cos(position * frequency) for F frequencies, then the sines.
// Angles are rounded to fp32, as in the code that the models were trained with.
struct RopeTable final : Op {
  std::vector<float> frequencies;
  double scale;
  DType dtype;
  // Far positions are scaled by a further 1 + boost * ln(1 + floor(position / boost_period)).
  double boost = 0;
  int64_t boost_period = 1;

  RopeTable(std::vector<float> frequencies, double scale, DType dtype)
      : frequencies(std::move(frequencies)), scale(scale), dtype(dtype) {}
  std::string_view name() const override { return "rope_table"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 1);
    require(is_index_list(in[0]), *this, in, "needs positions");
    return {Type(dtype, {in[0].dim(0), 2 * std::ssize(frequencies)})};
  }
};

// (x[T, H * head_dim], table[T, W]) -> y. In each head, the W channels from `offset` turn in pairs:
// (j, j + W / 2), or (2j, 2j + 1) when interleaved.
struct Rope final : Op {
  int64_t head_dim;
  int64_t offset;
  bool interleaved;
  bool inverse = false;

  explicit Rope(int64_t head_dim, int64_t offset = 0, bool interleaved = false)
      : head_dim(head_dim), offset(offset), interleaved(interleaved) {}
  std::string_view name() const override { return "rope"; }
  std::string attributes() const override { return inverse ? "inverse" : ""; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    require(in[0].dim(0) == in[1].dim(0) && in[0].width() % head_dim == 0 &&
                offset + in[1].width() <= head_dim,
            *this, in, "the table must fit the heads");
    return {in[0]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Rope back = *this;
    back.inverse = !inverse;
    return {graph.add(back, {dy[0], node.inputs[1]})};
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
};

}  // namespace treadle::ops
