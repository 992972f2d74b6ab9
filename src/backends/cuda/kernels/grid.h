// The shape of a launch.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/kernels.h"

namespace treadle::cuda {

constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

struct Grid {
  int64_t x = 1, y = 1;
  int threads = 0;  // Whole warps.
  int64_t shared_bytes = 0;
};

// What one instruction moves.
template <int N>
struct alignas(4 * N) Words {
  uint32_t at[N];
};

namespace gpu {
// Throws std::runtime_error if the runtime refuses. An empty grid does nothing.
void launch_untyped(Queue& queue, const Grid& grid, const void* kernel, void** arguments);
}  // namespace gpu

}  // namespace treadle::cuda
