// Latent attention and the indexer as products over blocks of queries. Their heads are too wide
// for flash attention, but share one key, so a query's heads make the rows of a matrix.
// T queries in a block, S keys, H heads.

#include "ops/latent_attention.h"

#include <cmath>

#include "backends/aten/products.h"
#include "backends/backend.h"
#include "backends/reference/indices.h"

namespace treadle {
namespace aten {
namespace {

constexpr int64_t kBlockElements = int64_t{1} << 26;  // In a block's scores, or its keys.
// Scoring up to so many times the selected keys costs less than gathering each query's own.
constexpr int64_t kMaskedRatio = 4;

void head_linear(const KernelCall& c) {
  const auto& op = c.op<ops::HeadLinear>();
  const Tensor blocks = blocks_of(op, c.in[1]);
  c.set(0, by_token(product(by_head(c.in[0], op.heads), op.reversed ? blocks : blocks.mT(),
                            c.out[0].dtype)));
}

void head_linear_weight_grad(const KernelCall& c) {
  const auto& op = c.op<ops::HeadLinearWeightGrad>();
  blocks_of(op, c.accumulator(0))
      .add_(product(by_head(c.in[0], op.heads).mT(), by_head(c.in[1], op.heads), c.out[0].dtype));
}

struct Block {
  int64_t first = 0, queries = 0;
  Tensor key_rows;  // [S] if the queries share their keys, else [T, S].
  Tensor hidden;    // [T, 1, S]: true where a query does not attend.

  Tensor own(const Tensor& x) const { return x.narrow(0, first, queries); }
  // [T, H, width]
  Tensor heads(const Tensor& x, int64_t width) const {
    return own(x).unflatten(1, {x.size(1) / width, width});
  }
  Tensor keys(const Tensor& x) const {
    return x.index_select(0, key_rows.flatten()).unflatten(0, key_rows.sizes());
  }
  // Of [T, H, A] with a matrix, or with one for each query.
  Tensor times(const Tensor& x, const Tensor& y, at::ScalarType dtype) const {
    if (y.dim() == 3) return product(x, y, dtype);
    return product(x.flatten(0, 1), y, dtype).unflatten(0, {queries, x.size(1)});
  }
  // [T, H, S]
  Tensor products(const Tensor& q, const Tensor& keys) const {
    return times(heads(q, keys.size(-1)), keys.mT(), at::kFloat);
  }
  Tensor scores(const Tensor& q, const Tensor& keys, double scale) const {
    return products(q, keys).mul_(scale).masked_fill_(hidden, -INFINITY);
  }
  // For each key, the sum over its queries and heads of weights[T, H, S] times x[T, H, C].
  Tensor by_key(const Tensor& weights, const Tensor& x) const {
    if (key_rows.dim() == 2) return product(weights.mT(), x, at::kFloat).flatten(0, 1);
    return product(weights.flatten(0, 1).t(), x.flatten(0, 1), at::kFloat);
  }
  // [T, J, 1]
  Tensor index_weights(std::span<const Tensor> in) const {
    return widened(own(in[2])).unsqueeze(2) / std::sqrt(in[0].size(1));
  }
  // [T, 1, S], from the indexer's products after their relu.
  Tensor index_scores(const Tensor& products, std::span<const Tensor> in) const {
    return index_weights(in).mT().bmm(products).masked_fill_(hidden, -INFINITY);
  }
};

// Each query with a list of keys. This reads the table alone, so it can be replayed.
template <typename Visit>
void for_each_list(const KeyTable& table, const Tensor& selection, int64_t width, Visit visit) {
  const int64_t all = table.first_key.size(0);
  const Tensor positions =
      selection.defined()
          ? selection.slice(1, 0, table.max_keys)
          : at::arange(table.max_keys, table.first_key.options()).expand({all, table.max_keys});
  const int64_t step = std::max<int64_t>(1, kBlockElements / (positions.size(1) * width));
  for (int64_t first = 0; first < all; first += step) {
    Block b{first, std::min(step, all - first)};
    const Tensor own = b.own(positions);
    const Tensor hidden = (own < 0) | (own >= b.own(table.key_counts).unsqueeze(1));
    const Tensor places = b.own(table.first_key).unsqueeze(1) + own.masked_fill(hidden, 0);
    b.key_rows = table.key_rows.index_select(0, places.flatten()).view_as(places);
    b.hidden = hidden.unsqueeze(1);
    visit(b);
  }
}

// Input `index` is the selection, if there are that many. `heads` and `width` are the largest.
template <typename Visit>
void for_each_block(const KernelCall& c, size_t index, int64_t heads, int64_t width, Visit visit) {
  const KeyTable& table = c.key_table();
  const Tensor selection = index < c.in.size() ? c.in[index] : Tensor();
  if (table.one_query_each ||
      (selection.defined() && table.max_keys > kMaskedRatio * selection.size(1))) {
    return for_each_list(table, selection, std::max(heads, width), visit);
  }
  int64_t first_key = 0;
  for (const AttentionSegment& segment : c.layout) {
    const int64_t end = segment.queries.end(), all_keys = segment.num_keys();
    const int64_t step = std::max<int64_t>(1, kBlockElements / (heads * all_keys + 1));
    for (int64_t first = segment.queries.begin; first < end; first += step) {
      Block b{first, std::min(step, end - first)};
      const int64_t keys = all_keys - (end - first - b.queries);
      b.key_rows = table.key_rows.narrow(0, first_key, keys);
      if (selection.defined()) {  // The filler, -1, lands in a spare column.
        b.hidden = selection.new_ones({b.queries, keys + 1}, at::kBool)
                       .scatter_(1, b.own(selection).to(at::kLong) + 1, false)
                       .slice(1, 1);
      } else {
        b.hidden = at::arange(keys, b.key_rows.options()) >= b.own(table.key_counts).unsqueeze(1);
      }
      b.hidden = b.hidden.unsqueeze(1);
      visit(b);
    }
    first_key += all_keys;
  }
}

void latent_attention(const KernelCall& c) {
  const auto& op = c.op<ops::LatentAttention>();
  const Tensor &q = c.in[0], &kv = c.in[1], &out = c.output(0), &lse = c.output(1);
  for_each_block(c, 2, lse.size(1), kv.size(1), [&](const Block& b) {
    const Tensor keys = b.keys(kv), scores = b.scores(q, keys, op.scale), p = scores.softmax(2);
    if (c.out[1].wanted) b.own(lse).copy_(scores.amax(2) - p.amax(2).log());
    b.own(out).copy_(
        b.times(p.type_as(q), keys.narrow(-1, 0, op.value_width), q.scalar_type()).flatten(1));
  });
}

void latent_attention_grad(const KernelCall& c) {
  const auto& op = c.op<ops::LatentAttentionGrad>();
  const Tensor &lse = c.in[2], &q = c.in[3], &kv = c.in[4], &dq = c.output(0);
  const Tensor dkv = lse.new_zeros(kv.sizes());
  for_each_block(c, 5, lse.size(1), kv.size(1), [&](const Block& b) {
    const Tensor keys = b.keys(kv), dout = b.heads(c.in[0], op.value_width);
    const Tensor p = b.scores(q, keys, op.scale).sub_(b.own(lse).unsqueeze(2)).exp_();
    const Tensor mean = (widened(dout) * b.heads(c.in[1], op.value_width)).sum(2, true);
    const Tensor dp = b.products(c.in[0], keys.narrow(-1, 0, op.value_width));
    const Tensor ds = dp.sub_(mean).mul_(p).mul_(op.scale).type_as(q);
    b.own(dq).copy_(b.times(ds, keys, q.scalar_type()).flatten(1));
    const Tensor dkeys = b.by_key(ds, b.heads(q, kv.size(1)));
    dkeys.narrow(1, 0, op.value_width).add_(b.by_key(p.type_as(q), dout));
    dkv.index_add_(0, b.key_rows.flatten(), dkeys);
  });
  c.set(1, dkv);
}

void index_top_k(const KernelCall& c) {
  const Tensor& selection = c.output(0).fill_(-1);
  for_each_block(c, c.in.size(), c.in[2].size(1), c.in[1].size(1), [&](const Block& b) {
    const Tensor scores = b.index_scores(b.products(c.in[0], b.keys(c.in[1])).relu_(), c.in);
    const Tensor best = best_columns(scores.squeeze(1), selection.size(1));
    b.own(selection)
        .slice(1, 0, best.size(1))
        .copy_(best.masked_fill(b.hidden.squeeze(1).gather(1, best), -1));
  });
}

void indexer_loss(const KernelCall& c) {
  constexpr double kFloor = 1e-10;
  const double scale = c.op<ops::IndexerLoss>().attention_scale;
  const Tensor &q = c.in[0], &k = c.in[1], &kv = c.in[5], &dq = c.output(1), &dw = c.output(3);
  const Tensor dk = c.in[3].new_zeros(k.sizes()), loss = dk.new_zeros({}, at::kDouble);
  const int64_t heads = std::max(dw.size(1), c.in[4].size(1) / kv.size(1));
  for_each_block(c, 6, heads, std::max(k.size(1), kv.size(1)), [&](const Block& b) {
    const Tensor weights = b.own(c.in[3]).view({b.queries, 1, 1}), keys = b.keys(k);
    const Tensor p = b.scores(c.in[4], b.keys(kv), scale).softmax(2).mean(1, true);
    const Tensor products = b.products(q, keys).relu_();
    const Tensor guess = b.index_scores(products, c.in).log_softmax(2);
    const Tensor terms = p * (p.clamp_min(kFloor).log() - guess.masked_fill(b.hidden, 0));
    loss.add_((terms * weights).sum(at::kDouble));

    const Tensor dscores = (guess.exp() - p) * weights;
    const Tensor dproducts = (dscores * b.index_weights(c.in)).mul_(products.gt(0)).type_as(q);
    b.own(dq).copy_(b.times(dproducts, keys, q.scalar_type()).flatten(1));
    dk.index_add_(0, b.key_rows.flatten(), b.by_key(dproducts, b.heads(q, k.size(1))));
    b.own(dw).copy_(products.bmm(dscores.mT()).squeeze(2) / std::sqrt(q.size(1)));
  });
  c.set(0, loss);
  c.set(2, dk);
}

}  // namespace
}  // namespace aten

void add_aten_latent_kernels(KernelTable& table) {
  table["head_linear"] = aten::head_linear;
  table["head_linear_weight_grad"] = aten::head_linear_weight_grad;
  table["latent_attention"] = aten::latent_attention;
  table["latent_attention_grad"] = aten::latent_attention_grad;
  table["index_top_k"] = aten::index_top_k;
  table["indexer_loss"] = aten::indexer_loss;
}

}  // namespace treadle
