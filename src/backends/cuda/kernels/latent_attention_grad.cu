// The gradient of latent attention. A block computes its query's probabilities again, tile by tile.
// It keeps dq in registers, and adds each tile's dk to global memory, summed over its heads.
#include "backends/cuda/kernels/attention.cuh"
#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kKeyStrips = 5;

template <typename T, int kHeads>
struct GradMemory {
  Tile<T> q, dout;
  KeyBuffers<T> buffers;
  Tile<T> p, dscores;  // [heads, keys]
  float* lse;
  float* drift;  // dout . out, which the softmax takes from each key's slope.

  EITHER GradMemory(Carver& carver, const Attention& a)
      : q(carver.tile<T>(kHeads, a.key_width)),
        dout(carver.tile<T>(kHeads, a.value_width)),
        buffers(carver, a),
        p(carver.tile<T>(kHeads, kTileKeys)),
        dscores(carver.tile<T>(kHeads, kTileKeys)),
        lse(carver.array<float>(kHeads)),
        drift(carver.array<float>(kHeads)) {}
};

template <typename T, int kHeads>
DEVICE void load_heads(const Attention& a, const AttentionGrad& g, const HeadBlock& block,
                       const GradMemory<T, kHeads>& memory) {
  memory.q.fill(kHeads, static_cast<const T*>(a.q.data) + block.first_head * a.key_width,
                block.heads, a.key_width);
  memory.dout.fill(kHeads, static_cast<const T*>(g.dout.data) + block.first_head * a.value_width,
                   block.heads, a.value_width);
  for (int head = warp_index(); head < kHeads; head += kAttentionWarps) {
    const int64_t start = (block.first_head + head) * a.value_width;
    const int width = head < block.heads ? a.value_width : 0;
    float dot = 0;
#pragma unroll 4
    for (int c = lane_index(); c < width; c += kWarp) {
      dot += load_one(g.dout + (start + c)) * load_one(g.out + (start + c));
    }
    dot = warp_reduce(dot, Sum());
    if (lane_index() > 0) continue;
    memory.drift[head] = dot;
    memory.lse[head] = head < block.heads ? load_one(g.lse + (block.first_head + head)) : 0;
  }
}

// A warp for each square of p and dscores.
template <typename T, int kHeads>
DEVICE void score_tile(const Attention& a, const GradMemory<T, kHeads>& memory, int first_key) {
  const int first_head = warp_index() / 2 * kSquare, own_keys = warp_index() % 2 * kSquare;
  if (first_head >= kHeads) return;
  const Tile<T> keys = memory.buffers.keys.from(first_key + own_keys, 0);
  Square scores[1][1] = {}, dp[1][1] = {};
  multiply<Depth::across, Depth::across>(scores, memory.q.from(first_head, 0), keys, a.key_width);
  multiply<Depth::across, Depth::across>(dp, memory.dout.from(first_head, 0), keys, a.value_width);
#pragma unroll
  for (int e = 0; e < Square::kOwn; ++e) {
    const int head = first_head + Square::row(e), key = own_keys + Square::column(e);
    const float p = memory.buffers.rows[first_key + key] < 0
                        ? 0
                        : fast_exp(scores[0][0].at[e] * a.scale - memory.lse[head]);
    memory.p.set(head, key, p);
    memory.dscores.set(head, key, p * (dp[0][0].at[e] - memory.drift[head]) * a.scale);
  }
}

template <typename T, int kHeads>
DEVICE void add_to_keys(const Attention& a, const GradMemory<T, kHeads>& memory, int first_key,
                        float* dk) {
  constexpr int kSquares = kTileKeys / kSquare;
  const bool in_pairs = a.key_width % 2 == 0 && reinterpret_cast<uintptr_t>(dk) % 8 == 0;
#pragma unroll 1
  for (int strip = warp_index() * kSquare; strip < a.key_width; strip += kStripStep) {
    Square sums[kSquares][1] = {};
    multiply<Depth::down, Depth::down>(sums, memory.dscores, memory.q.from(0, strip), kHeads);
    if (strip < a.value_width) {
      multiply<Depth::down, Depth::down>(sums, memory.p, memory.dout.from(0, strip), kHeads);
    }
#pragma unroll
    for (int m = 0; m < kSquares; ++m) {
#pragma unroll
      for (int e = 0; e < Square::kOwn; e += 2) {
        const int64_t row = memory.buffers.rows[first_key + m * kSquare + Square::row(e)];
        const int column = strip + Square::column(e);
        if (row < 0 || column >= a.key_width) continue;
        float* const target = dk + (row * a.key_width + column);
        if (in_pairs) {
          atomic_add_pair(target, sums[m][0].at[e], sums[m][0].at[e + 1]);
        } else {
          atomicAdd(target, sums[m][0].at[e]);
          if (column + 1 < a.key_width) atomicAdd(target + 1, sums[m][0].at[e + 1]);
        }
      }
    }
  }
}

template <typename T, int kHeads>
__global__ void __launch_bounds__(kAttentionThreads)
    latent_attention_grad_kernel(Attention a, AttentionGrad g) {
  Carver carver(shared_memory<char>());
  const GradMemory<T, kHeads> memory(carver, a);
  const HeadBlock block(a, kHeads);
  const int tiles = ceil_div(block.keys, kTileKeys);

  KeyLoader<T> loader(a, block, 0);
  if (tiles > 0) {
    loader.start_next(a, block, memory.buffers);
    load_heads(a, g, block, memory);
  }
  Square dq[kHeads / kSquare][kKeyStrips] = {};
  for (int tile = 0; tile < tiles; ++tile) {
    wait_for_copies();
    __syncthreads();
    if (tile + 1 < tiles) loader.start_next(a, block, memory.buffers);
    const int first_key = memory.buffers.first_of(tile);
    score_tile(a, memory, first_key);
    __syncthreads();
    add_to_keys(a, memory, first_key, g.dk);
    multiply<Depth::across, Depth::down>(
        dq, memory.dscores, memory.buffers.keys.from(first_key, warp_index() * kSquare), kTileKeys,
        kStripStep, own_strips(a.key_width));
  }
  store_strips(dq, g.dq + block.first_head * a.key_width, block.heads, a.key_width);
}

template <typename T, int kHeads>
bool run_grad(Queue& queue, const Attention& a, const AttentionGrad& g) {
  const int64_t bytes = bytes_of<GradMemory<T, kHeads>>(a);
  if (bytes > queue.limits.shared_bytes) return false;
  launch(queue, {attention_blocks(a, kHeads), 1, kAttentionThreads, bytes},
         latent_attention_grad_kernel<T, kHeads>, a, g);
  return true;
}

}  // namespace

bool latent_attention_grad(Queue& queue, const Attention& a, const AttentionGrad& g) {
  if (a.key_width > kKeyStrips * kStripStep || a.k.is_bf16 != a.q.is_bf16 ||
      g.dout.is_bf16 != a.q.is_bf16) {
    return false;
  }
  if (!a.q.is_bf16) return run_grad<float, kFewHeads>(queue, a, g);
  return (a.heads > kFewHeads && run_grad<Bf16, kManyHeads>(queue, a, g)) ||
         run_grad<Bf16, kFewHeads>(queue, a, g);
}

}  // namespace treadle::cuda::TREADLE_TARGET
