// The kernels of ops/divergence.h, around the matrix products of any kernel set.
#pragma once

#include "backends/backend.h"

namespace treadle {

struct HeadProducts {
  // Writes h * w^T, writes dlogits * w, and adds dlogits^T * h.
  void (*logits)(const KernelCall&, const Tensor& h, const Tensor& w, const Tensor& out);
  void (*input_grad)(const KernelCall&, const Tensor& dlogits, const Tensor& w, const Tensor& out);
  void (*weight_grad)(const KernelCall&, const Tensor& dlogits, const Tensor& h, const Tensor& sum);
};

void run_divergence(const KernelCall& call, const HeadProducts& products);
void run_divergence_grad(const KernelCall& call, const HeadProducts& products);

template <const HeadProducts& kProducts>
void add_divergence_kernels(KernelTable& table) {
  table["divergence"] = +[](const KernelCall& c) { run_divergence(c, kProducts); };
  table["divergence_grad"] = +[](const KernelCall& c) { run_divergence_grad(c, kProducts); };
}

}  // namespace treadle
