// Routing, the experts' permutation and their products on the CUDA kernels.

#include "ops/experts.h"

#include "backends/cuda/launcher.h"
#include "backends/gpu.h"

namespace treadle::cuda_ops {
namespace {

cuda::Router router(const KernelCall& c, ops::Scoring scoring) {
  return {in(c.in[0]), c.in[0].size(0), width(c.in[0]), width(c.output(0)),
          scoring == ops::Scoring::sigmoid};
}

bool select_experts(const KernelCall& c, Launcher& l) {
  const auto& op = c.op<ops::SelectExperts>();
  return l.kernels.select_experts(l, router(c, op.scoring), optional_in(c, 1),
                                  static_cast<int>(op.groups), static_cast<int>(op.top_groups),
                                  ints(c.output(0)));
}

bool expert_weights(const KernelCall& c, Launcher& l) {
  const auto& op = c.op<ops::ExpertWeights>();
  l.kernels.expert_weights(l, router(c, op.scoring), ints(c.in[1]), op.normalized,
                           static_cast<float>(op.scale), out(c.output(0)));
  return true;
}

bool sort_by_expert(const KernelCall& c, Launcher& l) {
  l.kernels.sort_by_expert(
      l, {ints(c.in[0]), c.in[0].size(0), static_cast<int>(c.op<ops::SortByExpert>().experts),
          width(c.in[0]), ints(c.output(0)), ints(c.output(1)), ints(c.output(2))});
  return true;
}

// From (y, weights, places).
cuda::Combine combine_of(std::span<const Tensor> inputs) {
  return {inputs[1].size(0), width(inputs[1]), width(inputs[0]),
          in(inputs[0]),     in(inputs[1]),    ints(inputs[2])};
}

bool combine(const KernelCall& c, Launcher& l) {
  l.kernels.combine(l, combine_of(c.in), out(c.output(0)));
  return true;
}

bool combine_grad(const KernelCall& c, Launcher& l) {
  l.kernels.combine_grad(l, combine_of(c.in.subspan(1)), in(c.in[0]), out(c.output(0)),
                         out(c.output(1)));
  return true;
}

// From a matrix for each group, or its gradient.
cuda::Groups groups_of(const KernelCall& c, const Tensor& w) {
  return {c.in[0].size(0), static_cast<int>(w.size(0)), static_cast<int>(w.size(1)), width(w),
          ints(c.in[2])};
}

// Where ATen has one kernel for the product, that is faster.
template <auto kProduct>
bool grouped_product(const KernelCall& c, Launcher& l) {
  const std::optional<GpuModel> gpu = GpuModel::of(c.device());
  if (gpu && gpu->has_grouped_products()) return false;
  const Tensor w = c.in[1].type_as(c.in[0]);
  return (l.kernels.*kProduct)(l, groups_of(c, w), in(c.in[0]), in(w), out(c.output(0)));
}

// ATen's cannot add to a sum in fp32, so it takes three more passes over every expert.
bool grouped_linear_weight_grad(const KernelCall& c, Launcher& l) {
  const Tensor& dw = c.accumulator(0);
  return l.kernels.grouped_linear_weight_grad(l, groups_of(c, dw), in(c.in[0]), in(c.in[1]),
                                              floats(dw));
}

}  // namespace

void add_expert_kernels(KernelTable& table) {
  table["select_experts"] = kernel<select_experts>;
  table["expert_weights"] = kernel<expert_weights>;
  table["sort_by_expert"] = kernel<sort_by_expert>;
  table["grouped_linear"] = kernel<grouped_product<&cuda::Kernels::grouped_linear>>;
  table["grouped_linear_input_grad"] =
      kernel<grouped_product<&cuda::Kernels::grouped_linear_input_grad>>;
  table["grouped_linear_weight_grad"] = kernel<grouped_linear_weight_grad>;
  table["combine"] = kernel<combine>;
  table["combine_grad"] = kernel<combine_grad>;
}

}  // namespace treadle::cuda_ops
