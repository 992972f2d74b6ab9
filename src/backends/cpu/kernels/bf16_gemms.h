// Sets whose GEMMs run on the processor's bf16 units.
#pragma once

#include <vector>

#include "backends/cpu/kernels/kernels.h"

namespace treadle::cpu {

// kExact with the GEMMs of kRounded, which has no other kernels. A matrix in fp32, such as a
// router's or an adapter's, still multiplies in fp32, though its own gradient has rounded operands
// like any other.
template <const Kernels& kExact, const Kernels& kRounded>
Kernels with_bf16_gemms() {
  static constexpr auto kSetFor = [](const Matrix& w) -> const Kernels& {
    return w.dtype == DType::f32 ? kExact : kRounded;
  };
  Kernels set = kExact;
  set.name = kRounded.name;
  set.multiplies_in_bf16 = true;
  set.linear = [](const float* x, int64_t m, const Matrix& w, const float* bias, float* y) {
    const Projection only{w, bias, y};
    kSetFor(w).linears(x, m, {&only, 1});
  };
  set.linears = [](const float* x, int64_t m, std::span<const Projection> projections) {
    if (projections.size() == 1) return kSetFor(projections[0].w).linears(x, m, projections);
    for (const Kernels* own : {&kRounded, &kExact}) {
      std::vector<Projection> some;
      for (const Projection& each : projections) {
        if (&kSetFor(each.w) == own) some.push_back(each);
      }
      if (!some.empty()) own->linears(x, m, some);
    }
  };
  set.linear_input_grad = [](const float* dy, int64_t m, const Matrix& w, const float* addend,
                             float* dx) { kSetFor(w).linear_input_grad(dy, m, w, addend, dx); };
  set.linear_weight_grad = kRounded.linear_weight_grad;
  set.sparse.grouped_linear = [](const float* x, std::span<const int32_t> offsets, const Matrix& w,
                                 float* y) { kSetFor(w).sparse.grouped_linear(x, offsets, w, y); };
  set.sparse.grouped_linear_input_grad = [](const float* dy, std::span<const int32_t> offsets,
                                            const Matrix& w, float* dx) {
    kSetFor(w).sparse.grouped_linear_input_grad(dy, offsets, w, dx);
  };
  set.sparse.grouped_linear_weight_grad = kRounded.sparse.grouped_linear_weight_grad;
  return set;
}

}  // namespace treadle::cpu
