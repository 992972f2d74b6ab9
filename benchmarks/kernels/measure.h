// What the kernel benchmarks share. They time the fastest kernel set on the shapes of
// SmolLM2-135M, with as many threads as OMP_NUM_THREADS gives.
#pragma once

#include <benchmark/benchmark.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>

#include "backends/cpu/kernels/kernels.h"

namespace treadle::cpu {

constexpr int64_t kHidden = 576, kMlp = 1536, kVocabulary = 49152;
constexpr int64_t kHeads = 9, kKvHeads = 3, kHeadDim = 64;

inline const Kernels& fastest() {
  return **std::ranges::find(available_kernels(), false, &Kernels::multiplies_in_bf16);
}

using Buffer = std::unique_ptr<float[], decltype(&std::free)>;

// Values in [-1, 1), on huge pages as the engine's tensors are.
Buffer random_floats(int64_t count);

// Reports the rate of `flops` an iteration.
void report_flops(benchmark::State& state, int64_t flops);

}  // namespace treadle::cpu
