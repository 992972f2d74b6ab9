// The optimizer's update, in one pass over memory.
#include <cmath>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

void adamw(const AdamWStep& step, int64_t n, float* weight, float* grad, float* exp_avg,
           float* exp_avg_sq, uint16_t* rounded) {
  const auto updates = static_cast<double>(step.step);
  const auto decay = static_cast<float>(1 - step.lr * step.weight_decay);
  const auto step_size = static_cast<float>(step.lr / (1 - std::pow(step.beta1, updates)));
  const auto root_correction = static_cast<float>(std::sqrt(1 - std::pow(step.beta2, updates)));
  const auto gain1 = static_cast<float>(1 - step.beta1), gain2 = static_cast<float>(1 - step.beta2);
  const auto beta2 = static_cast<float>(step.beta2), eps = static_cast<float>(step.eps);
  const auto grad_scale = static_cast<float>(step.grad_scale);

  parallel_for(n, 40 * n / kLanes, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      const Vec g = load(grad + i, count) * grad_scale, old_mean = load(exp_avg + i, count);
      const Vec mean = fma(broadcast(gain1), g - old_mean, old_mean);
      const Vec square = fma(gain2 * g, g, load(exp_avg_sq + i, count) * beta2);
      const Vec denominator = sqrt(square) / root_correction + eps;
      const Vec updated = load(weight + i, count) * decay - step_size * mean / denominator;
      store(weight + i, updated, count);
      store(grad + i, Vec{}, count);
      store(exp_avg + i, mean, count);
      store(exp_avg_sq + i, square, count);
      if (rounded != nullptr) store(rounded + i, updated, count);
    });
  });
}

TREADLE_SET_END
