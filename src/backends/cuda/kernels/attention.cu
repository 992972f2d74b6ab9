// Attention one query at a time, with a running softmax: decoding with grouped heads, and latent
// attention, dense or sparse. When there are too few queries to fill the GPU, several blocks share
// the keys of each, and a second kernel joins their results by log-sum-exp.
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kValueStrips = 4;

template <typename T, int kHeads>
struct AttentionMemory {
  Tile<T> q;
  KeyBuffers<T> buffers;
  Tile<float> scores;
  Tile<T> weights;
  float* factors;  // By which each head's sums are to be multiplied.

  EITHER AttentionMemory(Carver& carver, const Attention& a)
      : q(carver.tile<T>(kHeads, a.key_width)),
        buffers(carver, a),
        scores(carver.tile<float>(kHeads, kTileKeys)),
        weights(carver.tile<T>(kHeads, kTileKeys)),
        factors(carver.array<float>(kHeads)) {}
};

// One head's, shared by a few neighbouring lanes.
template <int kHeads>
class RunningSoftmax {
 public:
  // Turns a tile's scores into weights.
  template <typename Memory>
  DEVICE void take(const Memory& memory, const int32_t* key_rows, float scale) {
    float scores[kTileKeys / kLanes], highest = peak_;
#pragma unroll
    for (int i = 0; i < kTileKeys / kLanes; ++i) {
      const int key = lane() + i * kLanes;
      scores[i] = key_rows[key] < 0 ? -kInfinity : *memory.scores.at(head(), key) * scale;
      highest = fmaxf(highest, scores[i]);
    }
    highest = warp_reduce(highest, Max(), kLanes);
    const float factor = fast_exp(peak_ - highest);
    peak_ = highest;
    sum_ *= factor;
#pragma unroll
    for (int i = 0; i < kTileKeys / kLanes; ++i) {
      const float weight = fast_exp(scores[i] - peak_);
      sum_ += weight;
      memory.weights.set(head(), lane() + i * kLanes, weight);
    }
    if (lane() == 0) memory.factors[head()] = factor;
  }

  DEVICE void finish(float* factors, Out lse, int heads) const {
    const float total = warp_reduce(sum_, Sum(), kLanes);
    if (lane() > 0) return;
    factors[head()] = total == 0 ? 0 : 1 / total;
    if (head() < heads) store_one(lse + head(), total == 0 ? kLowest : peak_ + logf(total));
  }

 private:
  static constexpr int kLanes = kAttentionThreads / kHeads;
  static DEVICE int head() { return thread_index() / kLanes; }
  static DEVICE int lane() { return thread_index() % kLanes; }

  float peak_ = kLowest, sum_ = 0;
};

template <int M, int N>
DEVICE void rescale(Square (&sums)[M][N], const float* factors) {
#pragma unroll
  for (int m = 0; m < M; ++m) {
#pragma unroll
    for (int e = 0; e < Square::kOwn; ++e) {
      const float factor = factors[m * kSquare + Square::row(e)];
#pragma unroll
      for (int n = 0; n < N; ++n) sums[m][n].at[e] *= factor;
    }
  }
}

// Share blockIdx.y of the keys goes to that slice of out[shares, queries * heads, value_width] and
// lse[shares, queries * heads]. With one strip, which is what decoding mostly needs, four blocks
// fit a multiprocessor and hide each other's loads.
template <typename T, int kHeads, int kStrips>
__global__ void __launch_bounds__(kAttentionThreads, kStrips == 1 ? 4 : 1)
    attention_kernel(Attention a, Out out, Out lse) {
  Carver carver(shared_memory<char>());
  const AttentionMemory<T, kHeads> memory(carver, a);
  const HeadBlock block(a, kHeads);
  const int tiles = ceil_div(block.keys, kTileKeys);
  const int tiles_each = ceil_div(tiles, static_cast<int>(gridDim.y));
  const int begin = static_cast<int>(blockIdx.y) * tiles_each;
  const int end = lesser(begin + tiles_each, tiles);

  KeyLoader<T> loader(a, block, begin);
  if (begin < end) {
    memory.q.fill(kHeads, static_cast<const T*>(a.q.data) + block.first_head * a.key_width,
                  block.heads, a.key_width);
    loader.start_next(a, block, memory.buffers);
  }
  RunningSoftmax<kHeads> softmax;
  Square sums[kHeads / kSquare][kStrips] = {};
  for (int tile = begin; tile < end; ++tile) {
    wait_for_copies();
    __syncthreads();
    if (tile + 1 < end) loader.start_next(a, block, memory.buffers);
    const int first_key = memory.buffers.first_of(tile);

    const int head = warp_index() / 2 * kSquare, key = warp_index() % 2 * kSquare;
    if (head < kHeads) {
      Square scores[1][1] = {};
      multiply<Depth::across, Depth::across>(scores, memory.q.from(head, 0),
                                             memory.buffers.keys.from(first_key + key, 0),
                                             a.key_width);
#pragma unroll
      for (int e = 0; e < Square::kOwn; ++e) {
        *memory.scores.at(head + Square::row(e), key + Square::column(e)) = scores[0][0].at[e];
      }
    }
    __syncthreads();
    softmax.take(memory, memory.buffers.rows + first_key, a.scale);
    __syncthreads();
    rescale(sums, memory.factors);
    multiply<Depth::across, Depth::down>(
        sums, memory.weights, memory.buffers.values.from(first_key, warp_index() * kSquare),
        kTileKeys, kStripStep, own_strips(a.value_width));
  }

  const int64_t first = blockIdx.y * a.keys.queries * a.heads + block.first_head;
  __syncthreads();
  softmax.finish(memory.factors, lse + first, block.heads);
  __syncthreads();
  rescale(sums, memory.factors);
  store_strips(sums, out + first * a.value_width, block.heads, a.value_width);
}

struct Shares {
  int count;
  int64_t heads;  // Of all queries.
  int width;
  float* out;
  float* lse;
};

__global__ void join_shares_kernel(Shares shares, PackGrid place, Out out, Out lse) {
  if (!place.is_inside()) return;
  const int64_t head = place.row();
  float peak = kLowest, total = 0, sum = 0;
  for (int s = 0; s < shares.count; ++s) peak = fmaxf(peak, shares.lse[s * shares.heads + head]);
  for (int s = 0; s < shares.count; ++s) {
    const int64_t own = s * shares.heads + head;
    const float weight = fast_exp(shares.lse[own] - peak);
    total += weight;
    sum += weight * shares.out[own * shares.width + place.column()];
  }
  store_one(out + (head * shares.width + place.column()), sum / total);
  if (place.column() == 0) store_one(lse + head, peak + logf(total));
}

template <typename T, int kHeads, int kStrips = kValueStrips>
bool run_attention(Queue& queue, const Attention& a, Out out, Out lse) {
  constexpr int kLeastKeysInShare = 128;
  constexpr int64_t kMaxShares = 64;
  const int64_t bytes = bytes_of<AttentionMemory<T, kHeads>>(a);
  if (bytes > queue.limits.shared_bytes) return false;
  const int64_t blocks = attention_blocks(a, kHeads);
  if (blocks == 0) return true;

  const int64_t keys =
      a.selection ? lesser(a.keys.max_count, int64_t{a.selection_width}) : a.keys.max_count;
  const int64_t count = lesser(lesser(ceil_div(keys, kLeastKeysInShare), kMaxShares),
                               queue.limits.blocks_to_fill() / blocks);
  const auto kernel = attention_kernel<T, kHeads, kStrips>;
  if (count <= 1) {
    launch(queue, {blocks, 1, kAttentionThreads, bytes}, kernel, a, out, lse);
    return true;
  }
  const int64_t heads = a.keys.queries * a.heads;
  const int64_t lse_bytes = count * heads * int64_t{sizeof(float)};
  const Shares shares{static_cast<int>(count), heads, a.value_width,
                      static_cast<float*>(queue.scratch(lse_bytes * a.value_width)),
                      static_cast<float*>(queue.scratch(lse_bytes))};
  launch(queue, {blocks, count, kAttentionThreads, bytes}, kernel, a, Out{shares.out},
         Out{shares.lse});
  const PackGrid place(heads, a.value_width, 1);
  launch(queue, place.grid(), join_shares_kernel, shares, place, out, lse);
  return true;
}

}  // namespace

bool attention(Queue& queue, const Attention& a, Out out, Out lse) {
  if (a.value_width > kValueStrips * kStripStep || a.k.is_bf16 != a.q.is_bf16 ||
      (a.v.data && a.v.is_bf16 != a.q.is_bf16)) {
    return false;
  }
  if (!a.q.is_bf16) return run_attention<float, kFewHeads>(queue, a, out, lse);
  if (a.heads / a.kv_heads > kFewHeads && run_attention<Bf16, kManyHeads>(queue, a, out, lse)) {
    return true;
  }
  if (a.value_width <= kStripStep) return run_attention<Bf16, kFewHeads, 1>(queue, a, out, lse);
  return run_attention<Bf16, kFewHeads>(queue, a, out, lse);
}

}  // namespace treadle::cuda::TREADLE_TARGET
