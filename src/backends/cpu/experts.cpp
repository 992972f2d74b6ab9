// Routing and grouped products on the CPU. Routing takes one token at a time, so that a token gets
// the same experts and weights in any batch.

#include "ops/experts.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backends/cpu/pointers.h"

namespace treadle {
namespace tuned {
namespace {

void score_token(ops::Scoring scoring, const float* logits, std::vector<float>& scores) {
  if (scoring == ops::Scoring::sigmoid) {
    for (float& score : scores) score = 1 / (1 + std::exp(-*logits++));
    return;
  }
  const float largest = *std::max_element(logits, logits + scores.size());
  float sum = 0;
  for (float& score : scores) sum += score = std::exp(*logits++ - largest);
  for (float& score : scores) score /= sum;
}

// Puts the places of the `k` largest values first in `order`, ascending.
void rank(const std::vector<float>& values, int64_t k, std::vector<int32_t>& order) {
  order.resize(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::partial_sort(order.begin(), order.begin() + k, order.end(), [&](int32_t a, int32_t b) {
    return values[a] > values[b] || (values[a] == values[b] && a < b);
  });
  std::sort(order.begin(), order.begin() + k);
}

void bar_weak_groups(const ops::SelectExperts& op, std::vector<float>& merit,
                     std::vector<int32_t>& order) {
  const int64_t size = std::ssize(merit) / op.groups;
  std::vector<float> group_merit;
  for (auto group = merit.begin(); group != merit.end(); group += size) {
    float best = -INFINITY, second = -INFINITY;
    for (float value : std::span(group, size)) {
      second = std::max(second, std::min(best, value));
      best = std::max(best, value);
    }
    group_merit.push_back(best + second);
  }
  rank(group_merit, op.top_groups, order);
  for (int64_t i = op.top_groups; i < op.groups; ++i) {
    std::fill_n(merit.begin() + order[i] * size, size, -INFINITY);
  }
}

void select_experts(const KernelCall& c) {
  const auto& op = c.op<ops::SelectExperts>();
  const int64_t experts = c.in[0].size(1);
  const float *logits = floats(c.in[0]), *bias = optional_input(c, 1);
  int32_t* chosen = ints(c.output(0));
  std::vector<float> merit(experts);
  std::vector<int32_t> order;
  for (int64_t t = 0; t < c.in[0].size(0); ++t) {
    score_token(op.scoring, logits + t * experts, merit);
    for (int64_t e = 0; e < experts; ++e) {
      if (bias) merit[e] += bias[e];
      if (std::isnan(merit[e])) merit[e] = -INFINITY;  // Sorting needs an order.
    }
    if (op.groups > 1) bar_weak_groups(op, merit, order);
    rank(merit, op.k, order);
    std::copy_n(order.begin(), op.k, chosen + t * op.k);
  }
}

void expert_weights(const KernelCall& c) {
  const auto& op = c.op<ops::ExpertWeights>();
  const int64_t experts = c.in[0].size(1), k = c.in[1].size(1);
  const float* logits = floats(c.in[0]);
  const int32_t* chosen = ints(c.in[1]);
  float* weights = floats(c.output(0));
  std::vector<float> scores(experts);
  for (int64_t t = 0; t < c.in[0].size(0); ++t, chosen += k, weights += k) {
    score_token(op.scoring, logits + t * experts, scores);
    double sum = ops::ExpertWeights::kSumFloor;
    for (int64_t i = 0; i < k; ++i) sum += scores[chosen[i]];
    const double factor = op.normalized ? op.scale / sum : op.scale;
    for (int64_t i = 0; i < k; ++i) weights[i] = static_cast<float>(scores[chosen[i]] * factor);
  }
}

void grouped_linear(const KernelCall& c) {
  c.backend.cpu().sparse.grouped_linear(floats(c.in[0]), elements<int32_t>(c.in[2]),
                                        matrix(c.in[1]), floats(c.output(0)));
}

void grouped_linear_input_grad(const KernelCall& c) {
  c.backend.cpu().sparse.grouped_linear_input_grad(floats(c.in[0]), elements<int32_t>(c.in[2]),
                                                   matrix(c.in[1]), floats(c.output(0)));
}

void grouped_linear_weight_grad(const KernelCall& c) {
  c.backend.cpu().sparse.grouped_linear_weight_grad(floats(c.in[0]), floats(c.in[1]),
                                                    elements<int32_t>(c.in[2]), c.in[0].size(1),
                                                    c.in[1].size(1), floats(c.accumulator(0)));
}

void combine(const KernelCall& c) {
  const int64_t tokens = c.in[1].size(0), k = c.in[1].size(1), width = c.in[0].size(1);
  const float *y = floats(c.in[0]), *weights = floats(c.in[1]);
  const int32_t* places = ints(c.in[2]);
  float* out = floats(c.output(0));
#pragma omp parallel for if (is_worth_threads(c.in[0]))
  for (int64_t t = 0; t < tokens; ++t) {
    float* sum = out + t * width;
    std::fill_n(sum, width, 0);
    for (int64_t i = t * k; i < (t + 1) * k; ++i) {
      const float *row = y + places[i] * width, weight = weights[i];
#pragma omp simd
      for (int64_t d = 0; d < width; ++d) sum[d] += weight * row[d];
    }
  }
}

void combine_grad(const KernelCall& c) {
  const int64_t routed = c.in[1].size(0), width = c.in[1].size(1), k = c.in[2].size(1);
  const float *dout = floats(c.in[0]), *y = floats(c.in[1]), *weights = floats(c.in[2]);
  const int32_t* places = ints(c.in[3]);
  float *dy = floats(c.output(0)), *dweights = floats(c.output(1));
#pragma omp parallel for if (is_worth_threads(c.in[1]))
  for (int64_t i = 0; i < routed; ++i) {
    const float *dsum = dout + i / k * width, weight = weights[i];
    const int64_t start = places[i] * width;
    float dot = 0;
#pragma omp simd reduction(+ : dot)
    for (int64_t d = 0; d < width; ++d) {
      dy[start + d] = weight * dsum[d];
      dot += y[start + d] * dsum[d];
    }
    dweights[i] = dot;
  }
}

}  // namespace
}  // namespace tuned

void add_tuned_expert_kernels(KernelTable& table) {
  table["select_experts"] = invariant(tuned::select_experts);
  table["expert_weights"] = invariant(tuned::expert_weights);
  table["grouped_linear"] = invariant(tuned::grouped_linear);
  table["grouped_linear_input_grad"] = tuned::grouped_linear_input_grad;
  table["grouped_linear_weight_grad"] = tuned::grouped_linear_weight_grad;
  table["combine"] = invariant(tuned::combine);
  table["combine_grad"] = tuned::combine_grad;
}

}  // namespace treadle
