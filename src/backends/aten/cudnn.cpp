// torch builds a plan for each shape, which takes far longer than a call. So every size is padded
// to a power of two: with rows that lie in no sequence, and with sequences that have no rows.

#include "backends/aten/cudnn.h"

#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_cudnn_attention_backward.h>
#include <ATen/ops/_cudnn_attention_forward.h>
#include <torch/headeronly/version.h>

#include <bit>

#include "backends/gpu.h"

namespace treadle::aten {
namespace {

int64_t padded_size(int64_t count) {
  return static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(count)));
}

Tensor padded(const Tensor& x) {
  std::vector<int64_t> shape = x.sizes().vec();
  shape[0] = padded_size(shape[0]) - shape[0];
  return shape[0] == 0 ? x.contiguous() : at::cat({x, x.new_zeros(shape)});
}

Tensor padded_starts(const Tensor& starts) {
  const int64_t sequences = starts.size(0) - 1;
  return at::cat({starts, starts.narrow(0, -1, 1).expand({padded_size(sequences) - sequences})});
}

// Earlier ones have planned anew for each call, and overrun a buffer in the backward pass.
constexpr bool kTorchIsSound = TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= 216;

}  // namespace

// The cards and versions are those for which torch itself chooses cuDNN.
bool Cudnn::takes(const Tensor& q) const {
  constexpr int64_t kMaxHeadDim = 128, kLeastKeys = 16, kLeastVersion = 91800;
  // Its causal mask begins at the first key, not at the last.
  if (q.is_cpu() || q.size(2) > kMaxHeadDim || call.max_queries < kLeastQueries ||
      call.max_keys < kLeastKeys || call.window != 0 || (call.causal && !call.is_square)) {
    return false;
  }
  if (!q.is_cuda()) return true;
  const std::optional<GpuModel> gpu = GpuModel::of(q.device());
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  return kTorchIsSound && gpu && gpu->has_cudnn_attention() && hooks.hasCuDNN() &&
         hooks.versionCuDNN() >= kLeastVersion;
}

std::array<Tensor, 2> Cudnn::forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                     double scale) const {
  const auto results = at::_cudnn_attention_forward(
      padded(q), padded(k), padded(v), std::nullopt, padded_starts(call.query_starts),
      padded_starts(call.key_starts), padded_size(call.max_queries), padded_size(call.max_keys),
      /*compute_log_sumexp=*/true, /*dropout_p=*/0, call.causal, /*return_debug_mask=*/false,
      scale);
  return {std::get<0>(results).narrow(0, 0, q.size(0)),
          std::get<1>(results).narrow(1, 0, q.size(0))};
}

std::array<Tensor, 3> Cudnn::backward(const Tensor& dout, const Tensor& q, const Tensor& k,
                                      const Tensor& v, const Tensor& out, const Tensor& lse,
                                      double scale) const {
  const Tensor unused = at::empty({}, q.options().dtype(at::kLong));  // Only dropout would read it.
  const auto [dq, dk, dv] = at::_cudnn_attention_backward(
      padded(dout), padded(q), padded(k), padded(v), padded(out), padded(lse.t()).t().contiguous(),
      unused, unused,
      /*attn_bias=*/Tensor(), padded_starts(call.query_starts), padded_starts(call.key_starts),
      padded_size(call.max_queries), padded_size(call.max_keys), /*dropout_p=*/0, call.causal,
      scale);
  return {dq.narrow(0, 0, q.size(0)), dk.narrow(0, 0, k.size(0)), dv.narrow(0, 0, k.size(0))};
}

}  // namespace treadle::aten
