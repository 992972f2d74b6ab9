// Rotary position embedding.
#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN
namespace {

// x and y point at the first channel that turns, in the first head of a row.
void turn_halves(const float* x, const float* table, const RopeShape& shape, float sign, float* y) {
  const int64_t half = shape.width / 2, dim = shape.head_dim, end = shape.heads * dim;
  for_each_vector(0, half, [=](int64_t i, auto count) {
    const Vec cosines = load(table + i, count), sines = load(table + half + i, count) * sign;
    for (int64_t at = i; at < end; at += dim) {
      const Vec first = load(x + at, count), second = load(x + at + half, count);
      store(y + at, first * cosines - second * sines, count);
      store(y + at + half, second * cosines + first * sines, count);
    }
  });
}

void turn_neighbours(const float* x, const float* table, const RopeShape& shape, float sign,
                     float* y) {
  const int64_t half = shape.width / 2, dim = shape.head_dim, end = shape.heads * dim;
  thread_local Scratch scratch;
  float* const own_factors = scratch.reserve(2 * shape.width);
  float* const partner_factors = own_factors + shape.width;
  for (int64_t j = 0; j < half; ++j) {
    own_factors[2 * j] = own_factors[2 * j + 1] = table[j];
    partner_factors[2 * j] = -sign * table[half + j];
    partner_factors[2 * j + 1] = sign * table[half + j];
  }
  for_each_vector(0, shape.width, [=](int64_t i, auto count) {
    const Vec own = load(own_factors + i, count), partner = load(partner_factors + i, count);
    for (int64_t at = i; at < end; at += dim) {
      const Vec v = load(x + at, count);
      store(y + at, v * own + swap_lanes<1>(v) * partner, count);
    }
  });
}

}  // namespace

void rope(const float* x, const float* table, int64_t rows, const RopeShape& shape, bool inverse,
          float* y) {
  const int64_t width = shape.heads * shape.head_dim;
  const auto turn = shape.interleaved ? turn_neighbours : turn_halves;
  parallel_for(rows, 6 * rows * width / kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (shape.width < shape.head_dim) std::copy_n(x + row * width, width, y + row * width);
      const int64_t at = row * width + shape.offset;
      turn(x + at, table + row * shape.width, shape, inverse ? -1.0f : 1.0f, y + at);
    }
  });
}

TREADLE_SET_END
