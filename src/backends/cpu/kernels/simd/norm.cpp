// RMS norm and layer norm.
#include <algorithm>
#include <cmath>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN
namespace {

// A row is normalised as (x - mean) * scale.
struct Moments {
  float mean;
  float scale;
};

float mean_of_lanes(Vec sum, int64_t width) {
  return sum_of_lanes(sum) / static_cast<float>(width);
}

Moments moments_of(const float* x, const NormShape& shape) {
  float mean = 0;
  if (shape.centered) {
    Vec sum = {};
    for_each_vector(0, shape.width, [&](int64_t i, auto count) { sum += load(x + i, count); });
    mean = mean_of_lanes(sum, shape.width);
  }
  Vec squares = {};
  for_each_vector(0, shape.width, [&](int64_t i, auto count) {
    const Vec deviation = first_lanes(load(x + i, count) - mean, count);
    squares = fma(deviation, deviation, squares);
  });
  return {mean, 1 / std::sqrt(mean_of_lanes(squares, shape.width) + shape.eps)};
}

// With n the normalised row and g = dy * weight: dx = (g - mean(g) - n * mean(g * n)) * scale.
void row_input_grad(const float* dy, const float* x, const float* weight, const NormShape& shape,
                    Moments m, float* dx) {
  Vec sum = {}, dot = {};
  for_each_vector(0, shape.width, [&](int64_t i, auto count) {
    const Vec g = load(dy + i, count) * load(weight + i, count);
    sum += g;
    dot = fma(g, (load(x + i, count) - m.mean) * m.scale, dot);
  });
  const float shift = shape.centered ? mean_of_lanes(sum, shape.width) : 0;
  const float along = mean_of_lanes(dot, shape.width);
  for_each_vector(0, shape.width, [=](int64_t i, auto count) {
    const Vec g = load(dy + i, count) * load(weight + i, count);
    const Vec normalised = (load(x + i, count) - m.mean) * m.scale;
    store(dx + i, (g - shift - normalised * along) * m.scale, count);
  });
}

void add_row_weight_grad(const float* dy, const float* x, int64_t width, Moments m, float* sums) {
  for_each_vector(0, width, [=](int64_t i, auto count) {
    const Vec normalised = (load(x + i, count) - m.mean) * m.scale;
    store(sums + i, fma(load(dy + i, count), normalised, load(sums + i, count)), count);
  });
}

}  // namespace

void norm(const float* x, const float* weight, const float* bias, const NormShape& shape,
          float* y) {
  const int64_t width = shape.width;
  parallel_for(shape.rows, 12 * shape.rows * width / kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* const from = x + row * width;
      float* const to = y + row * width;
      const Moments m = moments_of(from, shape);
      for_each_vector(0, width, [=](int64_t i, auto count) {
        const Vec scaled = (load(from + i, count) - m.mean) * m.scale * load(weight + i, count);
        store(to + i, bias == nullptr ? scaled : scaled + load(bias + i, count), count);
      });
    }
  });
}

void norm_grad(const float* dy, const float* x, const float* weight, const NormShape& shape,
               float* dx, float* dweight) {
  constexpr int64_t kMaxParts = 128, kMinPartRows = 32;
  const int64_t width = shape.width;
  const int64_t parts = std::min(ceil_div(shape.rows, kMinPartRows), kMaxParts);
  thread_local Scratch scratch;
  float* const partial_sums = scratch.reserve(parts * width);
  parallel_tasks(parts, 30 * shape.rows * width / kLanes, [&](int64_t part) {
    float* const sums = partial_sums + part * width;
    std::fill_n(sums, width, 0.0f);
    const int64_t end = part_begin(shape.rows, parts, part + 1);
    for (int64_t row = part_begin(shape.rows, parts, part); row < end; ++row) {
      const int64_t at = row * width;
      const Moments m = moments_of(x + at, shape);
      if (dx != nullptr) row_input_grad(dy + at, x + at, weight, shape, m, dx + at);
      if (dweight != nullptr) add_row_weight_grad(dy + at, x + at, width, m, sums);
    }
  });
  if (dweight != nullptr) column_sum(partial_sums, parts, width, dweight);
}

TREADLE_SET_END
