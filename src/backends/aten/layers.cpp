// A decoder layer's products and row ops, in as few passes over memory as ATen allows.

#include <ATen/ops/gelu.h>
#include <ATen/ops/gelu_backward.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/mul.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/silu_backward.h>
#include <ATen/ops/threshold_backward.h>

#include "backends/aten/products.h"
#include "backends/backend.h"
#include "ops/fused.h"

namespace treadle {
namespace aten {
namespace {

void linear(const KernelCall& c) {
  write_product(c.output(0), c.in[0], c.in[1].t());
  if (c.in.size() == 3) c.output(0).add_(c.in[2]);
}

void linear_add(const KernelCall& c) {
  add_product(c.output_from(0, 0), c.in[1], c.in[2].t());
  if (c.in.size() == 4) c.output(0).add_(c.in[3]);
}

// Whether one batched product can take both, which are parts of the model's buffer.
bool are_a_pair(const Tensor& first, const Tensor& second) {
  return first.sizes() == second.sizes() && first.is_alias_of(second) &&
         first.storage_offset() < second.storage_offset();
}

// A product of few rows leaves most of a GPU idle, so equal ones go two at a time.
void linears(const KernelCall& c) {
  constexpr int64_t kFewRows = 512;
  const Tensor& x = c.in[0];
  const std::span<const Tensor> weights = c.in.subspan(1, c.out.size());
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& w = weights[i];
    if (x.size(0) > kFewRows || i + 1 == weights.size() || !are_a_pair(w, weights[i + 1]) ||
        w.dtype() != x.dtype()) {
      write_product(c.output(i), x, w.t());
      continue;
    }
    const int64_t distance = weights[i + 1].storage_offset() - w.storage_offset();
    const Tensor both = w.as_strided({2, w.size(1), w.size(0)}, {distance, 1, w.size(1)});
    const Tensor y = product(x.expand({2, -1, -1}), both, x.scalar_type());
    c.set(i, y[0]);
    c.set(++i, y[1]);
  }
  for (size_t i = 0; const Tensor& bias : c.in.subspan(1 + weights.size()))
    c.output(i++).add_(bias);
}

void linear_input_grad(const KernelCall& c) { write_product(c.output(0), c.in[0], c.in[1]); }
void linear_input_grad_add(const KernelCall& c) {
  add_product(c.output_from(0, 0), c.in[1], c.in[2]);
}
void linear_weight_grad(const KernelCall& c) {
  add_product(c.accumulator(0), c.in[0].t(), c.in[1]);
}

Tensor apply(ops::Nonlinearity f, const Tensor& x) {
  switch (f) {
    case ops::Nonlinearity::silu: return at::silu(x);
    case ops::Nonlinearity::sigmoid: return x.sigmoid();
    case ops::Nonlinearity::gelu: return at::gelu(x);
    case ops::Nonlinearity::gelu_tanh: return at::gelu(x, "tanh");
    case ops::Nonlinearity::relu: break;
  }
  return x.relu();
}

Tensor apply_backward(ops::Nonlinearity f, const Tensor& dy, const Tensor& x) {
  switch (f) {
    case ops::Nonlinearity::silu: return at::silu_backward(dy, x);
    case ops::Nonlinearity::sigmoid: return x.sigmoid().mul_((-x).sigmoid_()).mul_(dy);
    case ops::Nonlinearity::gelu: return at::gelu_backward(dy, x);
    case ops::Nonlinearity::gelu_tanh: return at::gelu_backward(dy, x, "tanh");
    case ops::Nonlinearity::relu: break;
  }
  return at::threshold_backward(dy, x, 0);
}

void activation(const KernelCall& c) {
  const Tensor y = apply(c.op<ops::Activation>().f, c.in[0]);
  c.set(0, c.in.size() == 2 ? y.mul_(c.in[1]) : y);
}

void activation_grad(const KernelCall& c) {
  const ops::Nonlinearity f = c.op<ops::ActivationGrad>().f;
  const Tensor &dy = c.in[0], &x = c.in[1];
  c.set(0, apply_backward(f, c.in.size() == 3 ? dy * c.in[2] : dy, x));
  if (c.in.size() == 3) c.set(1, apply(f, x).mul_(dy));
}

// In the weight's precision: the rows over their root mean square, and 1 / that.
std::pair<Tensor, Tensor> normalise(const KernelCall& c, const Tensor& input,
                                    const Tensor& weight) {
  const Tensor x = input.view({input.numel() / weight.size(0), weight.size(0)});
  const Tensor length = at::linalg_vector_norm(x, 2, 1, true, weight.scalar_type());
  const Tensor inverse = (length.square() / x.size(1) + c.op<ops::NormBase>().eps).rsqrt();
  return {x * inverse, inverse};
}

// Rounds once, to the output's dtype.
void multiply_into(const Tensor& out, const Tensor& a, const Tensor& b) {
  Tensor place = out.view_as(a);
  at::mul_out(place, a, b);
}

void norm(const KernelCall& c) {
  if (c.op<ops::Norm>().centered || c.in.size() == 3) return run_widened_reference(c);
  multiply_into(c.output(0), normalise(c, c.in[0], c.in[1]).first, c.in[1]);
}

void norm_grad(const KernelCall& c) {
  if (c.op<ops::NormGrad>().centered) return run_widened_reference(c);
  const Tensor& weight = c.in[2];
  const auto [n, inverse] = normalise(c, c.in[1], weight);
  const Tensor dy = c.in[0].view_as(n), terms = dy * n;
  if (c.out[1].wanted) c.accumulator(1).add_(terms.sum(0));
  if (!c.out[0].wanted) return;
  const Tensor dn = dy * weight;
  dn.addcmul_(n, terms.mv(weight).unsqueeze(1), -1.0 / static_cast<double>(n.size(1)));
  multiply_into(c.output(0), dn, inverse);
}

}  // namespace
}  // namespace aten

void add_aten_layer_kernels(KernelTable& table) {
  table["linear"] = aten::linear;
  table["linears"] = aten::linears;
  table["linear_add"] = aten::linear_add;
  table["linear_input_grad"] = aten::linear_input_grad;
  table["linear_input_grad_add"] = aten::linear_input_grad_add;
  table["linear_weight_grad"] = aten::linear_weight_grad;
  table["activation"] = aten::activation;
  table["activation_grad"] = aten::activation_grad;
  table["norm"] = aten::norm;
  table["norm_grad"] = aten::norm_grad;
}

}  // namespace treadle
