#include "backends/aten/flash.h"

#include <ATen/ops/_flash_attention_backward.h>
#include <ATen/ops/_flash_attention_forward.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu_backward.h>

#include <cmath>

#include "backends/aten/products.h"

namespace treadle::aten {
namespace {

// One sequence, as the CPU's kernels take it: [1, heads, rows, D], in a dtype for sums.
struct Sequence {
  int64_t first_query, queries, first_key, keys;

  Tensor own(const Tensor& x) const { return x.narrow(0, first_query, queries).transpose(0, 1); }
  Tensor seen(const Tensor& x) const { return x.narrow(0, first_key, keys).transpose(0, 1); }
  static Tensor operand(const Tensor& x) { return widened(x).unsqueeze(0); }

  // Their own causal mask would give the first query the first key alone.
  std::optional<Tensor> mask(const Flash& flash, const Tensor& like) const {
    if (!flash.causal) return std::nullopt;
    const Tensor all = like.new_full({queries, keys}, -INFINITY),
                 future = all.triu(keys - queries + 1);
    return flash.window == 0 ? future : future + all.tril(keys - queries - flash.window);
  }
};

std::optional<int64_t> keys_before(const Flash& flash) {
  return flash.window == 0 ? std::nullopt : std::optional(flash.window - 1);
}
std::optional<int64_t> keys_after(const Flash& flash) {
  return flash.window == 0 ? std::nullopt : std::optional<int64_t>(0);
}

std::vector<Sequence> sequences_of(const Flash& flash) {
  const std::span<int32_t> q = elements<int32_t>(flash.query_starts);
  const std::span<int32_t> k = elements<int32_t>(flash.key_starts);
  std::vector<Sequence> sequences;
  for (size_t i = 0; i + 1 < q.size(); ++i)
    sequences.push_back({q[i], q[i + 1] - q[i], k[i], k[i + 1] - k[i]});
  return sequences;
}

}  // namespace

bool Flash::takes(const Tensor& q, int64_t head_dim) {
  constexpr int64_t kMaxHeadDim = 256;
  return q.is_cpu() || (q.scalar_type() == at::kBFloat16 && head_dim <= kMaxHeadDim);
}

std::array<Tensor, 2> Flash::forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                     double scale) const {
  if (!q.is_cpu()) {
    const auto results =
        at::_flash_attention_forward(q, k, v, query_starts, key_starts, max_queries, max_keys,
                                     /*dropout_p=*/0, causal, /*return_debug_mask=*/false, scale,
                                     keys_before(*this), keys_after(*this));
    return {std::get<0>(results), std::get<1>(results)};
  }
  const Tensor out = q.new_empty(q.sizes()), lse = widened(q.new_empty({q.size(1), q.size(0)}));
  for (const Sequence& s : sequences_of(*this)) {
    const auto [own_out, own_lse] = at::_scaled_dot_product_flash_attention_for_cpu(
        s.operand(s.own(q)), s.operand(s.seen(k)), s.operand(s.seen(v)), 0, false,
        s.mask(*this, lse), scale);
    s.own(out).copy_(own_out[0]);
    s.own(lse.t()).copy_(own_lse[0]);
  }
  return {out, lse};
}

std::array<Tensor, 3> Flash::backward(const Tensor& dout, const Tensor& q, const Tensor& k,
                                      const Tensor& v, const Tensor& out, const Tensor& lse,
                                      double scale) const {
  if (!q.is_cpu()) {
    // Only dropout would read it.
    const Tensor random_state = at::empty({2}, q.options().dtype(at::kUInt64));
    const auto [dq, dk, dv] = at::_flash_attention_backward(
        dout, q, k, v, out, lse, query_starts, key_starts, max_queries, max_keys, /*dropout_p=*/0,
        causal, random_state, random_state[0], scale, keys_before(*this), keys_after(*this));
    return {dq, dk, dv};
  }
  const Tensor dq = q.new_empty(q.sizes()), dk = k.new_empty(k.sizes()),
               dv = v.new_empty(v.sizes());
  for (const Sequence& s : sequences_of(*this)) {
    const auto [own_dq, own_dk, own_dv] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        s.operand(s.own(dout)), s.operand(s.own(q)), s.operand(s.seen(k)), s.operand(s.seen(v)),
        s.operand(s.own(out)), s.operand(s.own(lse.t())), 0, false, s.mask(*this, lse), scale);
    s.own(dq).copy_(own_dq[0]);
    s.seen(dk).copy_(own_dk[0]);
    s.seen(dv).copy_(own_dv[0]);
  }
  return {dq, dk, dv};
}

void add_sinks(const Tensor& out, const Tensor& lse, const Tensor& sinks) {
  const Tensor total = lse.logaddexp(sinks);
  out.unflatten(1, {lse.size(1), out.size(1) / lse.size(1)}).mul_((lse - total).exp().unsqueeze(2));
  lse.copy_(total);
}

}  // namespace treadle::aten
