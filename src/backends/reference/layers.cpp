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
void times_scalar(const KernelCall& c) { c.set(0, c.in[0] * c.in[1]); }
void view(const KernelCall& c) { c.set(0, c.in[0]); }

void gather(const KernelCall& c) {
  const Tensor rows = c.in[0].index_select(0, c.in[1].clamp_min(0));
  c.set(0, at::where(c.in[1].ge(0).unsqueeze(1), rows, 0));
}

void scale(const KernelCall& c) { c.set(0, c.in[0] * c.op<ops::Scale>().factor); }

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

// f(x) = x * gate(x) for every nonlinearity. Returns the gate and its derivative.
std::pair<Tensor, Tensor> gate_of(ops::Nonlinearity f, const Tensor& x) {
  using std::numbers::pi;
  switch (f) {
    case ops::Nonlinearity::silu: return {x.sigmoid(), x.sigmoid() * (-x).sigmoid()};
    case ops::Nonlinearity::gelu:
      return {0.5 * (1 + (x / std::sqrt(2)).erf()), (-0.5 * x * x).exp() / std::sqrt(2 * pi)};
    case ops::Nonlinearity::gelu_tanh: {
      const double k = std::sqrt(2 / pi), cubic = 0.044715;
      const Tensor t = (k * (x + cubic * x * x * x)).tanh();
      return {0.5 * (1 + t), 0.5 * (1 - t * t) * k * (1 + 3 * cubic * x * x)};
    }
    case ops::Nonlinearity::relu: break;
  }
  return {x.gt(0).type_as(x), x * 0};
}

void activation(const KernelCall& c) {
  const Tensor y = c.in[0] * gate_of(c.op<ops::Activation>().f, c.in[0]).first;
  c.set(0, c.in.size() == 2 ? y * c.in[1] : y);
}

void activation_grad(const KernelCall& c) {
  const Tensor &dy = c.in[0], &x = c.in[1];
  const auto [gate, slope] = gate_of(c.op<ops::ActivationGrad>().f, x);
  const Tensor dx = dy * (gate + x * slope);
  if (c.in.size() == 2) return c.set(0, dx);
  c.set(0, dx * c.in[2]);
  c.set(1, dy * x * gate);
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
  c.set(0, at::cat({angles.cos(), angles.sin()}, 1) * op.scale);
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
    const Tensor future = future_keys(s - queries.length, queries.length, s, q.device());
    scores = (q.bmm(k.mT()) * op.scale).masked_fill(future, -INFINITY);
  }

  Tensor own_rows(const Tensor& x) const { return x.narrow(0, queries.begin, queries.length); }
  Tensor by_head(const Tensor& x) const { return x.unflatten(1, {-1, head_dim}).transpose(0, 1); }
  void add_to_keys(const Tensor& total, const Tensor& x) const {
    total.index_add_(0, key_rows, by_token(x.unflatten(0, {-1, group}).sum(1)));
  }
};

void attention(const KernelCall& c) {
  const Tensor &out = c.output(0), &lse = c.output(1);
  for (const AttentionSegment& segment : c.layout) {
    const SegmentAttention a(c.op<ops::Attention>(), segment, c.in);
    a.own_rows(out).copy_(by_token(a.scores.softmax(2).bmm(a.v)));
    a.own_rows(lse).copy_(a.scores.logsumexp(2).t());
  }
}

void attention_grad(const KernelCall& c) {
  const auto& op = c.op<ops::AttentionGrad>();
  const Tensor &dq = c.output(0), &dk = c.accumulator(1), &dv = c.accumulator(2);
  for (const AttentionSegment& segment : c.layout) {
    const SegmentAttention a(op, segment, c.in.subspan(1));
    const Tensor dout = a.by_head(a.own_rows(c.in[0]));
    const Tensor p = a.scores.softmax(2), dp = dout.bmm(a.v.mT());
    const Tensor ds = p * (dp - (dp * p).sum(2, true)) * op.scale;
    a.own_rows(dq).copy_(by_token(ds.bmm(a.k)));
    a.add_to_keys(dk, ds.mT().bmm(a.q));
    a.add_to_keys(dv, p.mT().bmm(dout));
  }
}

}  // namespace

void add_reference_layer_kernels(KernelTable& table) {
  table.insert({{"fill", fill},
                {"add", add},
                {"times_scalar", times_scalar},
                {"view", view},
                {"keys", view},
                {"stop_gradient", view},
                {"scale", scale},
                {"concat", concat},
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
                {"attention_grad", attention_grad}});
}

}  // namespace treadle
