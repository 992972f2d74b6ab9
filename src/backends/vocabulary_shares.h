// How log-probabilities within shares of the vocabulary become those within all of it. The sampler
// and the trainer both round this way.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace treadle {

// The share, as even_share cuts them, that holds the token.
inline int64_t share_holding(int64_t id, int64_t vocab, int64_t shares) {
  return ((id + 1) * shares - 1) / vocab;
}

// Of a row whose shares' log-sum-exps lie `stride` apart. With one share it is that one's.
template <typename T>
T join_log_sum_exps(const T* lse, int64_t shares, int64_t stride) {
  T peak = lse[0];
  for (int64_t share = 1; share < shares; ++share) peak = std::max(peak, lse[share * stride]);
  double sum = 0;
  for (int64_t share = 0; share < shares; ++share)
    sum += std::exp(double{lse[share * stride]} - peak);
  return static_cast<T>(peak + std::log(sum));
}

template <typename T>
T joined_logprob(T within_share, T share_lse, T lse) {
  return within_share + (share_lse - lse);
}

}  // namespace treadle
