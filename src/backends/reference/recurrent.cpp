// The short convolution and the delta rule in plain ATen. T tokens, C channels.

#include "backends/reference/delta_rule.h"

namespace treadle {
namespace {

// [T * taps]: the row under each tap, counted from 1. 0 stands for zeros.
struct TapRows {
  Tensor rows;

  static Tensor of(const KernelCall& c, int64_t taps) {
    const auto make = [&] {
      return TapRows{to_device(to_tensor(last_key_rows(c.layout, taps)) + 1, c.device())};
    };
    return c.cache.get<TapRows>(make).rows;
  }
};

// [T, taps, C]
Tensor under_taps(const KernelCall& c, const Tensor& x, int64_t taps) {
  const Tensor rows =
      at::cat({x.new_zeros({1, x.size(1)}), x}).index_select(0, TapRows::of(c, taps));
  return rows.view({-1, taps, x.size(1)});
}

// The same from the states, which it moves on.
Tensor under_taps_in_decoding(const KernelCall& c, const Tensor& x, int64_t taps) {
  const StateSlots slots(c);
  std::vector<Tensor> parts = {x.new_empty({0, taps, x.size(1)})};
  const auto add = [&](RowRange firsts, const Tensor& rows) {  // [sequences, tokens, C]
    const Tensor path = at::cat({slots.read(firsts).view({firsts.length, taps - 1, -1}), rows}, 1);
    slots.write(firsts, path.narrow(1, rows.size(1), taps - 1));
    parts.push_back(path.unfold(1, taps, 1).mT().flatten(0, 1));
  };
  const int32_t single = count_single_queries(c.layout);
  if (single > 0) add({0, single}, x.narrow(0, 0, single).unsqueeze(1));
  for (const AttentionSegment& segment : std::span(c.layout).subspan(single)) {
    add({segment.queries.begin, 1},
        x.narrow(0, segment.queries.begin, segment.queries.length).unsqueeze(0));
  }
  return at::cat(parts);
}

void short_conv(const KernelCall& c) {
  const bool decodes = c.in.size() > 3;
  const Tensor rows = (decodes ? under_taps_in_decoding : under_taps)(c, c.in[0], c.in[1].size(1));
  const Tensor y = (rows * c.in[1].t()).sum(1);
  c.set(0, c.in.size() == 3 + (decodes ? ops::kStateInputs : 0) ? y + c.in[2] : y);
}

void short_conv_grad(const KernelCall& c) {
  const Tensor dy = c.in[0].unsqueeze(1), &x = c.in[1], &w = c.in[2];
  const Tensor dx = x.new_zeros({x.size(0) + 1, x.size(1)});
  c.set(0, dx.index_add_(0, TapRows::of(c, w.size(1)), (dy * w.t()).flatten(0, 1)).slice(0, 1));
  c.accumulator(1).add_((dy * under_taps(c, x, w.size(1))).sum(0).t());
}

Tensor soft_plus(const Tensor& x) { return x.logaddexp(x.new_zeros({1})); }

void log_decay(const KernelCall& c) { c.set(0, -c.in[1].exp() * soft_plus(c.in[0] + c.in[2])); }

void log_decay_grad(const KernelCall& c) {
  const Tensor x = c.in[1] + c.in[3], scaled = -c.in[2].exp() * c.in[0], dx = scaled * x.sigmoid();
  c.set(0, dx);
  c.set(1, (scaled * soft_plus(x)).sum(0));
  c.set(2, dx.sum(0));
}

void delta_rule(const KernelCall& c) { DeltaRuleWalk<TokenStep>(c, 0).forward(); }
void delta_rule_grad(const KernelCall& c) { DeltaRuleWalk<TokenStep>(c, 1).backward(); }

}  // namespace

void add_reference_recurrent_kernels(KernelTable& table) {
  table.insert({{"short_conv", short_conv},
                {"short_conv_grad", short_conv_grad},
                {"log_decay", log_decay},
                {"log_decay_grad", log_decay_grad},
                {"delta_rule", delta_rule},
                {"delta_rule_grad", delta_rule_grad}});
}

}  // namespace treadle
