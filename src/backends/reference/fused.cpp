// Each fused op as its parts, on whatever kernels the backend has for those.

#include "ops/fused.h"

#include "backends/backend.h"

namespace treadle {
namespace {

void run_part(const KernelCall& c, const Op& op, const std::vector<Tensor>& in,
              std::span<OutputSlot> out) {
  c.backend.find(op.name())({op, c.backend, c.arena, c.layout, in, out, c.cache});
}

OutputSlot slot_like(const Tensor& x) { return {x.sizes().vec(), x.scalar_type()}; }

void linears(const KernelCall& c) {
  for (size_t i = 0; i < c.out.size(); ++i)
    run_part(c, ops::Linear(), c.op<ops::Linears>().inputs_of(i, c.in), c.out.subspan(i, 1));
}

template <typename Fused>
void product_add(const KernelCall& c) {
  run_part(c, c.op<Fused>().product, {c.in.begin() + 1, c.in.end()}, c.out);
  c.out[0].tensor.add_(c.in[0]);
}

void add_norm(const KernelCall& c) {
  c.set(0, c.in[0] + c.in[1]);
  std::vector<Tensor> in(c.in.begin() + 1, c.in.end());
  in[0] = c.out[0].tensor;
  run_part(c, c.op<ops::AddNorm>().norm, in, c.out.subspan(1));
}

void norm_grad_add(const KernelCall& c) {
  run_part(c, c.op<ops::NormGradAdd>().norm_grad, {c.in[0], c.in[1], c.in[2]}, c.out);
  if (c.out[0].wanted) c.out[0].tensor.add_(c.in[3]);
}

void rope_cache_write(const KernelCall& c) {
  OutputSlot turned = slot_like(c.in[1]);
  run_part(c, c.op<ops::RopeCacheWrite>().rope, {c.in[1], c.in[3]}, {&turned, 1});
  run_part(c, ops::CacheWrite(), {c.in[0], turned.tensor, c.in[2]}, c.out);
}

Tensor half_of(const Tensor& x, int64_t which) {
  return x.narrow(1, which * x.size(1) / 2, x.size(1) / 2).contiguous();
}

void gated_halves(const KernelCall& c) {
  run_part(c, ops::Activation(c.op<ops::GatedHalves>().f),
           {half_of(c.in[0], 0), half_of(c.in[0], 1)}, c.out);
}

void gated_halves_grad(const KernelCall& c) {
  OutputSlot halves[] = {slot_like(c.in[0]), slot_like(c.in[0])};
  run_part(c, ops::ActivationGrad(c.op<ops::GatedHalvesGrad>().f),
           {c.in[0], half_of(c.in[1], 0), half_of(c.in[1], 1)}, halves);
  c.set(0, at::cat({halves[0].tensor, halves[1].tensor}, 1));
}

}  // namespace

void add_reference_fused_kernels(KernelTable& table) {
  table.insert({{"linears", linears},
                {"linear_add", product_add<ops::LinearAdd>},
                {"linear_input_grad_add", product_add<ops::LinearInputGradAdd>},
                {"add_norm", add_norm},
                {"norm_grad_add", norm_grad_add},
                {"rope_cache_write", rope_cache_write},
                {"gated_halves", gated_halves},
                {"gated_halves_grad", gated_halves_grad}});
}

}  // namespace treadle
