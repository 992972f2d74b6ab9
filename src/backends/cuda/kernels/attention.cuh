// What attention and its gradient share. A block has one query, and the heads that read the same
// keys are the rows of its products. So the keys may be any rows: pages of a cache, or a selection.
#pragma once

#include "backends/cuda/kernels/tiles.cuh"

namespace treadle::cuda::TREADLE_TARGET {

constexpr int kAttentionWarps = 8, kAttentionThreads = kAttentionWarps * kWarp;
constexpr int kTileKeys = 32;
// A warp owns every eighth strip of 16 channels.
constexpr int kStripStep = kAttentionWarps * kSquare;
// How many heads a block takes. Many are worth it for latent attention, in bf16.
constexpr int kFewHeads = 16, kManyHeads = 64;

DEVICE int own_strips(int width) {
  return ceil_div(greater(width - warp_index() * kSquare, 0), kStripStep);
}

inline int64_t attention_blocks(const Attention& a, int block_heads) {
  return a.keys.queries * a.kv_heads * ceil_div(a.heads / a.kv_heads, block_heads);
}

// The work of the block at blockIdx.x.
struct HeadBlock {
  int64_t query;
  int kv_head;
  int heads;
  int64_t first_head;  // Counted over all queries.
  int keys;

  DEVICE HeadBlock(const Attention& a, int block_heads) {
    const int group = a.heads / a.kv_heads, parts = ceil_div(group, block_heads);
    const int index = static_cast<int>(blockIdx.x), within = index % parts * block_heads;
    query = index / parts / a.kv_heads;
    kv_head = index / parts % a.kv_heads;
    heads = lesser(block_heads, group - within);
    first_head = query * a.heads + (kv_head * group + within);
    keys = a.selection ? lesser(a.keys.counts[query], a.selection_width) : a.keys.counts[query];
  }
};

// Two tiles of keys: the block works on one while the next arrives.
template <typename T>
struct KeyBuffers {
  Tile<T> keys, values;
  int32_t* rows;  // -1 for no key.

  EITHER KeyBuffers(Carver& carver, const Attention& a)
      : keys(carver.tile<T>(2 * kTileKeys, a.key_width)),
        values(a.v.data ? carver.tile<T>(2 * kTileKeys, a.value_width) : keys),
        rows(carver.array<int32_t>(int64_t{2} * kTileKeys)) {}

  static DEVICE int first_of(int tile) { return tile % 2 * kTileKeys; }
};

// Brings in tile after tile, with eight threads for each key. A key's position is read two tiles
// ahead and its row one, so that no thread waits for either.
template <typename T>
class KeyLoader {
 public:
  DEVICE KeyLoader(const Attention& a, const HeadBlock& block, int first_tile)
      : rows_(a.keys.rows + a.keys.first[block.query]),
        selection_(a.selection ? a.selection + block.query * a.selection_width : nullptr),
        count_(block.keys),
        tile_(first_tile) {
    row_ = row_at(position_in(tile_));
    position_ = position_in(tile_ + 1);
  }

  DEVICE void start_next(const Attention& a, const HeadBlock& block, const KeyBuffers<T>& buffers) {
    const int place = buffers.first_of(tile_) + thread_index() / kLanes;
    const int lane = thread_index() % kLanes;
    const int64_t head = int64_t{row_} * a.kv_heads + block.kv_head;
    const auto source = [&](In x, int width) {
      return row_ < 0 ? nullptr : static_cast<const T*>(x.data) + head * width;
    };
    buffers.keys.fill_row(place, source(a.k, a.key_width), a.key_width, lane, kLanes);
    if (a.v.data) {
      buffers.values.fill_row(place, source(a.v, a.value_width), a.value_width, lane, kLanes);
    }
    if (lane == 0) buffers.rows[place] = row_;
    row_ = row_at(position_);
    position_ = position_in(++tile_ + 1);
  }

 private:
  static constexpr int kLanes = kAttentionThreads / kTileKeys;

  DEVICE int position_in(int tile) const {
    const int index = tile * kTileKeys + thread_index() / kLanes;
    return index >= count_ ? -1 : selection_ ? selection_[index] : index;
  }
  DEVICE int32_t row_at(int position) const { return position < 0 ? -1 : rows_[position]; }

  const int32_t* rows_;
  const int32_t* selection_;
  int count_, tile_, position_;
  int32_t row_;
};

// Writes a warp's strips of the first `heads` rows of y[, width].
template <int M, int N>
DEVICE void store_strips(const Square (&sums)[M][N], Out y, int heads, int width) {
  const bool in_pairs = width % 2 == 0 && reinterpret_cast<uintptr_t>(y.data) % 4 == 0;
#pragma unroll
  for (int m = 0; m < M; ++m) {
#pragma unroll
    for (int n = 0; n < N; ++n) {
#pragma unroll
      for (int e = 0; e < Square::kOwn; e += 2) {
        const int row = m * kSquare + Square::row(e);
        const int column = n * kStripStep + warp_index() * kSquare + Square::column(e);
        if (row >= heads || column >= width) continue;
        const Out target = y + (row * width + column);
        const Pack<2> pair = {sums[m][n].at[e], sums[m][n].at[e + 1]};
        if (in_pairs) {
          store(target, pair);
        } else {
          store_one(target, pair[0]);
          if (column + 1 < width) store_one(target + 1, pair[1]);
        }
      }
    }
  }
}

}  // namespace treadle::cuda::TREADLE_TARGET
