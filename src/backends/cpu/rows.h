#pragma once

#include <algorithm>

#include "backends/cpu/pointers.h"

namespace treadle::tuned {

// y[i] = table[ids[i]], widened if it is bf16. The id -1 gives zeros.
inline void copy_rows(const Tensor& table, const Tensor& ids, float* y) {
  const int64_t width = table.size(1), count = ids.numel();
  const int32_t* const id = ints(ids);
  const auto copy_from = [&](const auto* rows) {
#pragma omp parallel for if (is_worth_threads(count * width))
    for (int64_t i = 0; i < count; ++i) {
      if (id[i] < 0) {
        std::fill_n(y + i * width, width, 0);
      } else {
        std::copy_n(rows + id[i] * width, width, y + i * width);
      }
    }
  };
  if (table.scalar_type() == at::kBFloat16) return copy_from(table.data_ptr<at::BFloat16>());
  copy_from(floats(table));
}

}  // namespace treadle::tuned
