// Index scores for a run of queries at a time, and the best keys of each.
//
// The lanes are keys, transposed a chunk at a time for the whole run. A tile is a few heads of one
// query, so their products are weighted and summed before they leave the registers. A score is one
// chain over the heads of chains over the channels, wherever its key lies.
#include <algorithm>
#include <numeric>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/query_blocks.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/register_tile.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/top_k.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kTileKeys = kFlatVectors * kLanes;

// The (query, head) pairs that share one transposition of the keys.
constexpr int64_t kRunRows = 192, kMaxRunQueries = 48;

// scores[kTileKeys] = `earlier` + the terms of kHeads heads, for keys[dim, kTileKeys].
template <int kHeads>
void score_tile(const float* q, const float* w, const float* keys, int64_t dim,
                const float* earlier, float* scores) {
  Vec products[kHeads][kFlatVectors];
  clear(products);
  accumulate(
      dim, [=](int h, int64_t c) { return broadcast((q + h * dim)[c]); },
      [=](int64_t c) { return keys + c * kTileKeys; }, products);
  TREADLE_UNROLL
  for (int j = 0; j < kFlatVectors; ++j) {
    Vec sum = load(earlier + j * kLanes);
    TREADLE_UNROLL
    for (int h = 0; h < kHeads; ++h) sum = fma(broadcast(w[h]), max(Vec{}, products[h][j]), sum);
    store(scores + j * kLanes, sum);
  }
}

// Tiles of keys [begin, end) of scores[queries, stride].
void score_keys(const Indexer& indexer, const QueryRun& run, int64_t begin, int64_t end,
                float* scores, int64_t stride) {
  static constexpr float kZeros[kTileKeys] = {};
  const int64_t dim = indexer.head_dim, heads = indexer.heads;
  thread_local Scratch scratch;
  float* const keys = scratch.reserve(dim * kTileKeys);
  KeyCursor cursor(*run.segment, begin * kTileKeys);
  for (int64_t position = begin * kTileKeys; position < end * kTileKeys; position += kTileKeys) {
    const int64_t count = std::min(kTileKeys, run.last_keys() - position);
    const float* rows[kTileKeys];
    for (int64_t done = 0; done < count;) {
      const RowRange range = cursor.next(count - done);
      for (int64_t row = range.begin; row < range.end(); ++row) {
        rows[done++] = indexer.k + row * dim;
      }
    }
    transpose([&](int64_t i) { return rows[std::min(i, count - 1)]; }, kTileKeys, dim, keys,
              kTileKeys);
    for (int64_t i = std::max<int64_t>(position + 1 - run.first_keys, 0); i < run.queries.length;
         ++i) {
      float* const to = scores + i * stride + position;
      for (int64_t h = 0; h < heads; h += kFlatRows) {
        const int64_t index = (run.queries.begin + i) * heads + h;
        with_constant<kFlatRows>(heads - h, [&](auto tile_heads) {
          score_tile<tile_heads>(indexer.q + index * dim, indexer.w + index, keys, dim,
                                 h == 0 ? kZeros : to, to);
        });
      }
    }
  }
}

int64_t cost_per_pair(const Indexer& indexer) {
  return ceil_div(indexer.heads * indexer.head_dim, kLanes) + 1;
}

void select_for_run(const Indexer& indexer, QueryRun run, int64_t width, int32_t* positions) {
  // These keep all that they see, whatever the scores.
  while (run.queries.length > 0 && run.first_keys <= width) {
    int32_t* const row = positions + run.queries.begin * width;
    std::iota(row, row + run.first_keys, 0);
    std::fill(row + run.first_keys, row + width, -1);
    run = {run.segment, {run.queries.begin + 1, run.queries.length - 1}, run.first_keys + 1};
  }
  if (run.queries.length == 0) return;

  const int64_t tiles = ceil_div(run.last_keys(), kTileKeys);
  const int64_t stride = odd_lines(tiles * kTileKeys);
  thread_local Scratch scratch;
  float* const scores = scratch.reserve(run.queries.length * stride);
  if (indexer.heads == 0) std::fill_n(scores, run.queries.length * stride, 0.0f);
  parallel_for(tiles, run.pairs() * cost_per_pair(indexer), [&](int64_t begin, int64_t end) {
    score_keys(indexer, run, begin, end, scores, stride);
  });
  for (int64_t i = 0; i < run.queries.length; ++i) {
    select_top_k(scores + i * stride, run.first_keys + i, indexer.scale, width,
                 positions + (run.queries.begin + i) * width);
  }
}

}  // namespace

void index_top_k(const Indexer& indexer, std::span<const AttentionSegment> layout, int64_t width,
                 int32_t* positions) {
  if (width == 0) return;
  thread_local std::vector<QueryRun> own_runs;
  cut_into_runs(layout,
                std::min(ceil_div(kRunRows, std::max<int64_t>(indexer.heads, 1)), kMaxRunQueries),
                own_runs);
  const std::span<const QueryRun> runs = own_runs;
  int64_t cost = 0;
  for (const QueryRun& run : runs) cost += run.pairs() * cost_per_pair(indexer);
  // With fewer runs than threads, each run shares out its keys instead.
  if (std::ssize(runs) < threads_for(cost)) cost = 0;
  parallel_tasks(std::ssize(runs), cost, [&](int64_t task) {
    // Later queries see more keys, and long tasks should come first.
    select_for_run(indexer, runs[runs.size() - 1 - task], width, positions);
  });
}

TREADLE_SET_END
