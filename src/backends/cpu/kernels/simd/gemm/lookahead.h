#pragma once

#include <algorithm>
#include <cstdint>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/vec.h"
#include "graph/type.h"

TREADLE_SET_BEGIN

// Fetches a rectangle of a matrix into cache a few lines at a time. Its rows are too short and too
// far apart for the processor to foresee.
class Lookahead {
 public:
  // `steps` calls to step() cover it.
  Lookahead(const void* matrix, DType dtype, int64_t stride, Span rows, Span columns, int64_t steps)
      : stride_(byte_size(dtype, stride)),
        row_(address_of(matrix) + rows.begin * stride_ + byte_size(dtype, columns.begin)),
        row_lines_(ceil_div(byte_size(dtype, columns.length), kLineBytes) + is_packed(dtype)),
        lines_left_(rows.length * row_lines_),
        lines_per_step_(ceil_div(lines_left_, steps)) {}

  void step() {
    const int64_t lines = std::min(lines_per_step_, lines_left_);
    lines_left_ -= lines;
    for (int64_t i = 0; i < lines; ++i) {
      prefetch(row_ + line_ * kLineBytes);
      if (++line_ == row_lines_) {
        line_ = 0;
        row_ += stride_;
      }
    }
  }

 private:
  int64_t stride_;
  uintptr_t row_;
  int64_t row_lines_, lines_left_, lines_per_step_, line_ = 0;
};

TREADLE_SET_END
