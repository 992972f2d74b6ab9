#include "checkpoint/stochastic_rounding.h"

#include <ATen/Parallel.h>

#include <cmath>

#include "base/random.h"

namespace treadle {
namespace {

template <typename Narrow>
Narrow round_one(float x, double uniform) {
  const Narrow nearest(x);
  const float low = nearest;
  if (low == x || !std::isfinite(low)) return nearest;
  // With a sign and a magnitude, neighbours differ by 1 in their bits.
  const Narrow other(static_cast<uint16_t>(nearest.x + (std::abs(x) > std::abs(low) ? 1 : -1)),
                     Narrow::from_bits());
  return uniform < (x - low) / (static_cast<float>(other) - low) ? other : nearest;
}

template <typename Narrow>
void round_all(std::span<const float> x, std::span<Narrow> rounded, uint64_t seed) {
  at::parallel_for(0, std::ssize(x), int64_t{1} << 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      rounded[i] = round_one<Narrow>(x[i], uniform_for({seed, static_cast<uint64_t>(i)}));
    }
  });
}

}  // namespace

Tensor round_stochastically(const Tensor& x, at::ScalarType dtype, std::string_view key) {
  uint64_t seed = 0;
  for (char c : key) seed = mix(seed ^ static_cast<unsigned char>(c));
  const Tensor wide = x.contiguous(), rounded = at::empty(x.sizes(), dtype);
  if (dtype == at::kHalf) {
    round_all(elements<float>(wide), elements<at::Half>(rounded), seed);
  } else {
    round_all(elements<float>(wide), elements<at::BFloat16>(rounded), seed);
  }
  return rounded;
}

}  // namespace treadle
