// The experts' products as grouped GEMMs, whose offsets stay on the device.

#include <ATen/ops/_grouped_mm.h>
#include <ATen/ops/searchsorted.h>

#include "backends/aten/products.h"
#include "backends/backend.h"
#include "ops/dispatch.h"

namespace treadle {
namespace aten {
namespace {

// The GPU's grouped product takes bf16 and fewer than 1,024 groups.
bool can_group(const KernelCall& c) {
  constexpr int64_t kMaxOffsets = 1024;
  return c.in[0].scalar_type() == at::kBFloat16 && c.in[2].size(0) <= kMaxOffsets;
}

Tensor grouped_product(const KernelCall& c, const Tensor& a, const Tensor& b) {
  return at::_grouped_mm(a, b, c.in[2].slice(0, 1));
}

template <bool kTransposed>
void grouped_linear(const KernelCall& c) {
  if (c.in[0].size(0) == 0) return void(c.output(0));
  if (!can_group(c)) return run_widened_reference(c);
  const Tensor w = aligned(c.in[1].type_as(c.in[0]), 2);
  c.set(0, grouped_product(c, aligned(c.in[0]), kTransposed ? w.mT() : w)
               .narrow(1, 0, c.out[0].shape[1]));
}

// With the rows running down both operands, a group may have any number of them, or none. ATen
// gives the product in bf16 alone, so it is rounded once before it joins the fp32 sum.
void grouped_linear_weight_grad(const KernelCall& c) {
  if (c.in[0].size(0) == 0) return void(c.accumulator(0));
  if (!can_group(c)) return run_widened_reference(c);
  const Tensor dw = grouped_product(c, aligned(c.in[0]).t(), aligned(c.in[1]));
  // On sm_100, CUTLASS has left an empty group whatever its accumulator last held.
  dw.masked_fill_(c.in[2].diff().eq(0).view({-1, 1, 1}), 0);
  c.accumulator(0).add_(dw.narrow(1, 0, c.in[0].size(1)).narrow(2, 0, c.in[1].size(1)));
}

void plan_route(const KernelCall& c) {
  const int64_t ranks = c.op<ops::PlanRoute>().ranks, experts = c.in[0].numel() / ranks;
  const Tensor arriving = c.in[1].view({ranks, experts});
  c.set(0, c.in[0].view({ranks, experts}).sum(1));
  c.set(1, arriving.sum(1));

  const Tensor ends = c.in[1].cumsum(0), rows = at::arange(c.out[2].shape[0], ends.options());
  const Tensor runs = at::searchsorted(ends, rows, /*out_int32=*/false, /*right=*/true);
  const Tensor order = runs.remainder(experts).argsort(/*stable=*/true, 0);
  c.set(2, order);
  c.set(3, order.scatter(0, order, rows));
  c.set(4, at::cat({ends.new_zeros(1), arriving.sum(0).cumsum(0)}));
}

}  // namespace
}  // namespace aten

void add_aten_expert_kernels(KernelTable& table) {
  table["grouped_linear"] = aten::grouped_linear<true>;
  table["grouped_linear_input_grad"] = aten::grouped_linear<false>;
  table["grouped_linear_weight_grad"] = aten::grouped_linear_weight_grad;
  table["plan_route"] = aten::plan_route;
}

}  // namespace treadle
