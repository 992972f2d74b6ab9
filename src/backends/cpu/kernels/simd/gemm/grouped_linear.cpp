// The experts' GEMMs: a plain GEMM for each group of rows.
#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/gemm/strided_linear.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

// Calls body(group, first row, rows) for each group that has rows. One too large to balance against
// the others has all threads to itself; the rest take one thread each, the largest first.
template <class Body>
void for_each_group(std::span<const int32_t> offsets, int64_t matrix_size, const Body& body) {
  const auto rows = [&](int64_t group) { return offsets[group + 1] - offsets[group]; };
  const auto cost = [&](int64_t group) { return ceil_div(rows(group), kLanes) * matrix_size; };
  std::vector<int64_t> groups;
  int64_t cost_left = 0;
  for (int64_t group = 0; group + 1 < std::ssize(offsets); ++group) {
    if (rows(group) > 0) groups.push_back(group);
    cost_left += cost(group);
  }
  std::sort(groups.begin(), groups.end(), [&](int64_t a, int64_t b) { return rows(a) > rows(b); });

  const auto run = [&](int64_t i) { body(groups[i], offsets[groups[i]], rows(groups[i])); };
  int64_t done = 0;
  for (; done < std::ssize(groups); ++done) {
    const int64_t own = cost(groups[done]), threads = threads_for(own);
    if (threads == 1 || 2 * threads * own <= cost_left) break;
    run(done);
    cost_left -= own;
  }
  parallel_tasks(std::ssize(groups) - done, cost_left, [&](int64_t i) { run(done + i); });
}

}  // namespace

void grouped_linear(const float* x, std::span<const int32_t> offsets, const Matrix& w, float* y) {
  for_each_group(offsets, w.rows * w.columns, [&](int64_t group, int64_t first, int64_t rows) {
    linear(x + first * w.columns, rows, row_block(w, group * w.rows, w.rows), nullptr,
           y + first * w.rows);
  });
}

void grouped_linear_input_grad(const float* dy, std::span<const int32_t> offsets, const Matrix& w,
                               float* dx) {
  for_each_group(offsets, w.rows * w.columns, [&](int64_t group, int64_t first, int64_t rows) {
    linear_input_grad(dy + first * w.rows, rows, row_block(w, group * w.rows, w.rows), nullptr,
                      dx + first * w.columns);
  });
}

void grouped_linear_weight_grad(const float* dy, const float* x, std::span<const int32_t> offsets,
                                int64_t out, int64_t in, float* dw) {
  for_each_group(offsets, out * in, [&](int64_t group, int64_t first, int64_t rows) {
    linear_weight_grad(dy + first * out, x + first * in, rows, out, in, dw + group * out * in);
  });
}

TREADLE_SET_END
