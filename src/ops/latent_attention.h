// Latent attention in its absorbed form, and the indexer that makes it sparse.
//
// A selection is [T, K]: for each query, positions in its own sequence, ascending, with -1 filling
// the end of a row. Positions mean the same in a forest and in a cache. Where the selection is left
// out, a query attends to every key that it sees.
#pragma once

#include "batch/symbols.h"
#include "ops/elementwise.h"

namespace treadle::ops {

// A matrix's rows are cut into `heads` equal runs, and block h is `rows` rows of run h.
struct HeadBlocksBase : Op {
  int64_t heads;
  int64_t first_row;
  int64_t rows;

  HeadBlocksBase(int64_t heads, int64_t first_row, int64_t rows)
      : heads(heads), first_row(first_row), rows(rows) {}
};

// (a[T, H * rows], b[T, H * C]) -> dw[all_rows, C], with a_h^T * b_h in block h.
struct HeadLinearWeightGrad final : HeadBlocksBase {
  int64_t all_rows;

  HeadLinearWeightGrad(const HeadBlocksBase& blocks, int64_t all_rows)
      : HeadBlocksBase(blocks), all_rows(all_rows) {}
  std::string_view name() const override { return "head_linear_weight_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    return {Type(wide(in[0].dtype()), {all_rows, in[1].width() / heads})};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return weight_grad_flops(in[0], in[1], sizes) / heads;
  }
};

// (x[T, H * C], w[N, C]) -> [T, H * rows], each head times its block transposed.
// If `reversed`, (x[T, H * rows], w) -> [T, H * C], each head times its block.
struct HeadLinear final : HeadBlocksBase {
  bool reversed;

  HeadLinear(int64_t heads, int64_t first_row, int64_t rows, bool reversed)
      : HeadBlocksBase(heads, first_row, rows), reversed(reversed) {}
  std::string_view name() const override { return "head_linear"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2);
    const int64_t columns = in[1].width();
    require(in[0].width() == heads * (reversed ? rows : columns) &&
                (first_row + rows) * heads <= in[1].dim(0).size(),
            *this, in, "the blocks must fit the input and the matrix");
    return {in[0].with_dim(1, heads * (reversed ? columns : rows))};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    const Value x = node.inputs[0], w = node.inputs[1];
    return {graph.add(HeadLinear(heads, first_row, rows, !reversed), {dy[0], w}),
            graph.add(HeadLinearWeightGrad(*this, graph.type(w).dim(0).size()),
                      reversed ? Values{x, dy[0]} : Values{dy[0], x})};
  }
  void shard(Sharder& s, const Node& node) const override {
    s.shard_alike(node, std::make_shared<HeadLinear>(heads / s.mesh.tp, first_row, rows, reversed));
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 2.0 * in[0].dim(0).size(sizes) * heads * rows * in[1].width();
  }
};

// The pairs of a query and a key that the input `selection` leaves, if the op has it. The sequences
// are taken to be equally long, and the first K queries of each see fewer than K keys.
inline double attended_pairs(const Types& in, size_t selection, const Sizes& sizes) {
  const double pairs = sizes.at(symbols::kPairs);
  if (in.size() <= selection || pairs == 0) return pairs;
  const double queries = in[selection].dim(0).size(sizes), k = in[selection].width();
  const double length = 2 * pairs / queries - 1;
  return length <= k ? pairs : queries * (k - k * (k - 1) / (2 * length));
}

inline OpCost::Rate attention_rate(const Types& in, size_t selection) {
  return in.size() > selection ? OpCost::Rate::sparse : OpCost::Rate::attention;
}

struct LatentAttentionBase : Op {
  int64_t value_width;
  double scale;

  LatentAttentionBase(int64_t value_width, double scale) : value_width(value_width), scale(scale) {}
};

// (dout, out, lse, q, kv, [selection]) -> (dq, dkv)
struct LatentAttentionGrad final : LatentAttentionBase {
  using LatentAttentionBase::LatentAttentionBase;
  std::string_view name() const override { return "latent_attention_grad"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 5, 6);
    return {in[3], in[4]};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 4 * attended_pairs(in, 5, sizes) * (in[3].width() + in[1].width());
  }
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), attention_rate(o.in, 5));
  }
};

// (q[T, H * W], kv[S, W], [selection]) -> (out[T, H * value_width], lse[T, H])
// All heads share a key, whose first channels are also its value.
struct LatentAttention final : LatentAttentionBase {
  using LatentAttentionBase::LatentAttentionBase;
  std::string_view name() const override { return "latent_attention"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 2, 3);
    require(in[0].width() % in[1].width() == 0 && value_width <= in[1].width(), *this, in,
            "each head must be as wide as a key");
    const int64_t heads = in[0].width() / in[1].width();
    return {in[0].with_dim(1, heads * value_width), wide(in[0]).with_dim(1, heads)};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Values inputs = {dy[0], node.outputs[0], node.outputs[1]};
    inputs.insert(inputs.end(), node.inputs.begin(), node.inputs.end());
    return graph.add_all(LatentAttentionGrad(value_width, scale), inputs);
  }
  void shard(Sharder& s, const Node& node) const override { s.shard_alike(node); }
  double flops(const Types& in, const Sizes& sizes) const override {
    const int64_t heads = in[0].width() / in[1].width();
    return 2 * attended_pairs(in, 2, sizes) * heads * (in[1].width() + value_width);
  }
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), attention_rate(o.in, 2));
  }
};

// Both ops take (q[T, J * D], k[S, D], w[T, J]) first, and score key s for query t as
// sum over j of w[t, j] * relu(q[t, j] . k[s]), over sqrt(J * D).
struct IndexerBase : Op {
  void require_indexer(const Types& in) const {
    require(in[0].width() == in[1].width() * in[2].width(), *this, in,
            "needs a weight for each head");
  }
};

// -> the selection of the `k` best keys that each query sees. Ties go to the lower position.
struct IndexTopK final : IndexerBase {
  int64_t k;

  explicit IndexTopK(int64_t k) : k(k) {}
  std::string_view name() const override { return "index_top_k"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 3);
    require_indexer(in);
    return {Type(DType::i32, {in[0].dim(0), k})};
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return 2.0 * sizes.at(symbols::kPairs) * in[0].width();
  }
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), OpCost::Rate::attention);
  }
};

// (q, k, w, multiplicity[T], attention's q and kv, [selection]) -> (loss, its slopes in q, k and w)
// The divergence of the index scores' softmax from attention's probabilities, averaged over the
// heads, on the selected keys. It teaches the indexer and leaves attention alone.
struct IndexerLoss final : IndexerBase {
  double attention_scale;

  explicit IndexerLoss(double attention_scale) : attention_scale(attention_scale) {}
  std::string_view name() const override { return "indexer_loss"; }
  Types infer(const Types& in) const override {
    require_inputs(*this, in, 6, 7);
    require_indexer(in);
    return {Type(wide(in[0].dtype()), {}), in[0], in[1], in[2]};
  }
  Values backward(Graph& graph, const Node& node, const Values& dy) const override {
    Values grads;
    for (size_t i = 1; i <= 3; ++i) {
      grads.push_back(graph.add(Multiply(), {node.outputs[i], dy[0]}));
    }
    return grads;
  }
  double flops(const Types& in, const Sizes& sizes) const override {
    return attended_pairs(in, 6, sizes) * (4 * in[0].width() + 2 * in[4].width());
  }
  OpCost cost(const Operands& o) const override {
    return at_rate(Op::cost(o), attention_rate(o.in, 6));
  }
};

}  // namespace treadle::ops
