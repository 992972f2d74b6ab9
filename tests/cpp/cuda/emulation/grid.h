// Runs a CUDA grid on the host, one block at a time, with a fiber for each thread.
//
// It is as unkind as a GPU may be. A thread runs on until it must wait for its warp, and a warp
// until it must wait for its block. Blocks, warps and lanes take turns in a random order. Shared
// memory starts as NaN, and so does the target of a copy until its thread has waited for it.
#pragma once

#include <cstdint>

#include "backends/cuda/kernels/grid.h"

namespace treadle::cuda::host {

struct Index {
  unsigned x = 0, y = 0;
};
extern Index threadIdx, blockIdx, blockDim, gridDim;

void seed_schedule(uint32_t seed);
int64_t grids_run();

// Throws std::runtime_error for what a GPU would refuse, fault on or hang on.
void run_grid(const Grid& grid, const Limits& limits, void (*thread)(const void*),
              const void* argument);

// The rest is for the threads.

void* block_memory();
void fault(const char* what);
void wait_for_block();

// Once all lanes have come, `operation` gets their records, in order.
using WarpOperation = void (*)(void* const* records);
void wait_for_warp(WarpOperation operation, void* record);

void defer_write(void* target, const Words<4>& words);
void wait_for_copies();

}  // namespace treadle::cuda::host
