// Activations, gated or not, and their gradients.
#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kCostPerVector = 40;

struct Point {
  Vec value;
  Vec slope;
};

// The forward pass leaves it to the compiler to drop the slope.
template <Activation kFunction>
[[gnu::always_inline]] inline Point evaluate(Vec x) {
  if constexpr (kFunction == Activation::silu) {
    const Vec s = sigmoid(x);
    return {x * s, s * (1 + x * (1 - s))};
  } else if constexpr (kFunction == Activation::gelu) {
    constexpr float kInverseRootTwoPi = 0.398942280f;
    const Vec bell = exp(-0.5f * x * x), cdf = normal_cdf(x, bell);
    return {x * cdf, cdf + x * bell * kInverseRootTwoPi};
  } else if constexpr (kFunction == Activation::gelu_tanh) {
    // (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    const Vec square = x * x, s = sigmoid(x * (kLinear + kCubic * square));
    return {x * s, s * (1 + x * (1 - s) * (kLinear + 3 * kCubic * square))};
  } else if constexpr (kFunction == Activation::sigmoid) {
    const Vec s = sigmoid(x);
    return {s, s * (1 - s)};
  } else {
    return {max(Vec{}, x), x > 0 ? broadcast(1) : Vec{}};
  }
}

template <Activation kFunction>
void forward(const float* x, const float* up, int64_t n, float* y) {
  parallel_for(n, n / kLanes * kCostPerVector, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      const Vec value = evaluate<kFunction>(load(x + i, count)).value;
      store(y + i, up == nullptr ? value : value * load(up + i, count), count);
    });
  });
}

template <Activation kFunction>
void backward(const float* dy, const float* x, const float* up, int64_t n, float* dx, float* dup) {
  parallel_for(n, n / kLanes * kCostPerVector, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      const Point point = evaluate<kFunction>(load(x + i, count));
      Vec grad = load(dy + i, count);
      if (up != nullptr) {
        store(dup + i, grad * point.value, count);
        grad *= load(up + i, count);
      }
      store(dx + i, grad * point.slope, count);
    });
  });
}

template <int kFirst>
constexpr int every_other(int lane) {
  return 2 * lane + kFirst;
}
template <int kFirst>
constexpr int in_turn(int lane) {
  return kFirst + lane / 2 + lane % 2 * static_cast<int>(kLanes);
}

// `count` pairs of a gate and the other factor, before and after they are cut.
struct Pairs {
  Vec gate, up, cut_gate, cut_up, opened;

  [[gnu::always_inline]] Pairs(Swiglu f, const float* x, int64_t count) {
    const int64_t low = std::min(2 * count, kLanes);
    const Vec first = load(x, low), second = load(x + low, 2 * count - low);
    gate = shuffle<every_other<0>>(first, second, kEachLane);
    up = shuffle<every_other<1>>(first, second, kEachLane);
    cut_gate = min(broadcast(f.limit), gate);
    cut_up = min(broadcast(f.limit), max(broadcast(-f.limit), up)) + 1;
    opened = sigmoid(cut_gate * f.alpha);
  }
};

}  // namespace

void clamped_swiglu(Swiglu f, const float* x, int64_t n, float* y) {
  parallel_for(n, n / kLanes * kCostPerVector, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      const Pairs p(f, x + 2 * i, count);
      store(y + i, p.cut_up * p.cut_gate * p.opened, count);
    });
  });
}

void clamped_swiglu_grad(Swiglu f, const float* dy, const float* x, int64_t n, float* dx) {
  parallel_for(n, n / kLanes * kCostPerVector, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      const Pairs p(f, x + 2 * i, count);
      const Vec grad = load(dy + i, count) * p.opened;
      const Vec dgate =
          p.gate > f.limit ? Vec{} : grad * p.cut_up * (1 + f.alpha * p.cut_gate * (1 - p.opened));
      const Vec dup = max(p.up, -p.up) > f.limit ? Vec{} : grad * p.cut_gate;
      const int64_t low = std::min<int64_t>(2 * count, kLanes);
      store(dx + 2 * i, shuffle<in_turn<0>>(dgate, dup, kEachLane), low);
      store(dx + 2 * i + low, shuffle<in_turn<kLanes / 2>>(dgate, dup, kEachLane), 2 * count - low);
    });
  });
}

void soft_cap(const float* x, int64_t n, float cap, float* y) {
  parallel_for(n, n / kLanes * kCostPerVector, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      store(y + i, cap * tanh(load(x + i, count) / cap), count);
    });
  });
}

void soft_cap_grad(const float* y, int64_t n, float cap, float* grad) {
  parallel_for(n, n / kLanes * kCostPerVector, [=](int64_t begin, int64_t end) {
    for_each_vector(begin, end, [=](int64_t i, auto count) {
      const Vec t = load(y + i, count) / cap;
      store(grad + i, load(grad + i, count) * (1 - t * t), count);
    });
  });
}

void activation(Activation f, const float* x, const float* up, int64_t n, float* y) {
  switch (f) {
    case Activation::silu: return forward<Activation::silu>(x, up, n, y);
    case Activation::gelu: return forward<Activation::gelu>(x, up, n, y);
    case Activation::gelu_tanh: return forward<Activation::gelu_tanh>(x, up, n, y);
    case Activation::relu: return forward<Activation::relu>(x, up, n, y);
    case Activation::sigmoid: return forward<Activation::sigmoid>(x, up, n, y);
  }
}

void activation_grad(Activation f, const float* dy, const float* x, const float* up, int64_t n,
                     float* dx, float* dup) {
  switch (f) {
    case Activation::silu: return backward<Activation::silu>(dy, x, up, n, dx, dup);
    case Activation::gelu: return backward<Activation::gelu>(dy, x, up, n, dx, dup);
    case Activation::gelu_tanh: return backward<Activation::gelu_tanh>(dy, x, up, n, dx, dup);
    case Activation::relu: return backward<Activation::relu>(dy, x, up, n, dx, dup);
    case Activation::sigmoid: return backward<Activation::sigmoid>(dy, x, up, n, dx, dup);
  }
}

TREADLE_SET_END
