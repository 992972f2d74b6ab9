#pragma once

#include <algorithm>

#include "backends/device.h"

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
