// The head and sampling, with logits in fp32. The host never learns which rows the targets lie in.

#include "ops/head.h"

#include <ATen/ops/searchsorted.h>

#include "backends/aten/products.h"
#include "backends/divergence.h"
#include "backends/head_chunks.h"
#include "backends/reference/indices.h"

namespace treadle {
namespace aten {
namespace {

struct Chunk {
  int64_t first = 0, rows = 0;
  Tensor holds;   // For every target, whether it is a token of w in one of these rows.
  Tensor places;  // In the flattened logits, if so.

  Tensor rows_of(const Tensor& x) const { return x.narrow(0, first, rows); }
  bool is_in(const Tensor& kept) const { return first + rows <= kept.size(0); }
};

template <typename Visit>
void for_each_chunk(const KernelCall& c, std::span<const Tensor> head, Visit visit) {
  const int64_t all = head[0].size(0), vocab = head[1].size(0);
  const int64_t step = c.op<ops::HeadBase>().chunk_rows;
  const Tensor flat = at::where(head[3] < 0, -1, head[2].to(at::kLong) * vocab + head[3]);
  for (int64_t first = 0; first < all; first += step) {
    const int64_t rows = std::min(step, all - first);
    const Tensor places = flat - first * vocab, held = places.clamp(0, rows * vocab - 1);
    visit(Chunk{first, rows, held == places, held});
  }
}

Tensor over_temperature(const Tensor& logits, double temperature) {
  return temperature == 1 ? logits : logits / temperature;
}

void logprob_head(const KernelCall& c) {
  const double temperature = c.op<ops::LogProbHead>().temperature,
               cap = c.op<ops::LogProbHead>().soft_cap;
  const Tensor &h = c.in[0], &logprobs = c.output(0).zero_(), &lse = c.output(1);
  const Tensor kept = c.out[2].wanted ? c.output(2) : lse.narrow(0, 0, 0);
  if (c.out[3].wanted) c.output(3);
  for_each_chunk(c, c.in, [&](const Chunk& chunk) {
    const Tensor logits = chunk.is_in(kept)
                              ? chunk.rows_of(kept)
                              : c.arena.allocate({chunk.rows, c.in[1].size(0)}, lse.scalar_type());
    write_product(logits, chunk.rows_of(h), c.in[1].t());
    if (cap != 0) logits.div_(cap).tanh_().mul_(cap);
    note_best(c, chunk.first, logits);
    const Tensor z = over_temperature(logits, temperature), all = z.log_softmax(1);
    logprobs.add_(at::where(chunk.holds, all.take(chunk.places), 0));
    chunk.rows_of(lse).copy_(z.select(1, 0) - all.select(1, 0));
  });
}

void logprob_head_grad(const KernelCall& c) {
  const double temperature = c.op<ops::LogProbHeadGrad>().temperature,
               cap = c.op<ops::LogProbHeadGrad>().soft_cap;
  const Tensor &h = c.in[1], &w = c.in[2], &lse = c.in[5], &kept = c.in[6];
  const Tensor slopes = c.in[0] / temperature;
  const Tensor totals = lse.new_zeros(lse.sizes()).index_add_(0, c.in[3], slopes, -1).unsqueeze(1);
  if (c.out[0].wanted) c.output(0);
  if (c.out[1].wanted) c.accumulator(1);
  for_each_chunk(c, c.in.subspan(1), [&](const Chunk& chunk) {
    const Tensor logits =
        chunk.is_in(kept) ? chunk.rows_of(kept)
                          : soft_capped(product(chunk.rows_of(h), w.t(), lse.scalar_type()), cap);
    Tensor dlogits = (-chunk.rows_of(lse)).unsqueeze(1).add(logits, 1 / temperature);
    dlogits.exp_().mul_(chunk.rows_of(totals));
    dlogits.view(-1).index_add_(0, chunk.places, at::where(chunk.holds, slopes, 0));
    if (cap != 0) dlogits.mul_(soft_cap_slope(logits, cap));
    dlogits = dlogits.type_as(h);
    if (c.out[0].wanted) write_product(chunk.rows_of(c.output(0)), dlogits, w);
    if (c.out[1].wanted) add_product(c.accumulator(1), dlogits.t(), chunk.rows_of(h));
  });
}

void join_vocabulary(const KernelCall& c) {
  const auto& op = c.op<ops::JoinVocabulary>();
  const Tensor shares = c.in[1].view({op.shares, c.out[1].shape[0]}), lse = shares.logsumexp(0);
  const Tensor holders = ((c.in[3].to(at::kLong) + 1) * op.shares - 1).div(op.vocab, "floor");
  c.set(0, c.in[0] + (shares - lse).take(holders * shares.size(1) + c.in[2]));
  c.set(1, lse);
}

void sample(const KernelCall& c) {
  const Tensor logits = c.in[0].index_select(0, c.in[1]);
  const SamplingRules rules(c.in[3].index_select(0, c.in[1]));
  const Tensor logprobs = (logits / rules.temperature.type_as(logits)).log_softmax(1);
  const Tensor p = logprobs.exp(), order = logits.argsort(/*stable=*/true, 1, /*descending=*/true);
  const Tensor running = p.scatter(1, order, rules.cut(p.gather(1, order))).cumsum(1, at::kDouble);
  const Tensor mark = c.in[2].unsqueeze(1) * running.narrow(1, -1, 1);
  const Tensor tokens = at::searchsorted(running, mark, /*out_int32=*/false, /*right=*/true)
                            .clamp_max(logits.size(1) - 1);
  c.set(0, tokens);
  c.set(1, logprobs.gather(1, tokens));
  c.set(2, -(p * logprobs).sum(1));
}

constexpr HeadProducts kProducts{[](const KernelCall&, const Tensor& h, const Tensor& w,
                                    const Tensor& out) { write_product(out, h, w.t()); },
                                 [](const KernelCall&, const Tensor& dlogits, const Tensor& w,
                                    const Tensor& out) { write_product(out, dlogits, w); },
                                 [](const KernelCall&, const Tensor& dlogits, const Tensor& h,
                                    const Tensor& sum) { add_product(sum, dlogits.t(), h); }};

}  // namespace
}  // namespace aten

void add_aten_head_kernels(KernelTable& table) {
  table["logprob_head"] = aten::logprob_head;
  table["logprob_head_grad"] = aten::logprob_head_grad;
  table["join_vocabulary"] = aten::join_vocabulary;
  table["sample"] = aten::sample;
  add_divergence_kernels<aten::kProducts>(table);
}

}  // namespace treadle
