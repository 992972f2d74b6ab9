#pragma once

#include <algorithm>

#include "backends/backend.h"

namespace treadle {

// Some rows of the head, with the targets that lie in them.
struct HeadChunk {
  int64_t first_row = 0;
  int64_t rows = 0;
  int64_t first_target = 0;
  int64_t targets = 0;

  Tensor rows_of(const Tensor& x) const { return x.narrow(0, first_row, rows); }
  Tensor targets_of(const Tensor& x) const { return x.narrow(0, first_target, targets); }
  bool is_in(const Tensor& kept) const { return first_row + rows <= kept.size(0); }
};

// Fills in a LogProbHead's `best` for the rows from `first_row` on, if that is wanted.
inline void note_best(const KernelCall& c, int64_t first_row, const Tensor& logits) {
  if (!c.out[3].wanted) return;
  const auto [largest, ids] = logits.max(1);
  const Tensor best = c.output(3).narrow(0, first_row, logits.size(0));
  best.select(1, 0).copy_(largest);
  best.select(1, 1).copy_(ids);
}

inline std::vector<HeadChunk> head_chunks(int64_t rows, int64_t chunk_rows,
                                          const Tensor& target_rows) {
  const Tensor host_rows = to_host(target_rows);
  const std::span<int32_t> row_of = elements<int32_t>(host_rows);
  std::vector<HeadChunk> chunks;
  int64_t first_target = 0;
  for (int64_t first = 0; first < rows; first += chunk_rows) {
    const int64_t end = std::min(rows, first + chunk_rows);
    const int64_t end_target = std::ranges::lower_bound(row_of, end) - row_of.begin();
    chunks.push_back({first, end - first, first_target, end_target - first_target});
    first_target = end_target;
  }
  return chunks;
}

}  // namespace treadle
