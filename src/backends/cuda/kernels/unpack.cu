// 4-bit weights into their values, in one pass.
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/values.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kRun = 32, kRunBytes = kRun / 2;

DEVICE float scale_of(const uint8_t* block, int bytes) {
  if (bytes == 1) return __uint_as_float(uint32_t{*block} << 23);
  uint32_t bits = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) bits |= uint32_t{block[i]} << 8 * i;
  return __uint_as_float(bits);
}

template <int V>
__global__ void unpack_kernel(Unpack a, PackGrid place) {
  if (!place.is_inside()) return;
  const int column = place.column();
  const uint8_t* const block = a.data + place.row() * (a.scale_bytes + a.size / 2);
  const uint8_t* const codes =
      block + (a.scale_bytes + column / kRun * kRunBytes + column % kRunBytes);
  const int shift = column % kRun < kRunBytes ? 0 : 4;
  const float scale = scale_of(block, a.scale_bytes);
  Pack<V> values;
#pragma unroll
  for (int i = 0; i < V; ++i) values[i] = a.values[codes[i] >> shift & 15] * scale;
  store(a.y + (place.row() * a.size + column), values);
}

}  // namespace

void unpack(Queue& queue, const Unpack& a) {
  const bool is_wide = are_aligned(a.y);
  const PackGrid place(a.blocks, a.size, is_wide ? kVector : 1);
  launch(queue, place.grid(), is_wide ? unpack_kernel<kVector> : unpack_kernel<1>, a, place);
}

}  // namespace treadle::cuda::TREADLE_TARGET
