// Reading and writing fp32 or bf16, V neighbours at a time. The type is a flag and not a template
// argument: these kernels wait for memory, and a predicated load with a select costs them nothing.
#pragma once

#include "backends/cuda/kernels/target.cuh"

namespace treadle::cuda::TREADLE_TARGET {

// Where all arrays and widths allow it, a thread moves this many elements at once, and else one.
constexpr int kVector = 8;

constexpr float kInfinity = __builtin_huge_valf();
// Where a running maximum starts. It is finite, so that differences of maxima are never NaN.
constexpr float kLowest = -1e30F;

template <typename T>
EITHER T lesser(T a, T b) {
  return b < a ? b : a;
}
template <typename T>
EITHER T greater(T a, T b) {
  return a < b ? b : a;
}
template <typename T>
EITHER T ceil_div(T a, int b) {
  return (a + b - 1) / b;
}
EITHER int round_up(int a, int b) { return ceil_div(a, b) * b; }

// The least b with 2^b >= count.
EITHER int bits_for(int64_t count) {
  int bits = 0;
  while ((int64_t{1} << bits) < count) ++bits;
  return bits;
}

template <typename... Arrays>
bool are_aligned(const Arrays&... arrays) {
  return ((reinterpret_cast<uintptr_t>(arrays.data) % sizeof(Words<4>) == 0) && ...);
}

EITHER int element_bytes(bool is_bf16) { return is_bf16 ? 2 : 4; }
EITHER In operator+(In x, int64_t elements) {
  return {static_cast<const char*>(x.data) + elements * element_bytes(x.is_bf16), x.is_bf16};
}
EITHER Out operator+(Out x, int64_t elements) {
  return {static_cast<char*>(x.data) + elements * element_bytes(x.is_bf16), x.is_bf16};
}

template <int V>
struct Pack {
  float at[V];

  DEVICE float& operator[](int i) { return at[i]; }
  DEVICE float operator[](int i) const { return at[i]; }
};

DEVICE float as_stored(float x, bool is_bf16) {
  return is_bf16 ? __uint_as_float(round_to_bf16_pair(0, x)) : x;
}

DEVICE float load_one(In x) {
  return x.is_bf16 ? __uint_as_float(uint32_t{*static_cast<const uint16_t*>(x.data)} << 16)
                   : *static_cast<const float*>(x.data);
}

DEVICE void store_one(Out y, float value) {
  if (y.is_bf16) {
    *static_cast<uint16_t*>(y.data) = static_cast<uint16_t>(round_to_bf16_pair(value, 0));
  } else {
    *static_cast<float*>(y.data) = value;
  }
}

template <int V>
DEVICE Pack<V> load(In x) {
  if constexpr (V == 1) {
    return {load_one(x)};
  } else {
    constexpr int kHalf = V / 2;
    const Words<kHalf> first = read_words<kHalf>(x.data);
    Words<kHalf> second{};
    if (!x.is_bf16) second = read_words<kHalf>(static_cast<const float*>(x.data) + kHalf);
    Pack<V> values;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const uint32_t pair = first.at[i / 2], narrow = i % 2 == 0 ? pair << 16 : pair & 0xffff0000;
      const uint32_t wide = i < kHalf ? first.at[i % kHalf] : second.at[i % kHalf];
      values[i] = __uint_as_float(x.is_bf16 ? narrow : wide);
    }
    return values;
  }
}

template <int V>
DEVICE void store(Out y, const Pack<V>& values) {
  if constexpr (V == 1) {
    store_one(y, values[0]);
  } else {
    constexpr int kHalf = V / 2;
    Words<kHalf> first, second;
#pragma unroll
    for (int i = 0; i < kHalf; ++i) {
      first.at[i] = y.is_bf16 ? round_to_bf16_pair(values[2 * i], values[2 * i + 1])
                              : __float_as_uint(values[i]);
      second.at[i] = __float_as_uint(values[kHalf + i]);
    }
    write_words(y.data, first);
    if (!y.is_bf16) write_words(static_cast<float*>(y.data) + kHalf, second);
  }
}

// Gives each pack of a matrix a thread of its own, and finds it without a division.
class PackGrid {
 public:
  PackGrid(int64_t rows, int width, int pack)
      : rows_(rows),
        width_(width),
        pack_(pack),
        lane_bits_(lesser(bits_for(width / pack), kThreadBits)) {}

  Grid grid() const {
    return {ceil_div(rows_, 1 << (kThreadBits - lane_bits_)), ceil_div(width_, pack_ << lane_bits_),
            1 << kThreadBits};
  }

  DEVICE int64_t row() const {
    return (int64_t{blockIdx.x} << (kThreadBits - lane_bits_)) + (threadIdx.x >> lane_bits_);
  }
  DEVICE int column() const {
    return ((blockIdx.y << lane_bits_) + (threadIdx.x & ((1 << lane_bits_) - 1))) * pack_;
  }
  DEVICE bool is_inside() const { return row() < rows_ && column() < width_; }

 private:
  static constexpr int kThreadBits = 8;

  int64_t rows_;
  int width_, pack_, lane_bits_;
};

}  // namespace treadle::cuda::TREADLE_TARGET
