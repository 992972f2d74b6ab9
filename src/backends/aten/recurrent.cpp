// The delta rule in chunks of tokens, whose work is matrix products.

#include <ATen/ops/linalg_solve_triangular.h>

#include "backends/reference/delta_rule.h"

namespace treadle {
namespace aten {
namespace {

// With c the running sum of g, and D[i, j] = exp(c[i] - c[j]) for j <= i, the updates U solve
//
//   (I + beta * D * K K^T below the diagonal) U = beta * (V - exp(c) K S)
struct ChunkStep {
  static constexpr int64_t kTokens = 64;

  DeltaInputs in;
  Tensor before, from_start, to_end, whole, decays, overlaps, lower, scores, error, update, state;

  ChunkStep(DeltaInputs inputs, Tensor start) : in(std::move(inputs)), before(std::move(start)) {
    const auto& [q, k, v, g, beta] = in;
    // Sums of g over each span. Differences of running sums would cancel.
    decays = g.expand({-1, -1, g.size(1)}).tril(-1).cumsum(1).exp().tril();
    from_start = g.cumsum(1).exp();
    to_end = decays.narrow(1, -1, 1).mT();
    whole = from_start.narrow(1, -1, 1);
    overlaps = (k.bmm(k.mT()) * decays).tril(-1);
    lower = beta * overlaps;
    scores = q.bmm(k.mT()) * decays;
    error = v - from_start * k.bmm(before);
    update = at::linalg_solve_triangular(lower, beta * error, /*upper=*/false, /*left=*/true,
                                         /*unitriangular=*/true);
    state = whole * before + (to_end * k).mT().bmm(update);
  }
  Tensor output() const { return from_start * in[0].bmm(before) + scores.bmm(update); }

  DeltaInputs backward(const Tensor& dout, Tensor& dstate) const {
    const auto& [q, k, v, g, beta] = in;
    const Tensor dupdate = scores.mT().bmm(dout) + to_end * k.bmm(dstate);
    const Tensor dright = at::linalg_solve_triangular(lower.mT(), dupdate, /*upper=*/true,
                                                      /*left=*/true, /*unitriangular=*/true);
    const Tensor dv = beta * dright, dlower = -dright.bmm(update.mT()).tril(-1),
                 dscores = dout.bmm(update.mT());
    const Tensor dq_start = from_start * dout.bmm(before.mT()),
                 dk_start = -from_start * dv.bmm(before.mT());
    const Tensor dk_end = to_end * update.bmm(dstate.mT());
    const Tensor dqk = dscores * decays, dkk = dlower * beta * decays;

    // g[t] is in the span of each pair j < t <= i, from the start to each i >= t, and from each j <
    // t to the end.
    const auto from_here_on = [](const Tensor& x) { return x.flip(1).cumsum(1).flip(1); };
    const Tensor spans = dscores * scores + dlower * lower;
    spans.narrow(1, -1, 1).add_((dk_end * k).sum(2, true).mT());
    const Tensor starts = (dq_start * q + dk_start * k).sum(2, true);
    const Tensor dg = from_here_on(spans).tril(-1).sum(2, true) + from_here_on(starts) +
                      whole * (dstate * before).sum({1, 2}, true);

    dstate = whole * dstate + (from_start * q).mT().bmm(dout) - (from_start * k).mT().bmm(dv);
    return {dq_start + dqk.bmm(k), dk_start + dk_end + dqk.mT().bmm(q) + (dkk + dkk.mT()).bmm(k),
            dv, dg, (dright * error).sum(2, true) + (dlower * overlaps).sum(2, true)};
  }
};

void delta_rule(const KernelCall& c) { DeltaRuleWalk<ChunkStep>(c, 0).forward(); }
void delta_rule_grad(const KernelCall& c) { DeltaRuleWalk<ChunkStep>(c, 1).backward(); }

}  // namespace
}  // namespace aten

void add_aten_recurrent_kernels(KernelTable& table) {
  table["delta_rule"] = aten::delta_rule;
  table["delta_rule_grad"] = aten::delta_rule_grad;
}

}  // namespace treadle
