// The statistics of a row of logits, which the head and the sampler compute alike.
#pragma once

#include "backends/cuda/kernels/reductions.cuh"

namespace treadle::cuda::TREADLE_TARGET {

// Never fused with what follows, so that a row's peak minus itself is zero.
DEVICE float tempered(float logit, float inverse_temperature) {
  return __fmul_rn(logit, inverse_temperature);
}

struct RowStatistics {
  float peak, lse, entropy;
};

// Of z = logits * inverse_temperature, by the whole block and in one pass.
template <int V>
DEVICE RowStatistics row_statistics(In logits, int width, float inverse_temperature,
                                    Exchange& exchange) {
  float peak = kLowest, sum = 0, moment = 0;  // Sums of e = exp(z - peak) and of e * (z - peak).
  const auto raise_peak = [&](float higher) {
    const float factor = fast_exp(peak - higher);
    moment = (moment + sum * (peak - higher)) * factor;
    sum *= factor;
    peak = higher;
  };
  for_each_pack<V>(logits, width, [&](int, Pack<V> z) {
    float highest = peak;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      z[i] = tempered(z[i], inverse_temperature);
      highest = fmaxf(highest, z[i]);
    }
    raise_peak(highest);
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float e = fast_exp(z[i] - peak);
      sum += e;
      moment += e * fmaxf(z[i] - peak, kLowest);
    }
  });
  raise_peak(block_reduce(peak, Max(), exchange));
  sum = block_reduce(sum, Sum(), exchange);
  moment = block_reduce(moment, Sum(), exchange);
  return {peak, peak + logf(sum), logf(sum) - moment / sum};
}

}  // namespace treadle::cuda::TREADLE_TARGET
