// The emulation must catch the faults that it is there for.
#include <cmath>
#include <stdexcept>

#include "backends/cuda/kernels/target.cuh"
#include "cuda/fixture.h"

namespace treadle::cuda::host {
namespace {

enum class Wait { never, for_warp, for_block };

// Each thread leaves its number in shared memory, and fetches a neighbour's.
void pass_round(Wait wait, unsigned distance, float* out) {
  float* const numbers = shared_memory<float>();
  numbers[threadIdx.x] = static_cast<float>(threadIdx.x);
  if (wait == Wait::for_warp) __syncwarp();
  if (wait == Wait::for_block) __syncthreads();
  out[threadIdx.x] = numbers[threadIdx.x ^ distance];
}

int count_wrong(Wait wait, unsigned distance) {
  HostQueue queue;
  std::vector<float> out(64);
  launch(queue, {1, 1, 64, 64 * sizeof(float)}, pass_round, wait, distance, out.data());
  int wrong = 0;
  for (unsigned i = 0; i < 64; ++i) wrong += out[i] != static_cast<float>(i ^ distance) ? 1 : 0;
  return wrong;
}

void run(void (*kernel)(), Grid grid = {1, 1, 64, 64}) {
  HostQueue queue;
  launch(queue, grid, kernel);
}

TEST(EmulatedGrid, ShowsAMissingBarrier) {
  EXPECT_EQ(count_wrong(Wait::never, 1), 32);
  EXPECT_EQ(count_wrong(Wait::for_warp, 1), 0);
  EXPECT_EQ(count_wrong(Wait::for_warp, 32), 32);
  EXPECT_EQ(count_wrong(Wait::for_block, 32), 0);
}

TEST(EmulatedGrid, DeliversACopyOnlyWhenItIsAwaited) {
  run([] {
    alignas(16) static constexpr float kSource[4] = {1, 2, 3, 4};
    if (threadIdx.x > 0) return;
    float* const target = shared_memory<float>();
    target[3] = 0;
    start_copy(target, kSource);
    EXPECT_TRUE(std::isnan(target[3]));
    wait_for_copies();
    EXPECT_EQ(target[3], 4);
  });
}

TEST(EmulatedGrid, RefusesWhatWouldHangOrFault) {
  const auto lone_barrier = [] { threadIdx.x < 32 ? __syncthreads() : void(); };
  const auto lone_ballot = [] { threadIdx.x > 0 ? void(__ballot_sync(kAllLanes, true)) : void(); };
  const auto misaligned = [] { read_words<4>(shared_memory<float>() + 1); };
  EXPECT_THROW(run(lone_barrier), std::runtime_error);
  EXPECT_THROW(run(lone_ballot), std::runtime_error);
  EXPECT_THROW(run(misaligned), std::runtime_error);
  EXPECT_THROW(run([] {}, {1, 65536, 32}), std::runtime_error);
  EXPECT_THROW(run([] {}, {1, 1, 32, Limits().shared_bytes + 1}), std::runtime_error);
  EXPECT_EQ(count_wrong(Wait::for_block, 32), 0);
}

}  // namespace
}  // namespace treadle::cuda::host
