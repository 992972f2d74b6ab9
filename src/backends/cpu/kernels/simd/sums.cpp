// Sums of tensors, of rows and of squares.
#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN
namespace {

double serial_sum_of_squares(const float* x, int64_t n) {
  // Lane by lane, which the compiler vectorises: a vector of doubles would span two registers.
  constexpr int64_t kChains = 2 * kLanes;
  double sums[kChains] = {};
  int64_t i = 0;
  for (; i + kChains <= n; i += kChains) {
    for (int64_t j = 0; j < kChains; ++j) sums[j] += double{x[i + j]} * x[i + j];
  }
  for (; i < n; ++i) sums[0] += double{x[i]} * x[i];
  return std::accumulate(sums, sums + kChains, 0.0);
}

}  // namespace

void add(const float* a, const float* b, int64_t n, float* y) {
  parallel_for(n, 4 * n / kLanes, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      store(y + i, load(a + i, count) + load(b + i, count), count);
    });
  });
}

void column_sum(const float* x, int64_t m, int64_t width, float* sums) {
  constexpr int64_t kRowsAtOnce = 16;
  parallel_for(width, 2 * m * width / kLanes, [=](int64_t begin, int64_t end) {
    for (int64_t first = 0; first < m; first += kRowsAtOnce) {
      const int64_t last = std::min(first + kRowsAtOnce, m);
      for_each_vector(begin, end, [=](int64_t i, auto count) {
        Vec sum = {};
        for (int64_t row = first; row < last; ++row) sum += load(x + row * width + i, count);
        store(sums + i, load(sums + i, count) + sum, count);
      });
    }
  });
}

double sum_of_squares(const float* x, int64_t n) {
  constexpr int64_t kMaxParts = 256, kMinPartSize = 16384;
  const int64_t parts = std::min(ceil_div(n, kMinPartSize), kMaxParts);
  double sums[kMaxParts] = {};
  parallel_tasks(parts, 6 * n / kLanes, [&](int64_t part) {
    const int64_t begin = part_begin(n, parts, part);
    sums[part] = serial_sum_of_squares(x + begin, part_begin(n, parts, part + 1) - begin);
  });
  return std::accumulate(sums, sums + parts, 0.0);
}

TREADLE_SET_END
