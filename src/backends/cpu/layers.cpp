// The ops of a decoder layer on the tuned CPU kernels.

#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/pointers.h"
#include "backends/cpu/rows.h"
#include "base/stream_copy.h"
#include "ops/attention.h"
#include "ops/elementwise.h"
#include "ops/low_rank.h"
#include "ops/norm.h"
#include "ops/rope.h"

namespace treadle {
namespace tuned {
namespace {

void add(const KernelCall& c) {
  c.backend.cpu().add(floats(c.in[0]), floats(c.in[1]), c.in[0].numel(), floats(c.output(0)));
}

void gather(const KernelCall& c) { copy_rows(c.in[0], c.in[1], floats(c.output(0))); }

void scatter_add(const KernelCall& c) {
  const int64_t width = c.in[0].size(1), frozen_row = c.op<ops::ScatterAdd>().frozen_row;
  const float* dy = floats(c.in[0]);
  float* sums = floats(c.accumulator(0));
  for (int32_t id : elements<int32_t>(c.in[1])) {
    if (id >= 0 && id != frozen_row) {
      c.backend.cpu().add(sums + id * width, dy, width, sums + id * width);
    }
    dy += width;
  }
}

void cache_write(const KernelCall& c) {
  constexpr size_t kLongRun = 8192;
  const int64_t width = c.in[0].size(1);
  const float* x = floats(c.in[1]);
  float* cache = floats(c.in[0]);
  const auto slots = elements<int32_t>(c.in[2]);
  const auto write = [&](int64_t begin, int64_t end) {
    for (int64_t first = begin, last = begin; first < end; first = last) {
      while (last < end && slots[last] == slots[first] + (last - first)) ++last;
      const size_t bytes = (last - first) * width * sizeof(float);
      // A long run, such as a step's kept activations, would only push other things out of cache.
      if (bytes >= kLongRun) {
        stream_copy(cache + slots[first] * width, x + first * width, bytes);
      } else {
        std::memcpy(cache + slots[first] * width, x + first * width, bytes);
      }
    }
  };
  cpu::parallel_for(std::ssize(slots), 2 * c.in[1].numel(), write);
  c.out[0].tensor = c.in[0];
}

// Calls copy(run of `whole`, run of `part`, length) for each head of each row of each part.
template <typename Copy>
void for_each_run(const Tensor& whole, std::span<const Tensor> parts, int64_t heads, Copy copy) {
  const int64_t runs = whole.size(0) * heads, stride = whole.size(1) / heads;
  float* start = floats(whole);
  for (const Tensor& part : parts) {
    const int64_t width = part.size(1) / heads;
    float* own = floats(part);
#pragma omp parallel for if (is_worth_threads(part))
    for (int64_t run = 0; run < runs; ++run) copy(start + run * stride, own + run * width, width);
    start += width;
  }
}

void concat(const KernelCall& c) {
  for_each_run(c.output(0), c.in, c.op<ops::Concat>().heads,
               [](float* whole, const float* part, int64_t n) { std::copy_n(part, n, whole); });
}

void split(const KernelCall& c) {
  std::vector<Tensor> parts;
  parts.reserve(c.out.size());
  for (size_t i = 0; i < c.out.size(); ++i) parts.push_back(c.output(i));
  for_each_run(c.in[0], parts, c.op<ops::Split>().heads,
               [](const float* whole, float* part, int64_t n) { std::copy_n(whole, n, part); });
}

void add_low_rank(const KernelCall& c) {
  const Tensor a = c.in[1].t().mul(c.op<ops::AddLowRank>().scale).contiguous(), &b = c.in[2];
  c.backend.cpu().linear(floats(b), b.size(0), matrix(a), nullptr, floats(c.output(0)));
  c.output(0).add_(c.in[0]);
}

void linear(const KernelCall& c) {
  c.backend.cpu().linear(floats(c.in[0]), c.in[0].size(0), matrix(c.in[1]), optional_input(c, 2),
                         floats(c.output(0)));
}

void linears(const KernelCall& c) {
  c10::SmallVector<cpu::Projection, 8> projections;
  for (size_t i = 0; i < c.out.size(); ++i) {
    projections.push_back(
        {matrix(c.in[1 + i]), optional_input(c, 1 + c.out.size() + i), floats(c.output(i))});
  }
  c.backend.cpu().linears(floats(c.in[0]), c.in[0].size(0), projections);
}

void linear_add(const KernelCall& c) {
  const cpu::Projection only{matrix(c.in[2]), optional_input(c, 3), floats(c.output(0)),
                             floats(c.in[0])};
  c.backend.cpu().linears(floats(c.in[1]), c.in[1].size(0), {&only, 1});
}

void linear_input_grad_add(const KernelCall& c) {
  c.backend.cpu().linear_input_grad(floats(c.in[1]), c.in[1].size(0), matrix(c.in[2]),
                                    floats(c.in[0]), floats(c.output(0)));
}

void linear_input_grad(const KernelCall& c) {
  c.backend.cpu().linear_input_grad(floats(c.in[0]), c.in[0].size(0), matrix(c.in[1]), nullptr,
                                    floats(c.output(0)));
}

void linear_weight_grad(const KernelCall& c) {
  const Tensor &dy = c.in[0], &x = c.in[1];
  c.backend.cpu().linear_weight_grad(floats(dy), floats(x), x.size(0), dy.size(1), x.size(1),
                                     floats(c.accumulator(0)));
}

void bias_grad(const KernelCall& c) {
  const int64_t width = c.op<ops::BiasGrad>().width;
  c.backend.cpu().column_sum(floats(c.in[0]), c.in[0].numel() / width, width,
                             floats(c.accumulator(0)));
}

cpu::Activation nonlinearity(const KernelCall& c) {
  switch (c.op<ops::ActivationBase>().f) {
    case ops::Nonlinearity::silu: return cpu::Activation::silu;
    case ops::Nonlinearity::gelu: return cpu::Activation::gelu;
    case ops::Nonlinearity::gelu_tanh: return cpu::Activation::gelu_tanh;
    case ops::Nonlinearity::sigmoid: return cpu::Activation::sigmoid;
    case ops::Nonlinearity::relu: break;
  }
  return cpu::Activation::relu;
}

void activation(const KernelCall& c) {
  c.backend.cpu().activation(nonlinearity(c), floats(c.in[0]), optional_input(c, 1),
                             c.in[0].numel(), floats(c.output(0)));
}

void activation_grad(const KernelCall& c) {
  c.backend.cpu().activation_grad(nonlinearity(c), floats(c.in[0]), floats(c.in[1]),
                                  optional_input(c, 2), c.in[0].numel(), floats(c.output(0)),
                                  c.out.size() == 2 ? floats(c.output(1)) : nullptr);
}

void soft_cap(const KernelCall& c) {
  c.backend.cpu().soft_cap(floats(c.in[0]), c.in[0].numel(),
                           static_cast<float>(c.op<ops::SoftCap>().cap), floats(c.output(0)));
}

cpu::Swiglu swiglu(const KernelCall& c) {
  const auto& op = c.op<ops::ClampedSwigluBase>();
  return {static_cast<float>(op.alpha), static_cast<float>(op.limit)};
}

void clamped_swiglu(const KernelCall& c) {
  c.backend.cpu().clamped_swiglu(swiglu(c), floats(c.in[0]), c.in[0].numel() / 2,
                                 floats(c.output(0)));
}

void clamped_swiglu_grad(const KernelCall& c) {
  c.backend.cpu().clamped_swiglu_grad(swiglu(c), floats(c.in[0]), floats(c.in[1]), c.in[0].numel(),
                                      floats(c.output(0)));
}

cpu::NormShape norm_shape(const KernelCall& c, const Tensor& weight) {
  const auto& op = c.op<ops::NormBase>();
  return {c.in[0].numel() / weight.size(0), weight.size(0), static_cast<float>(op.eps),
          op.centered};
}

void norm(const KernelCall& c) {
  c.backend.cpu().norm(floats(c.in[0]), floats(c.in[1]), optional_input(c, 2),
                       norm_shape(c, c.in[1]), floats(c.output(0)));
}

void norm_grad(const KernelCall& c) {
  c.backend.cpu().norm_grad(floats(c.in[0]), floats(c.in[1]), floats(c.in[2]),
                            norm_shape(c, c.in[2]), c.out[0].wanted ? floats(c.output(0)) : nullptr,
                            c.out[1].wanted ? floats(c.accumulator(1)) : nullptr);
}

// One element at a time, because a vectorised cosine may round by its place in the batch.
void rope_table(const KernelCall& c) {
  const auto& op = c.op<ops::RopeTable>();
  const size_t half = op.frequencies.size();
  float* row = floats(c.output(0));
  for (int32_t position : elements<int32_t>(c.in[0])) {
    const int64_t periods = position / op.boost_period;
    const double scale = op.scale * (1 + op.boost * std::log1p(periods));
    for (size_t i = 0; i < half; ++i) {
      const double angle = static_cast<float>(position) * op.frequencies[i];
      row[i] = static_cast<float>(std::cos(angle) * scale);
      row[half + i] = static_cast<float>(std::sin(angle) * scale);
    }
    row += 2 * half;
  }
}

void rope(const KernelCall& c) {
  const auto& op = c.op<ops::Rope>();
  const Tensor &x = c.in[0], &table = c.in[1];
  c.backend.cpu().rope(
      floats(x), floats(table), x.size(0),
      {x.size(1) / op.head_dim, op.head_dim, op.offset, table.size(1), op.interleaved}, op.inverse,
      floats(c.output(0)));
}

cpu::AttentionShape attention_shape(const KernelCall& c, const Tensor& q, const Tensor& k) {
  const auto& op = c.op<ops::AttentionBase>();
  return {q.size(1) / op.head_dim,      k.size(1) / op.head_dim,        op.head_dim, k.size(0),
          static_cast<float>(op.scale), static_cast<int32_t>(op.window)};
}

void attention(const KernelCall& c) {
  cpu::AttentionShape shape = attention_shape(c, c.in[0], c.in[1]);
  shape.sinks = optional_input(c, 3);
  c.backend.cpu().attention(floats(c.in[0]), floats(c.in[1]), floats(c.in[2]), shape, c.layout,
                            floats(c.output(0)), floats(c.output(1)));
}

void attention_grad(const KernelCall& c) {
  c.backend.cpu().attention_grad(floats(c.in[0]), floats(c.in[1]), floats(c.in[2]), floats(c.in[3]),
                                 floats(c.in[4]), floats(c.in[5]),
                                 attention_shape(c, c.in[1], c.in[2]), c.layout,
                                 floats(c.output(0)), floats(c.output(1)), floats(c.output(2)));
}

}  // namespace
}  // namespace tuned

void add_tuned_layer_kernels(KernelTable& table) {
  table["add"] = invariant(tuned::add);
  table["gather"] = invariant(tuned::gather);
  table["scatter_add"] = tuned::scatter_add;
  table["cache_write"] = invariant(tuned::cache_write);
  table["concat"] = invariant(tuned::concat);
  table["split"] = invariant(tuned::split);
  table["add_low_rank"] = invariant(tuned::add_low_rank);
  table["linear"] = invariant(tuned::linear);
  table["linears"] = invariant(tuned::linears);
  table["linear_add"] = invariant(tuned::linear_add);
  table["linear_input_grad_add"] = tuned::linear_input_grad_add;
  table["linear_input_grad"] = tuned::linear_input_grad;
  table["linear_weight_grad"] = tuned::linear_weight_grad;
  table["bias_grad"] = tuned::bias_grad;
  table["activation"] = invariant(tuned::activation);
  table["activation_grad"] = tuned::activation_grad;
  table["soft_cap"] = invariant(tuned::soft_cap);
  table["clamped_swiglu"] = invariant(tuned::clamped_swiglu);
  table["clamped_swiglu_grad"] = tuned::clamped_swiglu_grad;
  table["norm"] = invariant(tuned::norm);
  table["norm_grad"] = tuned::norm_grad;
  table["rope_table"] = invariant(tuned::rope_table);
  table["rope"] = invariant(tuned::rope);
  table["attention"] = invariant(tuned::attention);
  table["attention_grad"] = tuned::attention_grad;
}

}  // namespace treadle
