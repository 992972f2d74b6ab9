// The names that nvcc and target.cuh give the kernels, on the emulated grid. Whatever
// touches memory is here and inline, where the sanitizers see it.
#pragma once

#include <math.h>

#include <bit>
#include <cstring>

#include "cuda/emulation/grid.h"
#include "cuda/emulation/warp.h"

#define TREADLE_TARGET host
#define DEVICE inline
#define EITHER inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

namespace treadle::cuda::host {

template <typename... Args>
void launch(Queue& queue, const Grid& grid, void (*kernel)(Args...), Args... args) {
  const auto thread = [&] { kernel(args...); };
  using Thread = decltype(thread);
  run_grid(
      grid, queue.limits, [](const void* own) { (*static_cast<const Thread*>(own))(); }, &thread);
}

template <typename T>
T* shared_memory() {
  return static_cast<T*>(block_memory());
}

inline void __syncthreads() { wait_for_block(); }
inline void __syncwarp() { meet_lanes(); }
inline uint32_t __ballot_sync(unsigned, bool passes) { return lanes_that_pass(passes); }

template <typename T>
T __shfl_sync(unsigned, T value, int lane) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = value_of_lane(bits, lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % kWarp) ^ bits);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = static_cast<int>(threadIdx.x % kWarp);
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

// No thread is ever interrupted.
template <typename T>
T atomicAdd(T* target, T value) {
  const T old = *target;
  *target = old + value;
  return old;
}

inline int __popc(uint32_t bits) { return std::popcount(bits); }
inline float __uint_as_float(uint32_t bits) { return std::bit_cast<float>(bits); }
inline uint32_t __float_as_uint(float value) { return std::bit_cast<uint32_t>(value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float fast_exp(float x) { return exp2f(x * 1.44269504F); }

inline uint32_t round_to_bf16_pair(float low, float high) {
  const auto rounded = [](float x) {
    const uint32_t bits = __float_as_uint(x);
    return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return rounded(low) | rounded(high) << 16;
}

inline void require_alignment(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes != 0) fault("a misaligned address");
}

template <int N>
Words<N> read_words(const void* source) {
  require_alignment(source, sizeof(Words<N>));
  return *static_cast<const Words<N>*>(source);
}

template <int N>
void write_words(void* target, const Words<N>& words) {
  require_alignment(target, sizeof(Words<N>));
  *static_cast<Words<N>*>(target) = words;
}

inline void atomic_add_pair(float* target, float first, float second) {
  require_alignment(target, 2 * sizeof(float));
  target[0] += first;
  target[1] += second;
}

inline void start_copy(void* target, const void* source) {
  write_words(target, Words<4>{~0U, ~0U, ~0U, ~0U});
  defer_write(target, read_words<4>(source));
}

template <bool kTransposed>
Words<4> load_matrices(const void* row) {
  return deal_matrices(read_words<4>(row), kTransposed);
}

}  // namespace treadle::cuda::host
