// Routing and grouped products in plain ATen.

#include "ops/experts.h"

#include <ATen/ops/searchsorted.h>

#include "backends/backend.h"
#include "backends/reference/indices.h"

namespace treadle {
namespace {

Tensor scores_of(ops::Scoring scoring, const Tensor& logits) {
  return scoring == ops::Scoring::sigmoid ? logits.sigmoid() : logits.softmax(1);
}

Tensor through_scores(ops::Scoring scoring, const Tensor& scores, const Tensor& dscores) {
  return scores * (scoring == ops::Scoring::sigmoid ? dscores * (1 - scores)
                                                    : dscores - (dscores * scores).sum(1, true));
}

Tensor row_sums(const Tensor& x) { return x.sum(1, true) + ops::ExpertWeights::kSumFloor; }

// The gradient in x of x / row_sums(x).
Tensor through_shares(const Tensor& x, const Tensor& dshares) {
  return (dshares - (dshares * x).sum(1, true) / row_sums(x)) / row_sums(x);
}

void select_experts(const KernelCall& c) {
  const auto& op = c.op<ops::SelectExperts>();
  Tensor merit = scores_of(op.scoring, c.in[0]);
  if (c.in.size() == 2) merit = merit + c.in[1];
  if (op.groups > 1) {
    const Tensor grouped = merit.unflatten(1, {op.groups, merit.size(1) / op.groups});
    const Tensor group_merit = std::get<0>(grouped.topk(2, 2)).sum(2);
    const Tensor barred = group_merit.new_full(group_merit.sizes(), -INFINITY)
                              .scatter(1, best_columns(group_merit, op.top_groups), 0);
    merit = (grouped + barred.unsqueeze(2)).flatten(1);
  }
  c.set(0, best_columns(merit, op.k));
}

void expert_weights(const KernelCall& c) {
  const auto& op = c.op<ops::ExpertWeights>();
  const Tensor chosen = scores_of(op.scoring, c.in[0]).gather(1, c.in[1].to(at::kLong));
  c.set(0, (op.normalized ? chosen / row_sums(chosen) : chosen) * op.scale);
}

void expert_weights_grad(const KernelCall& c) {
  const auto& op = c.op<ops::ExpertWeightsGrad>();
  const Tensor scores = scores_of(op.scoring, c.in[1]), experts = c.in[2].to(at::kLong);
  Tensor dchosen = c.in[0] * op.scale;
  if (op.normalized) dchosen = through_shares(scores.gather(1, experts), dchosen);
  const Tensor dscores = scores.new_zeros(scores.sizes()).scatter(1, experts, dchosen);
  c.set(0, through_scores(op.scoring, scores, dscores));
}

void sort_by_expert(const KernelCall& c) {
  const Tensor choices = c.in[0].flatten();
  const Tensor order = choices.argsort(/*stable=*/true, 0);
  const Tensor counts = order.new_zeros(c.op<ops::SortByExpert>().experts)
                            .index_add_(0, choices, order.new_ones(order.sizes()));
  c.set(0, order.div(c.in[0].size(1), "floor"));
  c.set(1, order.scatter(0, order, at::arange(order.size(0), order.options())));
  c.set(2, at::cat({counts.new_zeros(1), counts.cumsum(0)}));
}

// Calls visit(expert, rows), where rows(x) is that expert's rows of x.
template <typename Visit>
void for_each_expert(const Tensor& offsets_tensor, Visit visit) {
  const Tensor host_offsets = to_host(offsets_tensor);
  const std::span<int32_t> offsets = elements<int32_t>(host_offsets);
  for (int64_t e = 0; e + 1 < std::ssize(offsets); ++e) {
    visit(e, [&](const Tensor& x) { return x.slice(0, offsets[e], offsets[e + 1]); });
  }
}

void grouped_linear(const KernelCall& c) {
  for_each_expert(c.in[2], [&](int64_t e, auto rows) {
    rows(c.output(0)).copy_(rows(c.in[0]).mm(c.in[1][e].type_as(c.in[0]).t()));
  });
}

void grouped_linear_input_grad(const KernelCall& c) {
  for_each_expert(c.in[2], [&](int64_t e, auto rows) {
    rows(c.output(0)).copy_(rows(c.in[0]).mm(c.in[1][e].type_as(c.in[0])));
  });
}

void grouped_linear_weight_grad(const KernelCall& c) {
  for_each_expert(c.in[2], [&](int64_t e, auto rows) {
    c.accumulator(0)[e].addmm_(rows(c.in[0]).t(), rows(c.in[1]));
  });
}

// [T, k, D]
Tensor rows_by_token(const Tensor& y, const Tensor& places) {
  return y.index_select(0, places.flatten()).unflatten(0, places.sizes());
}

void combine(const KernelCall& c) {
  c.set(0, (rows_by_token(c.in[0], c.in[2]) * c.in[1].unsqueeze(2)).sum(1));
}

void combine_grad(const KernelCall& c) {
  const Tensor dout = c.in[0].unsqueeze(1), &places = c.in[3];
  c.output(0).index_copy_(0, places.flatten().to(at::kLong),
                          (dout * c.in[2].unsqueeze(2)).flatten(0, 1));
  c.set(1, (dout * rows_by_token(c.in[1], places)).sum(2));
}

void count_experts(const KernelCall& c) {
  const Tensor each = c.in[1].to(at::kDouble).repeat_interleave(c.in[0].size(1));
  c.accumulator(0).index_add_(0, c.in[0].flatten(), each);
}

void balance_loss(const KernelCall& c) {
  const auto& op = c.op<ops::BalanceLoss>();
  const Tensor &rows = c.in[1], &sequences = c.in[2];
  const Tensor scores = scores_of(op.scoring, c.in[0]), shares = scores / row_sums(scores);
  const Tensor zeros = scores.new_zeros(scores.sizes());
  const Tensor picks = zeros.scatter(1, best_columns(shares, op.k), 1);

  // A sequence's picks add up to k * n. There are no more sequences than rows.
  const int64_t count = rows.size(0);
  const Tensor loads = scores.new_zeros({count, scores.size(1)})
                           .index_add(0, sequences, picks.index_select(0, rows));
  const Tensor weights = loads * scores.size(1) / loads.sum(1, true);
  const Tensor dshares = zeros.index_add(0, rows, weights.index_select(0, sequences));
  c.set(0, (dshares * shares).sum(at::kDouble));
  c.set(1, through_scores(op.scoring, scores, through_shares(scores, dshares)));
}

// The expert of each of so many routed rows.
Tensor experts_of_rows(const Tensor& offsets, int64_t rows) {
  return at::searchsorted(offsets, at::arange(rows, offsets.options()), /*out_int32=*/false,
                          /*right=*/true) -
         1;
}

void grouped_bias(const KernelCall& c) {
  c.set(0, c.in[0] + c.in[1].index_select(0, experts_of_rows(c.in[2], c.in[0].size(0))));
}

void grouped_bias_grad(const KernelCall& c) {
  c.accumulator(0).index_add_(0, experts_of_rows(c.in[1], c.in[0].size(0)), c.in[0]);
}

}  // namespace

void add_reference_expert_kernels(KernelTable& table) {
  table.insert({{"select_experts", select_experts},
                {"expert_weights", expert_weights},
                {"expert_weights_grad", expert_weights_grad},
                {"sort_by_expert", invariant(sort_by_expert)},
                {"grouped_linear", grouped_linear},
                {"grouped_linear_input_grad", grouped_linear_input_grad},
                {"grouped_linear_weight_grad", grouped_linear_weight_grad},
                {"grouped_bias", invariant(grouped_bias)},
                {"grouped_bias_grad", grouped_bias_grad},
                {"combine", combine},
                {"combine_grad", combine_grad},
                {"count_experts", count_experts},
                {"balance_loss", balance_loss}});
}

}  // namespace treadle
