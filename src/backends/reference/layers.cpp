// The ops of a decoder layer in plain ATen: the readable statement of what each computes.
// T tokens, S keys, H heads, D channels.

#include <cmath>
#include <numbers>

#include "backends/backend.h"
#include "backends/reference/indices.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/low_rank.h"
#include "ops/norm.h"
#include "ops/rope.h"

namespace treadle {
namespace {

void fill(const KernelCall& c) { c.output(0).fill_(c.op<ops::Fill>().value); }
void add(const KernelCall& c) { c.set(0, c.in[0] + c.in[1]); }
void multiply(const KernelCall& c) { c.set(0, c.in[0] * c.in[1]); }
void multiply_grad(const KernelCall& c) {
  c.set(0, (c.in[0] * c.in[1]).sum_to_size(c.in[2].sizes()));
}
void view(const KernelCall& c) { c.set(0, c.in[0]); }

void gather(const KernelCall& c) {
  const Tensor rows = c.in[0].index_select(0, c.in[1].clamp_min(0));
  c.set(0, at::where(c.in[1].ge(0).unsqueeze(1), rows, 0));
}

void scale(const KernelCall& c) { c.set(0, c.in[0] * c.op<ops::Scale>().factor); }

void repeat_heads(const KernelCall& c) {
  c.set(0, c.in[0].unsqueeze(1).expand({-1, c.op<ops::RepeatHeads>().heads, -1}));
}

void sum_heads(const KernelCall& c) {
  c.set(0, c.in[0].unflatten(1, {c.op<ops::SumHeads>().heads, c.out[0].shape[1]}).sum(1));
}

void concat(const KernelCall& c) {
  const int64_t heads = c.op<ops::Concat>().heads;
  std::vector<Tensor> parts;
  for (const Tensor& x : c.in) parts.push_back(x.unflatten(1, {heads, x.size(1) / heads}));
  c.set(0, at::cat(parts, 2));
}

void split(const KernelCall& c) {
  const auto& op = c.op<ops::Split>();
  const std::vector<Tensor> parts =
      c.in[0].unflatten(1, {op.heads, c.in[0].size(1) / op.heads}).split_with_sizes(op.widths, 2);
  for (size_t i = 0; i < parts.size(); ++i) c.set(i, parts[i]);
}

void add_low_rank(const KernelCall& c) {
  c.set(0, c.in[0] + c.in[2].mm(c.in[1]) * c.op<ops::AddLowRank>().scale);
}

void add_low_rank_grad(const KernelCall& c) {
  const double factor = c.op<ops::AddLowRankGrad>().scale;
  c.set(0, c.in[2].t().mm(c.in[0]) * factor);
  c.set(1, c.in[0].mm(c.in[1].t()) * factor);
}

void scatter_add(const KernelCall& c) {
  const Tensor live = c.in[1].ge(0) & c.in[1].ne(c.op<ops::ScatterAdd>().frozen_row);
  c.accumulator(0).index_add_(0, c.in[1].clamp_min(0), at::where(live.unsqueeze(1), c.in[0], 0));
}

void cache_write(const KernelCall& c) {
  c.set(0, c.in[0].index_copy_(0, c.in[2].to(at::kLong), c.in[1]));
}

void linear(const KernelCall& c) {
  const Tensor y = c.in[0].mm(c.in[1].type_as(c.in[0]).t());
  c.set(0, c.in.size() == 3 ? y + c.in[2] : y);
}
void linear_input_grad(const KernelCall& c) { c.set(0, c.in[0].mm(c.in[1].type_as(c.in[0]))); }
void linear_weight_grad(const KernelCall& c) { c.accumulator(0).addmm_(c.in[0].t(), c.in[1]); }
void bias_grad(const KernelCall& c) {
  c.accumulator(0).add_(c.in[0].view({-1, c.op<ops::BiasGrad>().width}).sum(0));
}

// f(x) and its derivative. All but the sigmoid are x * gate(x).
std::pair<Tensor, Tensor> evaluate(ops::Nonlinearity f, const Tensor& x) {
  using std::numbers::pi;
  const auto gated = [&](const Tensor& gate, const Tensor& slope) {
    return std::pair(x * gate, gate + x * slope);
  };
  switch (f) {
    case ops::Nonlinearity::sigmoid: return {x.sigmoid(), x.sigmoid() * (-x).sigmoid()};
    case ops::Nonlinearity::silu: return gated(x.sigmoid(), x.sigmoid() * (-x).sigmoid());
    case ops::Nonlinearity::gelu:
      return gated(0.5 * (1 + (x / std::sqrt(2)).erf()), (-0.5 * x * x).exp() / std::sqrt(2 * pi));
    case ops::Nonlinearity::gelu_tanh: {
      const double k = std::sqrt(2 / pi), cubic = 0.044715;
      const Tensor t = (k * (x + cubic * x * x * x)).tanh();
      return gated(0.5 * (1 + t), 0.5 * (1 - t * t) * k * (1 + 3 * cubic * x * x));
    }
    case ops::Nonlinearity::relu: break;
  }
  return gated(x.gt(0).type_as(x), x * 0);
}

void activation(const KernelCall& c) {
  const Tensor y = evaluate(c.op<ops::Activation>().f, c.in[0]).first;
  c.set(0, c.in.size() == 2 ? y * c.in[1] : y);
}

void activation_grad(const KernelCall& c) {
  const Tensor& dy = c.in[0];
  const auto [value, slope] = evaluate(c.op<ops::ActivationGrad>().f, c.in[1]);
  if (c.in.size() == 2) return c.set(0, dy * slope);
  c.set(0, dy * slope * c.in[2]);
  c.set(1, dy * value);
}

void soft_cap(const KernelCall& c) { c.set(0, soft_capped(c.in[0], c.op<ops::SoftCap>().cap)); }

// The gate and the other factor.
std::pair<Tensor, Tensor> clamped_halves(const ops::ClampedSwigluBase& op, const Tensor& x) {
  return {x.slice(1, 0, {}, 2).clamp_max(op.limit),
          x.slice(1, 1, {}, 2).clamp(-op.limit, op.limit) + 1};
}

void clamped_swiglu(const KernelCall& c) {
  const auto& op = c.op<ops::ClampedSwiglu>();
  const auto [gate, up] = clamped_halves(op, c.in[0]);
  c.set(0, up * gate * (op.alpha * gate).sigmoid());
}

void clamped_swiglu_grad(const KernelCall& c) {
  const auto& op = c.op<ops::ClampedSwigluGrad>();
  const Tensor &dy = c.in[0], &x = c.in[1];
  const auto [gate, up] = clamped_halves(op, x);
  const Tensor s = (op.alpha * gate).sigmoid();
  const Tensor dgate =
      dy * up * s * (1 + op.alpha * gate * (1 - s)) * x.slice(1, 0, {}, 2).le(op.limit);
  const Tensor dup = dy * gate * s * x.slice(1, 1, {}, 2).abs().le(op.limit);
  c.set(0, at::cat({dgate.unsqueeze(2), dup.unsqueeze(2)}, 2));
}

// The normed rows, before the weight, and 1 / their deviation.
std::pair<Tensor, Tensor> normalise(const ops::NormBase& op, const Tensor& input, int64_t width) {
  Tensor x = input.view({-1, width});
  if (op.centered) x = x - x.mean(1, true);
  const Tensor inverse = (x.square().mean(1, true) + op.eps).rsqrt();
  return {x * inverse, inverse};
}

void norm(const KernelCall& c) {
  const Tensor y = normalise(c.op<ops::Norm>(), c.in[0], c.in[1].size(0)).first * c.in[1];
  c.set(0, c.in.size() == 3 ? y + c.in[2] : y);
}

void norm_grad(const KernelCall& c) {
  const auto& op = c.op<ops::NormGrad>();
  const auto [n, inverse] = normalise(op, c.in[1], c.in[2].size(0));
  const Tensor dy = c.in[0].view_as(n), dn = dy * c.in[2];
  const Tensor dx = dn - n * (dn * n).mean(1, true);
  c.set(0, inverse * (op.centered ? dx - dn.mean(1, true) : dx));
  c.accumulator(1).add_((dy * n).sum(0));
}

void rope_table(const KernelCall& c) {
  const auto& op = c.op<ops::RopeTable>();
  const Tensor frequencies = device_constant(op.frequencies, c.device());
  const Tensor angles = c.in[0].to(at::kFloat).outer(frequencies).to(at::kDouble);
  const Tensor table = at::cat({angles.cos(), angles.sin()}, 1) * op.scale;
  if (op.boost == 0) return c.set(0, table);
  const Tensor periods = c.in[0].div(op.boost_period, "floor").to(at::kDouble).unsqueeze(1);
  c.set(0, table * (1 + op.boost * periods.log1p()));
}

void rope(const KernelCall& c) {
  const auto& op = c.op<ops::Rope>();
  const int64_t half = c.in[1].size(1) / 2;
  const Tensor x = c.in[0].unflatten(1, {c.in[0].size(1) / op.head_dim, op.head_dim});
  const Tensor cos = c.in[1].narrow(1, 0, half).unsqueeze(1);
  const Tensor sin = c.in[1].narrow(1, half, half).unsqueeze(1) * (op.inverse ? -1 : 1);
  const auto side = [&](const Tensor& heads, int64_t which) {
    const Tensor turning = heads.narrow(2, op.offset, 2 * half);
    return op.interleaved ? turning.slice(2, which, 2 * half, 2)
                          : turning.narrow(2, which * half, half);
  };
  const Tensor y = x.clone();
  side(y, 0).copy_(side(x, 0) * cos - side(x, 1) * sin);
  side(y, 1).copy_(side(x, 1) * cos + side(x, 0) * sin);
  c.set(0, y);
}

// One segment's share of attention, with heads leading: q [H, T, D], k and v [H, S, D].
struct SegmentAttention {
  RowRange queries;
  int64_t head_dim, group;
  Tensor key_rows, q, k, v, scores;

  SegmentAttention(const ops::AttentionBase& op, const AttentionSegment& segment,
                   std::span<const Tensor> qkv)
      : queries(segment.queries), head_dim(op.head_dim), group(qkv[0].size(1) / qkv[1].size(1)) {
    key_rows = key_rows_of(segment, qkv[0].device());
    q = by_head(own_rows(qkv[0]));
    k = by_head(qkv[1].index_select(0, key_rows)).repeat_interleave(group, 0);
    v = by_head(qkv[2].index_select(0, key_rows)).repeat_interleave(group, 0);
    const int64_t s = segment.num_keys();
    const int64_t first = s - queries.length;
    Tensor unseen = future_keys(first, queries.length, s, q.device());
    if (op.window > 0) unseen |= ~future_keys(first - op.window, queries.length, s, q.device());
    scores = (q.bmm(k.mT()) * op.scale).masked_fill(unseen, -INFINITY);
  }

  Tensor own_rows(const Tensor& x) const { return x.narrow(0, queries.begin, queries.length); }
  Tensor by_head(const Tensor& x) const { return x.unflatten(1, {-1, head_dim}).transpose(0, 1); }
  void add_to_keys(const Tensor& total, const Tensor& x) const {
    total.index_add_(0, key_rows, by_token(x.unflatten(0, {-1, group}).sum(1)));
  }
};

void attention(const KernelCall& c) {
  const auto& op = c.op<ops::Attention>();
  const Tensor &out = c.output(0), &lse = c.output(1);
  for (const AttentionSegment& segment : trim_to_window(c.layout, op.window)) {
    const SegmentAttention a(op, segment, c.in);
    Tensor total = a.scores.logsumexp(2, /*keepdim=*/true);
    if (c.in.size() == 4) total = total.logaddexp(c.in[3].view({-1, 1, 1}));
    a.own_rows(out).copy_(by_token((a.scores - total).exp().bmm(a.v)));
    a.own_rows(lse).copy_(total.squeeze(2).t());
  }
}

void attention_grad(const KernelCall& c) {
  const auto& op = c.op<ops::AttentionGrad>();
  const Tensor &dq = c.output(0), &dk = c.accumulator(1), &dv = c.accumulator(2);
  for (const AttentionSegment& segment : trim_to_window(c.layout, op.window)) {
    const SegmentAttention a(op, segment, c.in.subspan(1));
    const Tensor dout = a.by_head(a.own_rows(c.in[0]));
    const Tensor p = (a.scores - a.own_rows(c.in[5]).t().unsqueeze(2)).exp(),
                 dp = dout.bmm(a.v.mT());
    const Tensor ds = p * (dp - (dp * p).sum(2, true)) * op.scale;
    a.own_rows(dq).copy_(by_token(ds.bmm(a.k)));
    a.add_to_keys(dk, ds.mT().bmm(a.q));
    a.add_to_keys(dv, p.mT().bmm(dout));
  }
}

void sinks_grad(const KernelCall& c) {
  const Tensor& lse = c.in[2];
  const Tensor delta =
      (c.in[0] * c.in[1]).unflatten(1, {lse.size(1), c.in[0].size(1) / lse.size(1)}).sum(2);
  c.set(0, -((c.in[3] - lse).exp() * delta).sum(0));
}

}  // namespace

void add_reference_layer_kernels(KernelTable& table) {
  table.insert({{"fill", invariant(fill)},
                {"add", add},
                {"multiply", invariant(multiply)},
                {"multiply_grad", multiply_grad},
                {"soft_cap", soft_cap},
                {"clamped_swiglu", clamped_swiglu},
                {"clamped_swiglu_grad", clamped_swiglu_grad},
                {"view", invariant(view)},
                {"keys", invariant(view)},
                {"stop_gradient", invariant(view)},
                {"scale", invariant(scale)},
                {"concat", concat},
                {"repeat_heads", repeat_heads},
                {"sum_heads", sum_heads},
                {"split", split},
                {"add_low_rank", add_low_rank},
                {"add_low_rank_grad", add_low_rank_grad},
                {"gather", gather},
                {"scatter_add", scatter_add},
                {"cache_write", cache_write},
                {"linear", linear},
                {"linear_input_grad", linear_input_grad},
                {"linear_weight_grad", linear_weight_grad},
                {"bias_grad", bias_grad},
                {"activation", activation},
                {"activation_grad", activation_grad},
                {"norm", norm},
                {"norm_grad", norm_grad},
                {"rope_table", rope_table},
                {"rope", rope},
                {"attention", attention},
                {"sinks_grad", sinks_grad},
                {"attention_grad", attention_grad}});
}

}  // namespace treadle
