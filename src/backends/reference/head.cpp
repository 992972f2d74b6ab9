// The head and sampling in plain ATen.

#include "ops/head.h"

#include "backends/divergence.h"
#include "backends/head_chunks.h"
#include "backends/reference/indices.h"

namespace treadle {
namespace {

// Where each of a chunk's targets lies in its flattened logits.
Tensor flat_targets(const HeadChunk& chunk, const Tensor& rows, const Tensor& ids, int64_t vocab) {
  return (chunk.targets_of(rows).to(at::kLong) - chunk.first_row) * vocab +
         chunk.targets_of(ids).clamp_min(0);
}

void logprob_head(const KernelCall& c) {
  const auto& op = c.op<ops::LogProbHead>();
  const Tensor &h = c.in[0], w = c.in[1].type_as(h);
  const Tensor &logprobs = c.output(0), &lse = c.output(1), &kept = c.output(2);
  if (c.out[3].wanted) c.output(3);
  for (const HeadChunk& chunk : head_chunks(h.size(0), op.chunk_rows, c.in[2])) {
    const Tensor logits = soft_capped(chunk.rows_of(h).mm(w.t()), op.soft_cap);
    const Tensor z = logits / op.temperature;
    const Tensor places = flat_targets(chunk, c.in[2], c.in[3], w.size(0));
    chunk.targets_of(logprobs).copy_(
        at::where(chunk.targets_of(c.in[3]) < 0, 0, z.log_softmax(1).take(places)));
    chunk.rows_of(lse).copy_(z.logsumexp(1));
    if (c.out[2].wanted && chunk.is_in(kept)) chunk.rows_of(kept).copy_(logits);
    note_best(c, chunk.first_row, logits);
  }
}

void logprob_head_grad(const KernelCall& c) {
  const auto& op = c.op<ops::LogProbHeadGrad>();
  const Tensor &h = c.in[1], w = c.in[2].type_as(h), &kept = c.in[6];
  const Tensor &dh = c.output(0), &dw = c.accumulator(1);
  for (const HeadChunk& chunk : head_chunks(h.size(0), op.chunk_rows, c.in[3])) {
    const Tensor logits = chunk.is_in(kept) ? chunk.rows_of(kept)
                                            : soft_capped(chunk.rows_of(h).mm(w.t()), op.soft_cap);
    const Tensor picked = logits.new_zeros(logits.sizes()), slopes = chunk.targets_of(c.in[0]);
    picked.view(-1).index_add_(0, flat_targets(chunk, c.in[3], c.in[4], w.size(0)),
                               slopes * chunk.targets_of(c.in[4]).ge(0));
    const Tensor totals = logits.new_zeros({chunk.rows})
                              .index_add_(0, chunk.targets_of(c.in[3]) - chunk.first_row, slopes);
    const Tensor p = (logits / op.temperature - chunk.rows_of(c.in[5]).unsqueeze(1)).exp();
    const Tensor dlogits = (picked - p * totals.unsqueeze(1)) / op.temperature;
    if (op.soft_cap != 0) dlogits.mul_(soft_cap_slope(logits, op.soft_cap));
    chunk.rows_of(dh).copy_(dlogits.mm(w));
    dw.addmm_(dlogits.t(), chunk.rows_of(h));
  }
}

void is_likeliest(const KernelCall& c) {
  const auto& op = c.op<ops::IsLikeliest>();
  const Tensor best =
      c.in[0].view({op.shares, c.in[0].size(0) / op.shares, 2}).index_select(1, c.in[1]);
  const Tensor share = best.select(2, 0).argmax(0, /*keepdim=*/true);
  const Tensor first_id = (share * op.vocab).floor_divide(op.shares);
  c.set(0, (best.select(2, 1).gather(0, share).to(at::kLong) + first_id).eq(c.in[2]));
}

void sample(const KernelCall& c) {
  const Tensor logits = c.in[0].index_select(0, c.in[1]);  // [N, V]
  const SamplingRules rules(c.in[3].index_select(0, c.in[1]));
  const Tensor logprobs = (logits.to(at::kDouble) / rules.temperature).log_softmax(1);
  const Tensor order = logits.argsort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor ranked = rules.cut(logprobs.exp().gather(1, order));
  const Tensor running = ranked.scatter(1, order, ranked).cumsum(1);
  const Tensor mark = c.in[2].unsqueeze(1) * running.narrow(1, -1, 1);
  const Tensor tokens = running.le(mark).sum(1, true).clamp_max(logits.size(1) - 1);
  c.set(0, tokens);
  c.set(1, logprobs.gather(1, tokens));
  c.set(2, -(logprobs.exp() * logprobs).sum(1));
}

void top_tokens(const KernelCall& c) {
  const Tensor logits = c.in[0].index_select(0, c.in[1]);
  const auto [values, ids] = logits.topk(c.op<ops::TopTokens>().count, 1);
  c.set(0, ids);
  c.set(1, values - logits.gather(1, c.in[2].to(at::kLong).unsqueeze(1)));
}

constexpr HeadProducts kReferenceProducts{
    [](const KernelCall&, const Tensor& h, const Tensor& w, const Tensor& out) {
      out.copy_(h.mm(w.type_as(h).t()));
    },
    [](const KernelCall&, const Tensor& dlogits, const Tensor& w, const Tensor& out) {
      out.copy_(dlogits.mm(w.type_as(dlogits)));
    },
    [](const KernelCall&, const Tensor& dlogits, const Tensor& h, const Tensor& sum) {
      sum.addmm_(dlogits.t(), h);
    }};

}  // namespace

void add_reference_head_kernels(KernelTable& table) {
  table.insert({{"logprob_head", logprob_head},
                {"logprob_head_grad", logprob_head_grad},
                {"is_likeliest", is_likeliest},
                {"sample", sample},
                {"top_tokens", top_tokens}});
  add_divergence_kernels<kReferenceProducts>(table);
}

}  // namespace treadle
