#include "backends/aten/products.h"

#include <ATen/ops/addmm.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/mm.h>

#include <atomic>

#include "base/round_up.h"

namespace treadle::aten {
namespace {

bool is_narrow(const Tensor& x) { return x.scalar_type() == at::kBFloat16; }
bool is_empty(const Tensor& a, const Tensor& b) { return a.numel() == 0 || b.numel() == 0; }
bool uses_tensor_cores(const Tensor& a, const Tensor& b) {
  return is_narrow(a) && !a.is_cpu() && !is_empty(a, b);
}

}  // namespace

Tensor product(const Tensor& a, const Tensor& b, at::ScalarType dtype) {
  const Tensor right = b.type_as(a);
  if (!uses_tensor_cores(a, b)) return widened(a).matmul(widened(right)).to(dtype);
  if (dtype == a.scalar_type()) return a.dim() == 2 ? a.mm(right) : a.bmm(right);
  return a.dim() == 2 ? at::mm(a, right, dtype) : at::bmm(a, right, dtype);
}

void write_product(const Tensor& out, const Tensor& a, const Tensor& b) {
  Tensor place = out;
  if (!uses_tensor_cores(a, b)) {
    place.copy_(product(a, b, out.scalar_type()));
  } else if (is_narrow(out)) {
    at::mm_out(place, a, b.type_as(a));
  } else {
    at::mm_out(place, a, b.type_as(a), out.scalar_type());
  }
}

void add_product(const Tensor& sum, const Tensor& a, const Tensor& b) {
  Tensor place = sum;
  if (is_empty(a, b)) return;
  if (!uses_tensor_cores(a, b)) {
    if (is_narrow(sum)) return void(place.add_(product(a, b, at::kFloat)));
    return void(place.addmm_(widened(a), widened(b.type_as(a))));
  }
  if (is_narrow(sum)) return void(place.addmm_(a, b.type_as(a)));

  // Some versions of torch refuse, before they launch anything, a sum wider than the operands.
  static std::atomic<bool> adds_in_place = true;
  try {
    if (adds_in_place) return void(at::addmm_out(place, sum, a, b.type_as(a), sum.scalar_type()));
  } catch (const c10::OutOfMemoryError&) {
    throw;
  } catch (const c10::Error&) {
    adds_in_place = false;
  }
  place.add_(product(a, b, sum.scalar_type()));
}

Tensor aligned(const Tensor& x, int64_t dims) {
  constexpr int64_t kBytes = 16, kElements = 8;
  std::vector<int64_t> padding;
  bool fits = reinterpret_cast<uintptr_t>(x.const_data_ptr()) % kBytes == 0;
  for (int64_t dim = -1; dim >= -dims; --dim) {
    padding.insert(padding.end(), {0, round_up(x.size(dim), kElements) - x.size(dim)});
    fits &= padding.back() == 0;
  }
  return fits ? x : at::constant_pad_nd(x, padding);
}

}  // namespace treadle::aten
