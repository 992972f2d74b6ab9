// AdamW in one pass over memory, and the sum of squares for the gradient's norm. Each takes whole
// packs where the arrays are aligned, and the rest one by one.
#include "backends/cuda/kernels/reductions.cuh"
#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kThreads = 256;

struct AdamWFactors {
  float grad_scale, gain1, beta2, gain2, root_correction, eps, decay, step_size;
};

template <int V>
__global__ void adamw_kernel(AdamW a, AdamWFactors f, int64_t begin, int64_t end) {
  const int64_t index = begin + (int64_t{blockIdx.x} * kThreads + thread_index()) * V;
  if (index >= end) return;
  const Pack<V> grad = load<V>({a.grad + index});
  Pack<V> weight = load<V>({a.master + index}), mean = load<V>({a.exp_avg + index});
  Pack<V> square = load<V>({a.exp_avg_sq + index});
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const float g = grad[i] * f.grad_scale;
    mean[i] += f.gain1 * (g - mean[i]);
    square[i] = square[i] * f.beta2 + f.gain2 * g * g;
    const float denominator = sqrtf(square[i]) / f.root_correction + f.eps;
    weight[i] = weight[i] * f.decay - f.step_size * mean[i] / denominator;
  }
  store({a.master + index}, weight);
  store({a.grad + index}, Pack<V>{});
  store({a.exp_avg + index}, mean);
  store({a.exp_avg_sq + index}, square);
  if (a.copy.data) store(a.copy + index, weight);
}

// The first `packed` elements go in packs.
__global__ void squares_kernel(const float* x, int64_t packed, int64_t count, double* parts) {
  const int64_t own = int64_t{blockIdx.x} * kThreads + thread_index();
  const int64_t threads = int64_t{gridDim.x} * kThreads;
  double sum = 0;
  for (int64_t index = own * kVector; index < packed; index += threads * kVector) {
    const Pack<kVector> values = load<kVector>({x + index});
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum += double{values[i]} * values[i];
  }
  for (int64_t index = packed + own; index < count; index += threads) {
    sum += double{x[index]} * x[index];
  }
  sum = block_reduce(sum, Sum(), *shared_memory<Exchange>());
  if (thread_index() == 0) parts[blockIdx.x] = sum;
}

__global__ void add_parts_kernel(const double* parts, int64_t count, double* total) {
  double sum = 0;
  for (int64_t i = thread_index(); i < count; i += kThreads) sum += parts[i];
  sum = block_reduce(sum, Sum(), *shared_memory<Exchange>());
  if (thread_index() == 0) *total += sum;
}

}  // namespace

void adamw(Queue& queue, const AdamW& a) {
  const auto updates = static_cast<double>(a.step);
  const AdamWFactors factors{static_cast<float>(a.grad_scale),
                             static_cast<float>(1 - a.beta1),
                             static_cast<float>(a.beta2),
                             static_cast<float>(1 - a.beta2),
                             static_cast<float>(sqrt(1 - pow(a.beta2, updates))),
                             static_cast<float>(a.eps),
                             static_cast<float>(1 - a.lr * a.weight_decay),
                             static_cast<float>(a.lr / (1 - pow(a.beta1, updates)))};
  const bool is_wide =
      are_aligned(In{a.master}, In{a.grad}, In{a.exp_avg}, In{a.exp_avg_sq}, a.copy);
  const int64_t packed = is_wide ? a.count / kVector * kVector : 0;
  launch(queue, {ceil_div(packed, kThreads * kVector), 1, kThreads}, adamw_kernel<kVector>, a,
         factors, int64_t{0}, packed);
  launch(queue, {ceil_div(a.count - packed, kThreads), 1, kThreads}, adamw_kernel<1>, a, factors,
         packed, a.count);
}

void add_squares(Queue& queue, const float* x, int64_t count, double* total) {
  if (count == 0) return;
  const int64_t blocks =
      lesser(ceil_div(count, kThreads * kVector), 2 * queue.limits.blocks_to_fill());
  auto* const parts = static_cast<double*>(queue.scratch(blocks * int64_t{sizeof(double)}));
  launch(queue, {blocks, 1, kThreads, sizeof(Exchange)}, squares_kernel, x,
         are_aligned(In{x}) ? count / kVector * kVector : int64_t{0}, count, parts);
  launch(queue, {1, 1, kThreads, sizeof(Exchange)}, add_parts_kernel,
         static_cast<const double*>(parts), blocks, total);
}

}  // namespace treadle::cuda::TREADLE_TARGET
