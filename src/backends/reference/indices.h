// Indices and views that several kernels in ATen need.
#pragma once

#include "backends/key_table.h"
#include "ops/latent_attention.h"

namespace treadle {

// For each row, the columns of its `k` largest values, ascending. Ties go to the lower column,
// which ATen's topk does not promise.
inline Tensor best_columns(const Tensor& x, int64_t k) {
  const Tensor ranked = x.argsort(/*stable=*/true, 1, /*descending=*/true);
  return std::get<0>(ranked.slice(1, 0, k).sort(1));
}

// The rows of a segment's keys, in order of position.
inline Tensor key_rows_of(const AttentionSegment& segment, Device device) {
  std::vector<int32_t> rows;
  for (RowRange range : segment.keys) append_rows(rows, range);
  return to_device(to_tensor(rows).to(at::kLong), device);
}

// [queries, keys]: true where a key comes after the query, the first of which is at `position`.
inline Tensor future_keys(int64_t position, int64_t queries, int64_t keys, Device device) {
  return at::arange(keys, device) > at::arange(position, position + queries, device).unsqueeze(1);
}

// From [T, H * D] to [H, T, D], and back.
inline Tensor by_head(const Tensor& x, int64_t heads) {
  return x.unflatten(1, {heads, x.size(1) / heads}).transpose(0, 1);
}
inline Tensor by_token(const Tensor& x) { return x.transpose(0, 1).flatten(1); }

// The columns of ops::Sample's rules.
struct SamplingRules {
  Tensor temperature, top_k, top_p, min_p;

  explicit SamplingRules(const Tensor& rules)
      : temperature(rules.narrow(1, 0, 1)),
        top_k(rules.narrow(1, 1, 1)),
        top_p(rules.narrow(1, 2, 1)),
        min_p(rules.narrow(1, 3, 1)) {}

  // Of probabilities in descending order, zeroes those that the rules cut off.
  Tensor cut(const Tensor& ranked) const {
    const Tensor places = at::arange(ranked.size(1), top_k.options());
    const Tensor kept = ranked.masked_fill((top_k > 0) & (places >= top_k), 0);
    const Tensor running = kept.cumsum(1, at::kDouble);
    const Tensor is_tail = (top_p < 1) & (running - kept >= top_p * running.narrow(1, -1, 1));
    return kept.masked_fill(is_tail | (kept < min_p * kept.narrow(1, 0, 1)), 0);
  }
};

// 0 is no cap.
inline Tensor soft_capped(const Tensor& logits, double cap) {
  return cap == 0 ? logits : (logits / cap).tanh() * cap;
}
inline Tensor soft_cap_slope(const Tensor& capped, double cap) {
  return 1 - (capped / cap).square();
}

// [H, rows, C]
inline Tensor blocks_of(const ops::HeadBlocksBase& op, const Tensor& w) {
  return w.unflatten(0, {op.heads, -1}).narrow(1, op.first_row, op.rows);
}

}  // namespace treadle
