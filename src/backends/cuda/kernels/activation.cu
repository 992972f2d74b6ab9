// f(x) * up and its gradients, each in one pass.
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/values.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

// Every nonlinearity is f(x) = x * gate(x).
template <int V>
struct Gates {
  Pack<V> value, slope;
};

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp(-x)); }

template <int V>
DEVICE Gates<V> gates_of(Nonlinearity f, const Pack<V>& x) {
  constexpr float kRootHalf = 0.70710678F, kDensityAtZero = 0.39894228F;
  constexpr float kRootEightOverPi = 1.59576912F, kCubic = 0.044715F;
  Gates<V> g;
  if (f == Nonlinearity::silu) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      g.value[i] = sigmoid(x[i]);
      g.slope[i] = g.value[i] * (1 - g.value[i]);
    }
  } else if (f == Nonlinearity::gelu) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      g.value[i] = 0.5F * (1 + erff(x[i] * kRootHalf));
      g.slope[i] = kDensityAtZero * fast_exp(-0.5F * x[i] * x[i]);
    }
  } else if (f == Nonlinearity::gelu_tanh) {  // (1 + tanh u) / 2 is sigmoid 2u.
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const float cubic = kCubic * x[i] * x[i];
      g.value[i] = sigmoid(kRootEightOverPi * x[i] * (1 + cubic));
      g.slope[i] = g.value[i] * (1 - g.value[i]) * kRootEightOverPi * (1 + 3 * cubic);
    }
  } else {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      g.value[i] = x[i] > 0 ? 1 : 0;
      g.slope[i] = 0;
    }
  }
  return g;
}

template <int V>
DEVICE Pack<V> load_or_ones(In up, int64_t index) {
  if (up.data) return load<V>(up + index);
  Pack<V> ones;
#pragma unroll
  for (int i = 0; i < V; ++i) ones[i] = 1;
  return ones;
}

template <int V>
__global__ void activation_kernel(Activation a, PackGrid place, Out y) {
  if (!place.is_inside()) return;
  const int64_t index = place.row() * a.stride + place.column();
  Pack<V> x = load<V>(a.x + index);
  const Pack<V> up = load_or_ones<V>(a.up, index);
  const Gates<V> gates = gates_of(a.f, x);
#pragma unroll
  for (int i = 0; i < V; ++i) x[i] = x[i] * gates.value[i] * up[i];
  store(y + (place.row() * a.width + place.column()), x);
}

template <int V>
__global__ void activation_grad_kernel(Activation a, PackGrid place, In dy, Out dx, Out dup) {
  if (!place.is_inside()) return;
  const int64_t index = place.row() * a.stride + place.column();
  const Pack<V> x = load<V>(a.x + index);
  const Pack<V> slope = load<V>(dy + (place.row() * a.width + place.column()));
  const Pack<V> up = load_or_ones<V>(a.up, index);
  const Gates<V> gates = gates_of(a.f, x);
  Pack<V> for_x, for_up;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    for_x[i] = slope[i] * (gates.value[i] + x[i] * gates.slope[i]) * up[i];
    for_up[i] = slope[i] * x[i] * gates.value[i];
  }
  store(dx + index, for_x);
  if (a.up.data) store(dup + index, for_up);
}

bool has_wide_rows(const Activation& a) {
  return a.width % kVector == 0 && a.stride % kVector == 0 && are_aligned(a.x, a.up);
}

}  // namespace

void activation(Queue& queue, const Activation& a, Out y) {
  const bool is_wide = has_wide_rows(a) && are_aligned(y);
  const PackGrid place(a.rows, a.width, is_wide ? kVector : 1);
  launch(queue, place.grid(), is_wide ? activation_kernel<kVector> : activation_kernel<1>, a, place,
         y);
}

void activation_grad(Queue& queue, const Activation& a, In dy, Out dx, Out dup) {
  const bool is_wide = has_wide_rows(a) && are_aligned(dy, dx, dup);
  const PackGrid place(a.rows, a.width, is_wide ? kVector : 1);
  launch(queue, place.grid(), is_wide ? activation_grad_kernel<kVector> : activation_grad_kernel<1>,
         a, place, dy, dx, dup);
}

}  // namespace treadle::cuda::TREADLE_TARGET
