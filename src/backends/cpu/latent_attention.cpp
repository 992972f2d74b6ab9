// Latent attention and the indexer on the tuned CPU kernels.

#include "ops/latent_attention.h"

#include <cmath>

#include "backends/cpu/pointers.h"

namespace treadle {
namespace tuned {
namespace {

cpu::HeadBlocks blocks(const KernelCall& c) {
  const auto& op = c.op<ops::HeadBlocksBase>();
  return {op.heads, op.first_row, op.rows};
}

void head_linear(const KernelCall& c) {
  c.backend.cpu().sparse.head_linear(floats(c.in[0]), c.in[0].size(0), matrix(c.in[1]), blocks(c),
                                     c.op<ops::HeadLinear>().reversed, floats(c.output(0)));
}

void head_linear_weight_grad(const KernelCall& c) {
  const Tensor& dw = c.accumulator(0);
  c.backend.cpu().sparse.head_linear_weight_grad(floats(c.in[0]), floats(c.in[1]), c.in[0].size(0),
                                                 blocks(c), dw.size(0), dw.size(1), floats(dw));
}

cpu::Selection selection(const KernelCall& c, size_t index) {
  return index < c.in.size() ? cpu::Selection{ints(c.in[index]), c.in[index].size(1)}
                             : cpu::Selection{};
}

cpu::LatentShape latent_shape(const Tensor& q, const Tensor& kv, int64_t value_width,
                              double scale) {
  return {q.size(1) / kv.size(1), kv.size(1), value_width, kv.size(0), static_cast<float>(scale)};
}

void latent_attention(const KernelCall& c) {
  const auto& op = c.op<ops::LatentAttention>();
  const Tensor &q = c.in[0], &kv = c.in[1];
  c.backend.cpu().sparse.latent_attention(
      floats(q), floats(kv), latent_shape(q, kv, op.value_width, op.scale), c.layout,
      selection(c, 2), floats(c.output(0)), floats(c.output(1)));
}

void latent_attention_grad(const KernelCall& c) {
  const auto& op = c.op<ops::LatentAttentionGrad>();
  const Tensor &q = c.in[3], &kv = c.in[4];
  c.backend.cpu().sparse.latent_attention_grad(
      floats(c.in[0]), floats(q), floats(kv), floats(c.in[1]), floats(c.in[2]),
      latent_shape(q, kv, op.value_width, op.scale), c.layout, selection(c, 5), floats(c.output(0)),
      floats(c.output(1)));
}

cpu::Indexer indexer(const KernelCall& c) {
  const Tensor &q = c.in[0], &k = c.in[1], &w = c.in[2];
  const auto scale = static_cast<float>(1 / std::sqrt(q.size(1)));
  return {floats(q), floats(k), floats(w), w.size(1), k.size(1), k.size(0), scale};
}

void index_top_k(const KernelCall& c) {
  c.backend.cpu().sparse.index_top_k(indexer(c), c.layout, c.op<ops::IndexTopK>().k,
                                     ints(c.output(0)));
}

void indexer_loss(const KernelCall& c) {
  const Tensor &q = c.in[4], &kv = c.in[5];
  c.output(0).fill_(c.backend.cpu().sparse.indexer_loss(
      indexer(c), floats(q), floats(kv),
      latent_shape(q, kv, kv.size(1), c.op<ops::IndexerLoss>().attention_scale), c.layout,
      selection(c, 6), floats(c.in[3]), floats(c.output(1)), floats(c.output(2)),
      floats(c.output(3))));
}

}  // namespace
}  // namespace tuned

void add_tuned_latent_kernels(KernelTable& table) {
  table["head_linear"] = invariant(tuned::head_linear);
  table["head_linear_weight_grad"] = tuned::head_linear_weight_grad;
  table["latent_attention"] = invariant(tuned::latent_attention);
  table["latent_attention_grad"] = tuned::latent_attention_grad;
  table["index_top_k"] = invariant(tuned::index_top_k);
  table["indexer_loss"] = tuned::indexer_loss;
}

}  // namespace treadle
