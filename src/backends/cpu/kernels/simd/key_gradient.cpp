#include "backends/cpu/kernels/simd/key_gradient.h"

#include <algorithm>

#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

KeyGradient::KeyGradient(std::span<const AttentionSegment> layout, const Selection& selection,
                         int64_t cost_per_pair) {
  constexpr int64_t kRunQueries = 4;
  cut_into_runs(layout, kRunQueries, runs_);
  cost_ = selected_pairs(runs_, selection) * cost_per_pair;
  for (const std::span<const QueryRun> runs : cut_evenly(runs_, selection, threads_for(cost_))) {
    shares_.push_back({runs, covered_keys(runs)});
  }
}

void KeyGradient::give_buffers(int64_t width) {
  const int64_t stride = round_up(width, kLanes);
  int64_t rows = 0;
  for (const Share& share : shares_) rows += share.keys.length;
  thread_local Scratch scratch;
  float* next = scratch.reserve(rows * stride);
  for (Share& share : shares_) {
    share.sums = {next, share.keys.begin, stride};
    next += share.keys.length * stride;
  }
}

void KeyGradient::set_zero(const Share& share) {
  std::fill_n(share.sums.data, share.keys.length * share.sums.stride, 0.0f);
}

void KeyGradient::add_up(int64_t key_rows, int64_t width, float* gradient) const {
  parallel_for(key_rows, 4 * key_rows * width / kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      float* const to = gradient + row * width;
      std::fill_n(to, width, 0.0f);
      for (const Share& share : shares_) {
        if (row < share.keys.begin || row >= share.keys.end()) continue;
        const float* const from = share.sums.row(row);
        for_each_vector(0, width, [=](int64_t i, auto count) {
          store(to + i, load(to + i, count) + load(from + i), count);
        });
      }
    }
  });
}

TREADLE_SET_END
