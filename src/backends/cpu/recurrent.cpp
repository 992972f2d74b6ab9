// The short convolution and the delta rule on the tuned CPU kernels.

#include "ops/recurrent.h"

#include <algorithm>
#include <cmath>

#include "backends/cpu/pointers.h"

namespace treadle {
namespace tuned {
namespace {

struct TapRows {
  std::vector<int32_t> rows;
};

// For each query and tap, its row of x, or null before the path's start.
std::vector<const float*> under_taps(const KernelCall& c, const Tensor& x, int64_t taps) {
  const TapRows& table =
      c.cache.get<TapRows>([&] { return TapRows{last_key_rows(c.layout, taps)}; });
  const float* const first = floats(x);
  const int64_t width = x.size(1);
  std::vector<const float*> rows(table.rows.size());
  std::ranges::transform(table.rows, rows.begin(),
                         [&](int32_t row) { return row < 0 ? nullptr : first + row * width; });
  return rows;
}

cpu::StateSlots state_slots(const KernelCall& c) {
  const std::span<const Tensor> in = c.in.last(ops::kStateInputs);
  return {floats(in[0]), ints(in[1]), ints(in[2])};
}

// The same where a segment's earlier rows are in its state.
std::vector<const float*> under_taps_in_decoding(const KernelCall& c, int64_t taps) {
  const cpu::StateSlots slots = state_slots(c);
  const float* const x = floats(c.in[0]);
  const int64_t width = c.in[0].size(1);
  std::vector<const float*> rows(c.in[0].size(0) * taps);
  for (const AttentionSegment& segment : c.layout) {
    const int64_t begin = segment.queries.begin, from = slots.from[begin];
    for (int64_t i = 0; i < segment.queries.length * taps; ++i) {
      const int64_t offset = i / taps + i % taps - (taps - 1);
      if (offset >= 0) {
        rows[begin * taps + i] = x + (begin + offset) * width;
      } else if (from >= 0) {
        rows[begin * taps + i] = slots.states + ((from + 1) * (taps - 1) + offset) * width;
      }
    }
  }
  return rows;
}

// A segment leaves the rows under its last query's taps, but the first.
void leave_states(const KernelCall& c, std::span<const float* const> rows, int64_t taps) {
  const cpu::StateSlots slots = state_slots(c);
  const int64_t width = c.in[0].size(1);
  for (const AttentionSegment& segment : c.layout) {
    float* to = slots.states + slots.to[segment.queries.begin] * (taps - 1) * width;
    for (const float* row : rows.subspan(segment.queries.end() * taps - taps + 1, taps - 1)) {
      to = row ? std::copy_n(row, width, to) : std::fill_n(to, width, 0.0F);
    }
  }
}

// [taps, C]
Tensor by_tap(const Tensor& w) { return w.t().contiguous().to(at::kFloat); }

void short_conv(const KernelCall& c) {
  const bool decodes = c.in.size() > 3,
             has_bias = c.in.size() == 3 + (decodes ? ops::kStateInputs : 0);
  const int64_t taps = c.in[1].size(1);
  const std::vector<const float*> rows =
      decodes ? under_taps_in_decoding(c, taps) : under_taps(c, c.in[0], taps);
  c.backend.cpu().recurrent.short_conv({rows, taps, c.in[0].size(1), floats(by_tap(c.in[1]))},
                                       has_bias ? floats(c.in[2]) : nullptr, floats(c.output(0)));
  if (decodes) leave_states(c, rows, taps);
}

void short_conv_grad(const KernelCall& c) {
  const Tensor &x = c.in[1], w = by_tap(c.in[2]), dw = w.new_zeros(w.sizes());
  c.backend.cpu().recurrent.short_conv_grad(
      {under_taps(c, x, w.size(0)), w.size(0), w.size(1), floats(w)}, floats(c.in[0]), floats(x),
      floats(c.output(0).zero_()), floats(dw));
  if (c.out[1].wanted) c.accumulator(1).add_(dw.t());
}

// One element at a time, since a vectorised logarithm may round by its place in the batch.
void log_decay(const KernelCall& c) {
  const int64_t heads = c.in[1].numel(), count = c.in[0].numel();
  const float *a = floats(c.in[0]), *log_rate = floats(c.in[1]), *bias = floats(c.in[2]);
  float* g = floats(c.output(0));
  for (int64_t i = 0; i < count; ++i) {
    const float x = a[i] + bias[i % heads];
    g[i] =
        -std::exp(log_rate[i % heads]) * (std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x))));
  }
}

struct Parents {
  std::vector<int32_t> of_segment;
};

cpu::DeltaRule delta_rule_of(const KernelCall& c, std::span<const Tensor> in) {
  const int64_t key_dim = c.op<ops::DeltaRuleBase>().key_dim, heads = in[3].size(1);
  cpu::DeltaRule rule{in[0].size(1) / key_dim, heads,         key_dim,       in[2].size(1) / heads,
                      floats(in[0]),           floats(in[1]), floats(in[2]), floats(in[3]),
                      floats(in[4]),           c.layout};
  if (in.size() > ops::DeltaRule::kInputs) {
    rule.slots = state_slots(c);
  } else {
    rule.parents = c.cache.get<Parents>([&] { return Parents{parents_of(c.layout)}; }).of_segment;
  }
  return rule;
}

void delta_rule(const KernelCall& c) {
  c.backend.cpu().recurrent.delta_rule(delta_rule_of(c, c.in), floats(c.output(0)));
}

void delta_rule_grad(const KernelCall& c) {
  const auto zeros = [&](size_t index) { return floats(c.output(index).zero_()); };
  c.backend.cpu().recurrent.delta_rule_grad(
      delta_rule_of(c, c.in.subspan(1)), floats(c.in[0]),
      {zeros(0), zeros(1), floats(c.output(2)), zeros(3), zeros(4)});
}

}  // namespace
}  // namespace tuned

void add_tuned_recurrent_kernels(KernelTable& table) {
  table["short_conv"] = invariant(tuned::short_conv);
  table["short_conv_grad"] = tuned::short_conv_grad;
  table["log_decay"] = invariant(tuned::log_decay);
  table["delta_rule"] = invariant(tuned::delta_rule);
  table["delta_rule_grad"] = tuned::delta_rule_grad;
}

}  // namespace treadle
