// Latent attention and the indexer in plain ATen, as dense scores under a mask, a few queries at a
// time. T queries, S keys, H attention heads, J indexer heads.

#include "ops/latent_attention.h"

#include <cmath>

#include "backends/backend.h"
#include "backends/reference/indices.h"

namespace treadle {
namespace {

void head_linear(const KernelCall& c) {
  const auto& op = c.op<ops::HeadLinear>();
  const Tensor blocks = blocks_of(op, c.in[1]).type_as(c.in[0]);
  c.set(0, by_token(by_head(c.in[0], op.heads).bmm(op.reversed ? blocks : blocks.mT())));
}

void head_linear_weight_grad(const KernelCall& c) {
  const auto& op = c.op<ops::HeadLinearWeightGrad>();
  blocks_of(op, c.accumulator(0))
      .add_(by_head(c.in[0], op.heads).mT().bmm(by_head(c.in[1], op.heads)));
}

// Some queries of a segment, with its keys in order of position.
struct Block {
  RowRange queries;
  Tensor key_rows;
  Tensor hidden;  // [T, S]: true where a query does not attend.

  Tensor own(const Tensor& x) const { return x.narrow(0, queries.begin, queries.length); }
  Tensor keys(const Tensor& x) const { return x.index_select(0, key_rows); }

  // [H, T, S]
  Tensor head_products(const Tensor& q, const Tensor& k) const {
    return by_head(own(q), q.size(1) / k.size(1)).matmul(keys(k).t());
  }
  Tensor attention_scores(const Tensor& q, const Tensor& kv, double scale) const {
    return (head_products(q, kv) * scale).masked_fill(hidden, -INFINITY);
  }
  // [J, T, 1]
  Tensor index_weights(std::span<const Tensor> in) const {
    return own(in[2]).t().unsqueeze(2) / std::sqrt(in[0].size(1));
  }
  Tensor index_scores(std::span<const Tensor> in) const {
    return (head_products(in[0], in[1]).relu() * index_weights(in))
        .sum(0)
        .masked_fill(hidden, -INFINITY);
  }
};

// Input `selection` is the selection, if there are that many.
template <typename Visit>
void for_each_block(const KernelCall& c, size_t selection, Visit visit) {
  constexpr int32_t kQueries = 16;
  for (const AttentionSegment& segment : c.layout) {
    const Tensor key_rows = key_rows_of(segment, c.device());
    const int64_t keys = segment.num_keys();
    for (int32_t row = segment.queries.begin; row < segment.queries.end(); row += kQueries) {
      Block block{{row, std::min(kQueries, segment.queries.end() - row)}, key_rows, {}};
      const int64_t position = keys - (segment.queries.end() - row);
      block.hidden = future_keys(position, block.queries.length, keys, c.device());
      if (selection < c.in.size()) {  // The filler, -1, lands in a spare column.
        block.hidden = block.hidden.new_ones({block.queries.length, keys + 1})
                           .scatter(1, block.own(c.in[selection]).to(at::kLong) + 1, false)
                           .slice(1, 1);
      }
      visit(block);
    }
  }
}

void latent_attention(const KernelCall& c) {
  const auto& op = c.op<ops::LatentAttention>();
  const Tensor &out = c.output(0), &lse = c.output(1);
  for_each_block(c, 2, [&](const Block& b) {
    const Tensor scores = b.attention_scores(c.in[0], c.in[1], op.scale);
    const Tensor values = b.keys(c.in[1]).narrow(1, 0, op.value_width);
    b.own(out).copy_(by_token(scores.softmax(2).matmul(values)));
    b.own(lse).copy_(scores.logsumexp(2).t());
  });
}

void latent_attention_grad(const KernelCall& c) {
  const auto& op = c.op<ops::LatentAttentionGrad>();
  const Tensor &q = c.in[3], &kv = c.in[4], &dq = c.output(0), &dkv = c.accumulator(1);
  const int64_t heads = q.size(1) / kv.size(1);
  for_each_block(c, 5, [&](const Block& b) {
    const Tensor keys = b.keys(kv), dout = by_head(b.own(c.in[0]), heads);
    const Tensor p = b.attention_scores(q, kv, op.scale).softmax(2);
    const Tensor dp = dout.matmul(keys.narrow(1, 0, op.value_width).t());
    const Tensor ds = p * (dp - (dp * p).sum(2, true)) * op.scale;
    b.own(dq).copy_(by_token(ds.matmul(keys)));
    const Tensor dkeys = ds.mT().bmm(by_head(b.own(q), heads)).sum(0);
    dkeys.narrow(1, 0, op.value_width).add_(p.mT().bmm(dout).sum(0));
    dkv.index_add_(0, b.key_rows, dkeys);
  });
}

void index_top_k(const KernelCall& c) {
  const Tensor& selection = c.output(0).fill_(-1);
  for_each_block(c, c.in.size(), [&](const Block& b) {
    const Tensor best = best_columns(b.index_scores(c.in), selection.size(1));
    b.own(selection)
        .slice(1, 0, best.size(1))
        .copy_(best.masked_fill(b.hidden.gather(1, best), -1));
  });
}

void indexer_loss(const KernelCall& c) {
  constexpr double kFloor = 1e-10;
  const double scale = c.op<ops::IndexerLoss>().attention_scale;
  const Tensor &q = c.in[0], &k = c.in[1];
  const Tensor &dq = c.output(1), &dk = c.accumulator(2), &dw = c.output(3);
  Tensor loss = q.new_zeros({}, at::kDouble);
  for_each_block(c, 6, [&](const Block& b) {
    const Tensor weights = b.own(c.in[3]).unsqueeze(1);
    const Tensor p = b.attention_scores(c.in[4], c.in[5], scale).softmax(2).mean(0);
    const Tensor guess = b.index_scores(c.in).log_softmax(1);
    const Tensor terms = p * (p.clamp_min(kFloor).log() - guess.masked_fill(b.hidden, 0));
    loss = loss + (terms * weights).sum(at::kDouble);

    const Tensor dscores = (guess.exp() - p) * weights, products = b.head_products(q, k);
    const Tensor dproducts = dscores * b.index_weights(c.in) * products.gt(0);
    b.own(dq).copy_(by_token(dproducts.matmul(b.keys(k))));
    dk.index_add_(0, b.key_rows, dproducts.mT().bmm(by_head(b.own(q), dw.size(1))).sum(0));
    b.own(dw).copy_((dscores * products.relu()).sum(2).t() / std::sqrt(q.size(1)));
  });
  c.set(0, loss);
}

}  // namespace

void add_reference_latent_kernels(KernelTable& table) {
  table.insert({{"head_linear", head_linear},
                {"head_linear_weight_grad", head_linear_weight_grad},
                {"latent_attention", latent_attention},
                {"latent_attention_grad", latent_attention_grad},
                {"index_top_k", index_top_k},
                {"indexer_loss", indexer_loss}});
}

}  // namespace treadle
