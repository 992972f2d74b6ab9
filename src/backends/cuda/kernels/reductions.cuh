// Sums over a warp or a block, in a fixed order. All of its threads must call them, and all get the
// result.
#pragma once

#include "backends/cuda/kernels/values.cuh"

namespace treadle::cuda::TREADLE_TARGET {

constexpr int kMaxThreads = 1024;

DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
DEVICE int block_threads() { return static_cast<int>(blockDim.x); }
DEVICE int lane_index() { return thread_index() % kWarp; }
DEVICE int warp_index() { return thread_index() / kWarp; }

// For a block that goes through `packs`, a few for each thread.
inline int threads_for(int64_t packs) {
  return 1 << lesser(greater(bits_for(packs) - 2, 6), bits_for(kMaxThreads));
}

struct Sum {
  template <typename T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};
struct Max {
  DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};
struct Min {
  DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return lesser(a, b); }
};

// Over each run of `lanes` lanes, a power of two.
template <typename T, typename Op>
DEVICE T warp_reduce(T x, Op op, int lanes = kWarp) {
#pragma unroll
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    if (offset < lanes) x = op(x, __shfl_xor_sync(kAllLanes, x, offset));
  }
  return x;
}

// Shared memory for the functions below, which one call may hand straight to the next.
struct Exchange {
  uint64_t slots[kMaxThreads / kWarp];
};

// Returns what the lane `speaker` of each warp gave, by warp.
template <typename T>
DEVICE const T* share_among_warps(T x, int speaker, Exchange& exchange) {
  T* const slots = reinterpret_cast<T*>(exchange.slots);
  __syncthreads();
  if (lane_index() == speaker) slots[warp_index()] = x;
  __syncthreads();
  return slots;
}

// Over each run of `threads` threads: whole warps, or a power of two within one.
template <typename T, typename Op>
DEVICE T team_reduce(T x, Op op, int threads, Exchange& exchange) {
  x = warp_reduce(x, op, threads);
  if (threads <= kWarp) return x;
  const int warps = threads / kWarp;
  const T* const parts = share_among_warps(x, 0, exchange) + warp_index() / warps * warps;
  x = parts[0];
  for (int warp = 1; warp < warps; ++warp) x = op(x, parts[warp]);
  return x;
}

template <typename T, typename Op>
DEVICE T block_reduce(T x, Op op, Exchange& exchange) {
  return team_reduce(x, op, block_threads(), exchange);
}

template <typename T>
struct Scan {
  T before;  // The sum over the lower threads.
  T total;
};

template <typename T>
DEVICE Scan<T> block_scan(T x, Exchange& exchange) {
  T running = x;
#pragma unroll
  for (int offset = 1; offset < kWarp; offset *= 2) {
    const T below = __shfl_up_sync(kAllLanes, running, offset);
    if (lane_index() >= offset) running += below;
  }
  const T* const parts = share_among_warps(running, kWarp - 1, exchange);
  Scan<T> scan{running - x, 0};
  for (int warp = 0; warp < block_threads() / kWarp; ++warp) {
    if (warp < warp_index()) scan.before += parts[warp];
    scan.total += parts[warp];
  }
  return scan;
}

// The lanes that pass a test get consecutive places from `next`, which moves past them.
DEVICE int take_place(bool passes, int& next) {
  const uint32_t passing = __ballot_sync(kAllLanes, passes);
  const int place = next + __popc(passing & ((1U << lane_index()) - 1));
  next += __popc(passing);
  return place;
}

// Shares out the packs of a row among the block, as visit(first column, pack).
template <int V, typename Visit>
DEVICE void for_each_pack(In row, int width, Visit visit) {
  for (int column = thread_index() * V; column < width; column += block_threads() * V) {
    visit(column, load<V>(row + column));
  }
}

}  // namespace treadle::cuda::TREADLE_TARGET
