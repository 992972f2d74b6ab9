// Rotary embedding, which can write straight into the cache.
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/values.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

// They travel as an argument, which a captured launch keeps.
struct Frequencies {
  static constexpr int kMax = 512;
  float at[kMax];
};

__global__ void rope_table_kernel(RopeTable a, PackGrid place,
                                  const __grid_constant__ Frequencies frequencies) {
  if (!place.is_inside()) return;
  const int64_t row = place.row();
  const double angle = static_cast<float>(a.positions[row]) * frequencies.at[place.column()];
  const Out cosine = a.table + (row * 2 * a.frequencies + place.column());
  store_one(cosine, static_cast<float>(cos(angle) * a.scale));
  store_one(cosine + a.frequencies, static_cast<float>(sin(angle) * a.scale));
}

template <int V>
__global__ void rope_kernel(Rope a, PackGrid place) {
  if (!place.is_inside()) return;
  const int64_t row = place.row(), target = a.slots ? a.slots[row] : row;
  if (target < 0) return;
  const int width = a.heads * a.head_dim, half = a.table_width / 2;
  const int channel = place.column() % a.head_dim - a.offset;
  const In x = a.x + (row * width + place.column()), table = a.table + row * a.table_width;
  const float direction = a.inverse ? -1 : 1;
  Pack<V> y = load<V>(x);

  if (channel >= 0 && channel < a.table_width) {
    if (V > 1 && a.interleaved) {  // The pairs lie within the pack.
      constexpr int kPairs = (V + 1) / 2;
      const Pack<kPairs> cosine = load<kPairs>(table + channel / 2);
      const Pack<kPairs> sine = load<kPairs>(table + (half + channel / 2));
#pragma unroll
      for (int i = 0; i < V / 2; ++i) {
        const float first = y[2 * i], second = y[2 * i + 1];
        y[2 * i] = first * cosine[i] - second * sine[i] * direction;
        y[2 * i + 1] = second * cosine[i] + first * sine[i] * direction;
      }
    } else {
      const bool is_first = a.interleaved ? channel % 2 == 0 : channel < half;
      const int pair = a.interleaved ? channel / 2 : is_first ? channel : channel - half;
      const int distance = a.interleaved ? 1 : half;
      const Pack<V> partner = load<V>(x + (is_first ? distance : -distance));
      const Pack<V> cosine = load<V>(table + pair), sine = load<V>(table + (half + pair));
      const float sign = is_first ? -direction : direction;
#pragma unroll
      for (int i = 0; i < V; ++i) y[i] = y[i] * cosine[i] + partner[i] * sine[i] * sign;
    }
  }
  store(a.y + (target * width + place.column()), y);
}

}  // namespace

bool rope_table(Queue& queue, const RopeTable& a) {
  if (a.frequencies > Frequencies::kMax) return false;
  Frequencies frequencies{};
  for (int i = 0; i < a.frequencies; ++i) frequencies.at[i] = a.host_frequencies[i];
  const PackGrid place(a.rows, a.frequencies, 1);
  launch(queue, place.grid(), rope_table_kernel, a, place, frequencies);
  return true;
}

void rope(Queue& queue, const Rope& a) {
  const bool is_wide = a.head_dim % kVector == 0 && a.offset % kVector == 0 &&
                       a.table_width % (2 * kVector) == 0 && are_aligned(a.x, a.table, a.y);
  const PackGrid place(a.rows, a.heads * a.head_dim, is_wide ? kVector : 1);
  launch(queue, place.grid(), is_wide ? rope_kernel<kVector> : rope_kernel<1>, a, place);
}

}  // namespace treadle::cuda::TREADLE_TARGET
