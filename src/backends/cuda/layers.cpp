// A decoder layer's row ops on the CUDA kernels.

#include "backends/cuda/launcher.h"
#include "backends/packed.h"
#include "ops/fused.h"

namespace treadle::cuda_ops {
namespace {

cuda::NormShape norm_shape(const ops::NormBase& op, const Tensor& x, const Tensor& weight) {
  return {x.numel() / weight.size(0), width(weight), static_cast<float>(op.eps), op.centered};
}

bool norm(const KernelCall& c, Launcher& l) {
  return l.kernels.norm(l, {.shape = norm_shape(c.op<ops::Norm>(), c.in[0], c.in[1]),
                            .x = in(c.in[0]),
                            .weight = in(c.in[1]),
                            .bias = optional_in(c, 2),
                            .y = out(c.output(0))});
}

bool add_norm(const KernelCall& c, Launcher& l) {
  return l.kernels.norm(
      l, {norm_shape(c.op<ops::AddNorm>().norm, c.in[0], c.in[2]), in(c.in[0]), in(c.in[1]),
          in(c.in[2]), optional_in(c, 3), out(c.output(0)), out(c.output(1))});
}

bool norm_grad_as(const ops::NormGrad& op, const KernelCall& c, Launcher& l) {
  return l.kernels.norm_grad(
      l, {norm_shape(op, c.in[1], c.in[2]), in(c.in[0]), in(c.in[1]), in(c.in[2]),
          optional_in(c, 3), c.out[0].wanted ? out(c.output(0)) : cuda::Out(),
          c.out[1].wanted ? floats(c.accumulator(1)) : nullptr});
}

bool norm_grad(const KernelCall& c, Launcher& l) {
  return norm_grad_as(c.op<ops::NormGrad>(), c, l);
}

bool norm_grad_add(const KernelCall& c, Launcher& l) {
  return norm_grad_as(c.op<ops::NormGradAdd>().norm_grad, c, l);
}

bool rope_table(const KernelCall& c, Launcher& l) {
  const auto& op = c.op<ops::RopeTable>();
  return op.boost == 0 &&
         l.kernels.rope_table(
             l, {ints(c.in[0]), c.in[0].size(0), op.frequencies.data(),
                 static_cast<int>(op.frequencies.size()), op.scale, out(c.output(0))});
}

void turn(Launcher& l, const ops::Rope& op, const Tensor& x, const Tensor& table,
          const int32_t* slots, const Tensor& y) {
  const auto head_dim = static_cast<int>(op.head_dim);
  l.kernels.rope(l, {x.size(0), width(x) / head_dim, head_dim, static_cast<int>(op.offset),
                     width(table), op.interleaved, op.inverse, in(x), in(table), slots, out(y)});
}

bool rope(const KernelCall& c, Launcher& l) {
  turn(l, c.op<ops::Rope>(), c.in[0], c.in[1], nullptr, c.output(0));
  return true;
}

bool rope_cache_write(const KernelCall& c, Launcher& l) {
  turn(l, c.op<ops::RopeCacheWrite>().rope, c.in[1], c.in[3], ints(c.in[2]), c.in[0]);
  c.out[0].tensor = c.in[0];
  return true;
}

bool cache_write(const KernelCall& c, Launcher& l) {
  l.kernels.move_rows(
      l, {c.in[1].size(0), width(c.in[1]), in(c.in[1]), nullptr, ints(c.in[2]), out(c.in[0])});
  c.out[0].tensor = c.in[0];
  return true;
}

bool gather(const KernelCall& c, Launcher& l) {
  l.kernels.move_rows(
      l, {c.in[1].size(0), width(c.in[0]), in(c.in[0]), ints(c.in[1]), nullptr, out(c.output(0))});
  return true;
}

bool scatter_add(const KernelCall& c, Launcher& l) {
  return accumulate(c, 0, [&](float* sums) {
    l.kernels.add_rows(l, {c.in[0].size(0), width(c.in[0]), in(c.in[0]), ints(c.in[1]),
                           c.op<ops::ScatterAdd>().frozen_row, sums});
    return true;
  });
}

bool has_nonlinearity(const KernelCall& c) {
  return c.op<ops::ActivationBase>().f != ops::Nonlinearity::sigmoid;
}

cuda::Nonlinearity nonlinearity(const KernelCall& c) {
  switch (c.op<ops::ActivationBase>().f) {
    case ops::Nonlinearity::silu: return cuda::Nonlinearity::silu;
    case ops::Nonlinearity::gelu: return cuda::Nonlinearity::gelu;
    case ops::Nonlinearity::gelu_tanh: return cuda::Nonlinearity::gelu_tanh;
    case ops::Nonlinearity::relu:
    case ops::Nonlinearity::sigmoid: break;
  }
  return cuda::Nonlinearity::relu;
}

// Of the input at `index` and, if there is one, the next.
cuda::Activation activation_of(const KernelCall& c, size_t index) {
  const Tensor& x = c.in[index];
  return {nonlinearity(c), x.numel() / width(x),     width(x), width(x),
          in(x),           optional_in(c, index + 1)};
}

bool activation(const KernelCall& c, Launcher& l) {
  if (!has_nonlinearity(c)) return false;
  l.kernels.activation(l, activation_of(c, 0), out(c.output(0)));
  return true;
}

bool activation_grad(const KernelCall& c, Launcher& l) {
  if (!has_nonlinearity(c)) return false;
  l.kernels.activation_grad(l, activation_of(c, 1), in(c.in[0]), out(c.output(0)),
                            c.out.size() == 2 ? out(c.output(1)) : cuda::Out());
  return true;
}

Tensor right_half(const Tensor& x) { return x.slice(1, x.size(1) / 2); }

cuda::Activation activation_of_halves(const KernelCall& c, const Tensor& x) {
  return {nonlinearity(c), x.size(0), width(x) / 2, width(x), in(x), in(right_half(x))};
}

bool gated_halves(const KernelCall& c, Launcher& l) {
  if (!has_nonlinearity(c)) return false;
  l.kernels.activation(l, activation_of_halves(c, c.in[0]), out(c.output(0)));
  return true;
}

bool gated_halves_grad(const KernelCall& c, Launcher& l) {
  if (!has_nonlinearity(c)) return false;
  l.kernels.activation_grad(l, activation_of_halves(c, c.in[1]), in(c.in[0]), out(c.output(0)),
                            out(right_half(c.output(0))));
  return true;
}

bool unpack(const KernelCall& c, Launcher& l) {
  const DType dtype = dtype_of(c.in[0]);
  if (!is_packed(dtype)) return false;
  const auto size = static_cast<int>(block_size(dtype));
  const auto bytes = static_cast<int>(dtype_bytes(dtype));
  const Tensor values = code_values(dtype, c.device());
  l.kernels.unpack(l, {static_cast<const uint8_t*>(c.in[0].data_ptr()), c.in[0].numel() / bytes,
                       size, bytes - size / 2, floats(values), out(c.output(0))});
  return true;
}

}  // namespace

void add_layer_kernels(KernelTable& table) {
  table["norm"] = kernel<norm>;
  table["add_norm"] = kernel<add_norm>;
  table["norm_grad"] = kernel<norm_grad>;
  table["norm_grad_add"] = kernel<norm_grad_add>;
  table["rope_table"] = kernel<rope_table>;
  table["rope"] = kernel<rope>;
  table["rope_cache_write"] = kernel<rope_cache_write>;
  table["cache_write"] = kernel<cache_write>;
  table["unpack"] = kernel<unpack>;
  table["gather"] = kernel<gather>;
  table["scatter_add"] = kernel<scatter_add>;
  table["activation"] = kernel<activation>;
  table["activation_grad"] = kernel<activation_grad>;
  table["gated_halves"] = kernel<gated_halves>;
  table["gated_halves_grad"] = kernel<gated_halves_grad>;
}

}  // namespace treadle::cuda_ops
