// The indexer's choice of keys. Queries go in chunks, whose scores fit a buffer of fixed size: one
// kernel writes them, summed over the heads, and another picks the best.
#include "backends/cuda/kernels/ranking.cuh"
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/tiles.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

// A warp multiplies 32 keys by 32 heads at a time. Neighbouring queries of one segment share the
// keys that their block has loaded.
constexpr int kScoreThreads = 128, kScoreKeys = kScoreThreads, kScoreHeads = 32, kScoreQueries = 4;

struct ScoreChunk {
  int64_t first_query, queries;
  int64_t stride;
  float* scores;
};

template <typename T>
struct ScoreMemory {
  int heads;  // With padding.
  Tile<T> q, keys;
  float* weights;

  EITHER ScoreMemory(Carver& carver, const IndexTopK& a)
      : heads(round_up(a.heads, kScoreHeads)),
        q(carver.tile<T>(kScoreQueries * heads, a.head_dim)),
        keys(carver.tile<T>(2 * kScoreKeys, a.head_dim)),
        weights(carver.array<float>(int64_t{kScoreQueries} * heads)) {}
};

// A query that sees no more keys than it may choose needs no scores.
DEVICE int scored_keys(const IndexTopK& a, int64_t query) {
  const int count = a.keys.counts[query];
  return count > a.top_k ? count : 0;
}

// Writes the scores of a warp's keys, of which the first `count` exist, for the block's query
// `member`. The common factor 1 / sqrt(heads * head_dim) changes no choice, and is left out.
template <typename T>
DEVICE void score_keys(const ScoreMemory<T>& memory, Tile<T> keys, int head_dim, int member,
                       int count, float* scores) {
  float sums[2][2] = {};  // By square, and by this lane's row in it.
  for (int head = member * memory.heads; head < (member + 1) * memory.heads; head += kScoreHeads) {
    Square products[2][2] = {};
    multiply<Depth::across, Depth::across>(products, keys, memory.q.from(head, 0), head_dim);
#pragma unroll
    for (int n = 0; n < 2; ++n) {
#pragma unroll
      for (int e = 0; e < Square::kOwn; ++e) {
        const float weight = memory.weights[head + n * kSquare + Square::column(e)];
#pragma unroll
        for (int m = 0; m < 2; ++m) {
          const float product = products[m][n].at[e];
          sums[m][e / 2 % 2] += weight * (product < 0 ? 0 : product);
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float score = warp_reduce(sums[i / 2][i % 2], Sum(), 4);
    const int key = i / 2 * kSquare + Square::row(i % 2 * 2);
    if (lane_index() % 4 == 0 && key < count) scores[key] = score;
  }
}

// The tiles of keys are dealt out over blockIdx.y. Each warp loads and reads its own keys.
template <typename T>
__global__ void __launch_bounds__(kScoreThreads, 2) score_kernel(IndexTopK a, ScoreChunk chunk) {
  Carver carver(shared_memory<char>());
  const ScoreMemory<T> memory(carver, a);
  const int64_t in_chunk = int64_t{blockIdx.x} * kScoreQueries;
  const int64_t first_query = chunk.first_query + in_chunk;
  const int members = static_cast<int>(lesser(chunk.queries - in_chunk, int64_t{kScoreQueries}));
  const int first_key = static_cast<int>(blockIdx.y) * kScoreKeys;
  int longest = 0;
  for (int member = 0; member < members; ++member) {
    longest = greater(longest, scored_keys(a, first_query + member));
  }
  if (first_key >= longest) return;

  for (int member = 0; member < members; ++member) {
    const int64_t first_head = (first_query + member) * a.heads;
    memory.q.from(member * memory.heads, 0)
        .fill(memory.heads, static_cast<const T*>(a.q.data) + first_head * a.head_dim, a.heads,
              a.head_dim);
    for (int head = thread_index(); head < memory.heads; head += kScoreThreads) {
      memory.weights[member * memory.heads + head] =
          head < a.heads ? load_one(a.w + (first_head + head)) : 0;
    }
  }
  wait_for_copies();
  __syncthreads();

  const int step = static_cast<int>(gridDim.y) * kScoreKeys;
  for (int begin = 0, end = 0; begin < members; begin = end) {
    const int32_t segment = a.keys.first[first_query + begin];
    int count = 0;
    for (; end < members && a.keys.first[first_query + end] == segment; ++end) {
      count = greater(count, scored_keys(a, first_query + end));
    }
    const auto row_of = [&](int tile) {
      return tile + lane_index() < count ? a.keys.rows[segment + tile + lane_index()] : -1;
    };
    const auto buffer = [&](int turn) {
      return memory.keys.from(turn % 2 * kScoreKeys + warp_index() * kWarp, 0);
    };
    const auto start_loading = [&](int turn, int32_t own_row) {
      constexpr int kLanes = 8;
      for (int key = lane_index() / kLanes; key < kWarp; key += kWarp / kLanes) {
        const int64_t row = __shfl_sync(kAllLanes, own_row, key);
        buffer(turn).fill_row(
            key, row < 0 ? nullptr : static_cast<const T*>(a.k.data) + row * a.head_dim, a.head_dim,
            lane_index() % kLanes, kLanes);
      }
    };

    int tile = first_key + warp_index() * kWarp;
    if (tile >= count) continue;
    __syncwarp();
    start_loading(0, row_of(tile));
    int32_t next_row = row_of(tile + step);
    for (int turn = 0; tile < count; tile += step, ++turn) {
      wait_for_copies();
      __syncwarp();
      if (tile + step < count) start_loading(turn + 1, next_row);
      next_row = row_of(tile + 2 * step);
      for (int member = begin; member < end; ++member) {
        const int left = scored_keys(a, first_query + member) - tile;
        if (left <= 0) continue;
        score_keys(memory, buffer(turn), a.head_dim, member, left,
                   chunk.scores + ((in_chunk + member) * chunk.stride + tile));
      }
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads) pick_kernel(IndexTopK a, ScoreChunk chunk) {
  Histogram& histogram = *shared_memory<Histogram>();
  const int64_t query = chunk.first_query + blockIdx.x;
  int32_t* const selection = a.selection + query * a.top_k;
  const int count = a.keys.counts[query];
  if (count <= a.top_k) {
    for (int i = thread_index(); i < a.top_k; i += block_threads()) {
      selection[i] = i < count ? i : -1;
    }
    return;
  }

  const In scores{chunk.scores + blockIdx.x * chunk.stride};
  const Ranking ranking(count, false);
  const uint64_t last = kth_rank<kVector>(scores, count, ranking, a.top_k, histogram);
  int written = 0;
  for (int start = 0; start < count; start += block_threads() * kVector) {
    const int first = start + thread_index() * kVector;
    const Pack<kVector> values = first < count ? load<kVector>(scores + first) : Pack<kVector>{};
    uint32_t chosen = 0;
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      if (first + i < count && ranking.rank(values[i], first + i) <= last) chosen |= 1U << i;
    }
    const Scan<int> scan = block_scan(__popc(chosen), histogram.exchange);
    for (int i = 0, place = written + scan.before; i < kVector; ++i) {
      if ((chosen >> i & 1) != 0) selection[place++] = first + i;
    }
    written += scan.total;
  }
}

template <typename T>
bool run_index_top_k(Queue& queue, const IndexTopK& a) {
  const int64_t bytes = bytes_of<ScoreMemory<T>>(a), queries = a.keys.queries;
  if (bytes > queue.limits.shared_bytes) return false;
  if (queries == 0) return true;
  const bool chooses = a.keys.max_count > a.top_k;
  ScoreChunk chunk{0, queries, ceil_div(a.keys.max_count, kVector) * kVector, nullptr};
  if (chooses) {
    chunk.queries = lesser(queries, greater(a.max_scores / chunk.stride, int64_t{kScoreQueries}));
    chunk.scores =
        static_cast<float*>(queue.scratch(chunk.queries * chunk.stride * int64_t{sizeof(float)}));
  }
  for (; chunk.first_query < queries; chunk.first_query += chunk.queries) {
    chunk.queries = lesser(chunk.queries, queries - chunk.first_query);
    if (chooses) {
      const int64_t blocks = ceil_div(chunk.queries, kScoreQueries);
      const int64_t shares = lesser(ceil_div(a.keys.max_count, 2 * kScoreKeys),
                                    1 + 2 * queue.limits.blocks_to_fill() / blocks);
      launch(queue, {blocks, shares, kScoreThreads, bytes}, score_kernel<T>, a, chunk);
    }
    launch(queue, {chunk.queries, 1, threads_for(chunk.stride / kVector), sizeof(Histogram)},
           pick_kernel, a, chunk);
  }
  return true;
}

}  // namespace

bool index_top_k(Queue& queue, const IndexTopK& a) {
  if (a.k.is_bf16 != a.q.is_bf16) return false;
  return a.q.is_bf16 ? run_index_top_k<Bf16>(queue, a) : run_index_top_k<float>(queue, a);
}

}  // namespace treadle::cuda::TREADLE_TARGET
