// The losses in plain ATen. They work in fp64, so that a step's loss does not depend on its
// micro-batches.

#include "ops/losses.h"

#include <ATen/ops/log_sigmoid.h>

#include "backends/backend.h"

namespace treadle {
namespace {

Tensor total(const Tensor& terms) { return terms.sum(at::kDouble); }

void cross_entropy(const KernelCall& c) {
  c.set(0, -total(c.in[0] * c.in[1]));
  c.set(1, -c.in[1]);
}

// For each target, the mean over its sequence.
Tensor sequence_mean(const Tensor& x, const Tensor& sequences) {
  const auto sum = [&](const Tensor& terms) {
    return x.new_zeros(x.sizes()).index_add(0, sequences, terms).index_select(0, sequences);
  };
  return sum(x) / sum(x.new_ones(x.sizes()));
}

void policy_loss(const KernelCall& c) {
  const auto& op = c.op<ops::PolicyLoss>();
  const Tensor logp = c.in[0].to(at::kDouble);
  const Tensor &weights = c.in[1], &old = c.in[2], &sequences = c.in[5];
  const auto pooled = [&](const Tensor& x) {
    return op.per_sequence ? sequence_mean(x, sequences) : x;
  };

  const Tensor log_ratio = logp - at::where(old.isnan(), logp.detach(), old);
  const Tensor ratio = pooled(log_ratio).exp();
  Tensor advantages = c.in[4];
  const Tensor clipped = op.cispo_cap ? (advantages > 0) & (ratio > *op.cispo_cap)
                                      : ((advantages > 0) & (ratio > 1 + op.high)) |
                                            ((advantages < 0) & (ratio < 1 - op.low));
  if (op.off_policy_threshold) {
    const Tensor is_far = sequence_mean(-log_ratio, sequences) > *op.off_policy_threshold;
    advantages = advantages.masked_fill(is_far & (advantages < 0), 0);
  }
  Tensor terms, slope;
  if (op.cispo_cap) {
    slope = -weights * advantages * ratio.detach().clamp_max(*op.cispo_cap);
    terms = slope * logp;
  } else {
    const Tensor flat = clipped | advantages.eq(0);  // There an infinite ratio must do no harm.
    terms = -weights * (at::where(flat, ratio.clamp(1 - op.low, 1 + op.high), ratio) * advantages);
    slope = pooled(at::where(flat, 0, terms));
  }
  Tensor kl = logp.new_zeros(logp.sizes());
  if (op.beta != 0) {
    const Tensor d = c.in[3] - logp;
    kl = d.expm1() - d;
    terms = terms + op.beta * weights * kl;
    slope = slope - op.beta * weights * d.expm1();
  }
  c.set(0, total(terms));
  c.set(1, slope);
  c.set(2, kl);
  c.set(3, clipped);
}

void preference_loss(const KernelCall& c) {
  const auto& op = c.op<ops::PreferenceLoss>();
  const Tensor& sequences = c.in[2];
  // There is room for as many pairs as the targets could make, and `exists` marks the real ones.
  const auto by_answer = [&](const Tensor& x) {
    const Tensor wide = x.to(at::kDouble), room = wide.new_zeros({x.size(0) / 2 * 2 + 2});
    return room.index_add(0, sequences, wide).view({-1, 2});
  };
  const Tensor counts = by_answer(sequences.ge(0)), lengths = counts.clamp_min(1);
  const Tensor exists = counts.select(1, 0) > 0;
  // Rounded as the reference's are, so that equal models give exactly 0.
  const Tensor logps = by_answer(c.in[0]).type_as(c.in[0]).to(at::kDouble);
  const Tensor gains = logps - by_answer(c.in[1]) / lengths, rewards = op.beta * gains;
  const auto difference = [](const Tensor& x) { return x.select(1, 0) - x.select(1, 1); };
  const Tensor h = difference(rewards), n = difference(gains / lengths);

  const double e = op.smoothing, robust = op.robust / (1 - 2 * e);
  const double right = op.sigmoid + robust * (1 - e), wrong = robust * e;
  const Tensor s = rewards.sigmoid(), miss = n - 0.5 / op.beta;
  const Tensor loss = wrong * at::log_sigmoid(-h) - right * at::log_sigmoid(h) +
                      op.hinge * (1 - h).relu() - op.sigmoid_norm * at::log_sigmoid(op.beta * n) +
                      op.ipo * miss.square() + op.apo_zero * (1 - difference(s));
  const Tensor by_h = -wrong * h.sigmoid() - right * (-h).sigmoid() - op.hinge * (h < 1).type_as(h);
  const Tensor by_n = 2 * op.ipo * miss - op.sigmoid_norm * op.beta * (-op.beta * n).sigmoid();
  const Tensor slopes =
      op.beta * (by_h.unsqueeze(1) - op.apo_zero * s * (1 - s)) + by_n.unsqueeze(1) / lengths;

  c.set(0, total(loss * exists));
  c.set(1, slopes.flatten().index_select(0, sequences) * (1 - 2 * (sequences % 2)));
  const std::array metrics = {rewards.select(1, 0), rewards.select(1, 1), h, h > 0,
                              logps.select(1, 0),   logps.select(1, 1)};
  for (size_t i = 0; i < metrics.size(); ++i) c.set(2 + i, total(metrics[i]));
}

}  // namespace

void add_reference_loss_kernels(KernelTable& table) {
  table.insert({{"cross_entropy", cross_entropy},
                {"policy_loss", policy_loss},
                {"preference_loss", preference_loss}});
}

}  // namespace treadle
