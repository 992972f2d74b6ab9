#include "backends/divergence.h"

#include <cmath>

#include "ops/divergence.h"

namespace treadle {
namespace {

constexpr int64_t kCachedElements = 1 << 18;

// Some rows of both models' logits, capped and over the temperature.
struct Block {
  int64_t first, rows;
  Tensor student, teacher;
  Tensor place;  // Of the student's logits within their chunk, which may be overwritten.

  Tensor rows_of(const Tensor& x, int64_t dim = 0) const { return x.narrow(dim, first, rows); }
};

// Calls visit(block) for each block of a chunk, and then finish(its first row, its logits).
template <typename Visit, typename Finish>
void for_each_block(const KernelCall& c, const HeadProducts& products, Visit visit, Finish finish) {
  const auto& op = c.op<ops::DivergenceBase>();
  const int64_t all = c.in[0].size(0), vocab = c.in[1].size(0);
  const at::ScalarType dtype = c.in[0].scalar_type() == at::kDouble ? at::kDouble : at::kFloat;
  // A processor goes through a few rows at a time, so that they stay in its cache.
  const int64_t step = c.device().is_cpu() ? kCachedElements / vocab + 1 : op.chunk_rows;
  const auto scaled = [&](const Tensor& logits, double cap) {
    return cap == 0 ? logits / op.temperature : (logits / cap).tanh() * (cap / op.temperature);
  };
  for (int64_t first = 0; first < all; first += op.chunk_rows) {
    const int64_t rows = std::min(op.chunk_rows, all - first);
    const Tensor student = c.arena.allocate({rows, vocab}, dtype);
    const Tensor teacher = c.arena.allocate({rows, vocab}, dtype);
    products.logits(c, c.in[0].narrow(0, first, rows), c.in[1], student);
    products.logits(c, c.in[2].narrow(0, first, rows).type_as(c.in[0]), c.in[3], teacher);
    for (int64_t at = 0; at < rows; at += step) {
      const Tensor own = student.slice(0, at, at + step);
      visit(Block{first + at, own.size(0), scaled(own, op.soft_cap),
                  scaled(teacher.slice(0, at, at + step), op.teacher_soft_cap), own});
    }
    finish(first, student);
  }
}

// [shares, N, 3]
Tensor by_share(const Tensor& statistics, int64_t rows) {
  return statistics.view(
      {statistics.size(0) / std::max<int64_t>(rows, 1), rows, statistics.size(1)});
}

struct Terms {
  Tensor p;
  Tensor slopes;  // P times the divergence's slope in P, but for a multiple of P.
  Tensor values;  // The divergence's own.
};

// `lse` begins with the two log-sum-exps.
Terms terms_of(const Block& block, const Tensor& lse, double beta) {
  const Tensor log_p = block.student - lse.narrow(1, 0, 1), p = log_p.exp();
  const Tensor log_t = block.teacher - lse.narrow(1, 1, 1);
  if (beta == 1) {
    const Tensor values = p * (log_p - log_t);
    return {p, values, values};
  }
  const Tensor t = log_t.exp();
  if (beta == 0) return {p, -t, t * (log_t - log_p)};
  const Tensor log_m = (log_t + std::log(beta)).logaddexp(log_p + std::log1p(-beta));
  const Tensor slopes = p * (log_p - log_m) * (1 - beta);
  return {p, slopes, slopes.addcmul(t, log_t - log_m, beta)};
}

}  // namespace

void run_divergence(const KernelCall& c, const HeadProducts& products) {
  const Tensor &divergence = c.output(0), &statistics = c.output(1).zero_();
  const auto visit = [&](const Block& block) {
    const Tensor lse =
        c.in.size() == 5
            ? block.rows_of(by_share(c.in[4], divergence.size(0)), 1).narrow(2, 0, 2).logsumexp(0)
            : at::cat({block.student.logsumexp(1, true), block.teacher.logsumexp(1, true)}, 1);
    block.rows_of(statistics).narrow(1, 0, 2).copy_(lse);
    if (!c.out[0].wanted) return;
    const Terms terms = terms_of(block, lse, c.op<ops::Divergence>().beta);
    block.rows_of(divergence).copy_(terms.values.sum(1));
    block.rows_of(statistics).select(1, 2).copy_(terms.slopes.sum(1));
  };
  for_each_block(c, products, visit, [](int64_t, const Tensor&) {});
}

void run_divergence_grad(const KernelCall& c, const HeadProducts& products) {
  const auto& op = c.op<ops::DivergenceGrad>();
  const Tensor& h = c.in[0];
  const Tensor dh = c.out[0].wanted ? c.output(0) : Tensor();
  const Tensor dw = c.out[1].wanted ? c.accumulator(1) : Tensor();
  const auto visit = [&](const Block& block) {
    const Tensor all = block.rows_of(by_share(c.in[4], h.size(0)), 1);
    const Terms terms = terms_of(block, all[0], op.beta);
    Tensor dlogits = terms.slopes.addcmul(terms.p, all.narrow(2, 2, 1).sum(0), -1);
    dlogits.mul_(block.rows_of(c.in[5]).unsqueeze(1) / op.temperature);
    if (op.soft_cap != 0)
      dlogits.mul_(1 - (block.student * (op.temperature / op.soft_cap)).square());
    block.place.copy_(dlogits);
  };
  for_each_block(c, products, visit, [&](int64_t first, const Tensor& wide) {
    const Tensor dlogits = wide.type_as(h);
    if (dh.defined()) products.input_grad(c, dlogits, c.in[1], dh.narrow(0, first, wide.size(0)));
    if (dw.defined()) products.weight_grad(c, dlogits, h.narrow(0, first, wide.size(0)), dw);
  });
}

}  // namespace treadle
