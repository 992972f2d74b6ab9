// Rows on their way to other places: embeddings, cache writes, and tokens to their experts and
// back.
#include "backends/cuda/kernels/reductions.cuh"
#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr int kBlockRows = 8;

template <int V>
__global__ void move_rows_kernel(MoveRows a, PackGrid place) {
  if (!place.is_inside()) return;
  const int64_t row = place.row(), from = a.from ? a.from[row] : row, to = a.to ? a.to[row] : row;
  if (to < 0) return;
  store(a.y + (to * a.width + place.column()),
        from < 0 ? Pack<V>{} : load<V>(a.x + (from * a.width + place.column())));
}

template <int V>
__global__ void add_rows_kernel(AddRows a, PackGrid place) {
  if (!place.is_inside()) return;
  const int64_t to = a.to[place.row()];
  if (to < 0 || to == a.frozen_row) return;
  const Pack<V> x = load<V>(a.x + (place.row() * a.width + place.column()));
  float* const sum = a.sums + (to * a.width + place.column());
  if constexpr (V == 2) {
    atomic_add_pair(sum, x[0], x[1]);
  } else {
    atomicAdd(sum, x[0]);
  }
}

// A stable counting sort in one launch: each expert's block reads all the choices twice, and each
// of its warps has a run of them.
__global__ void __launch_bounds__(kMaxThreads) sort_by_expert_kernel(SortByExpert a) {
  Exchange& exchange = *shared_memory<Exchange>();
  const int expert = static_cast<int>(blockIdx.x);
  const int64_t count = a.tokens * a.k, run = ceil_div(count, block_threads()) * kWarp;
  const int64_t begin = warp_index() * run, end = lesser(begin + run, count);
  int lower = 0, own = 0;
#pragma unroll 4
  for (int64_t i = begin + lane_index(); i < end; i += kWarp) {
    lower += a.chosen[i] < expert ? 1 : 0;
    own += a.chosen[i] == expert ? 1 : 0;
  }
  const int offset = block_reduce(lower, Sum(), exchange);
  const Scan<int> scan = block_scan(own, exchange);
  if (thread_index() == 0) {
    if (expert == 0) a.offsets[0] = 0;
    a.offsets[expert + 1] = offset + scan.total;
  }

  int next = offset + __shfl_sync(kAllLanes, scan.before, 0);
  for (int64_t first = begin; first < end; first += kWarp) {
    const int64_t i = first + lane_index();
    const bool is_own = i < end && a.chosen[i] == expert;
    const int place = take_place(is_own, next);
    if (!is_own) continue;
    a.places[i] = place;
    a.token_of_row[place] = static_cast<int32_t>(i) / a.k;
  }
}

template <int V>
__global__ void combine_kernel(Combine a, PackGrid place, Out out) {
  if (!place.is_inside()) return;
  const int64_t token = place.row();
  Pack<V> sum{};
#pragma unroll 2
  for (int64_t choice = token * a.k; choice < (token + 1) * a.k; ++choice) {
    const Pack<V> y = load<V>(a.y + (int64_t{a.places[choice]} * a.width + place.column()));
    const float weight = load_one(a.weights + choice);
#pragma unroll
    for (int i = 0; i < V; ++i) sum[i] += weight * y[i];
  }
  store(out + (token * a.width + place.column()), sum);
}

// A warp for each routed row.
template <int V>
__global__ void combine_grad_kernel(Combine a, In dout, Out dy, Out dweights) {
  const int64_t choice = int64_t{blockIdx.x} * kBlockRows + warp_index();
  if (choice >= a.tokens * a.k) return;
  const int64_t routed = int64_t{a.places[choice]} * a.width, own = choice / a.k * a.width;
  const float weight = load_one(a.weights + choice);
  float dot = 0;
  for (int column = lane_index() * V; column < a.width; column += kWarp * V) {
    const Pack<V> y = load<V>(a.y + (routed + column));
    Pack<V> slope = load<V>(dout + (own + column));
#pragma unroll
    for (int i = 0; i < V; ++i) {
      dot += y[i] * slope[i];
      slope[i] *= weight;
    }
    store(dy + (routed + column), slope);
  }
  dot = warp_reduce(dot, Sum());
  if (lane_index() == 0) store_one(dweights + choice, dot);
}

}  // namespace

void move_rows(Queue& queue, const MoveRows& a) {
  const bool is_wide = a.width % kVector == 0 && are_aligned(a.x, a.y);
  const PackGrid place(a.rows, a.width, is_wide ? kVector : 1);
  launch(queue, place.grid(), is_wide ? move_rows_kernel<kVector> : move_rows_kernel<1>, a, place);
}

void add_rows(Queue& queue, const AddRows& a) {
  const bool in_pairs = a.width % 2 == 0 && are_aligned(a.x, In{a.sums});
  const PackGrid place(a.rows, a.width, in_pairs ? 2 : 1);
  launch(queue, place.grid(), in_pairs ? add_rows_kernel<2> : add_rows_kernel<1>, a, place);
}

void sort_by_expert(Queue& queue, const SortByExpert& a) {
  launch(queue, {a.experts, 1, threads_for(a.tokens * a.k), sizeof(Exchange)},
         sort_by_expert_kernel, a);
}

void combine(Queue& queue, const Combine& a, Out out) {
  const bool is_wide = a.width % kVector == 0 && are_aligned(a.y, out);
  const PackGrid place(a.tokens, a.width, is_wide ? kVector : 1);
  launch(queue, place.grid(), is_wide ? combine_kernel<kVector> : combine_kernel<1>, a, place, out);
}

void combine_grad(Queue& queue, const Combine& a, In dout, Out dy, Out dweights) {
  const bool is_wide = a.width % kVector == 0 && are_aligned(a.y, dout, dy);
  launch(queue, {ceil_div(a.tokens * a.k, kBlockRows), 1, kBlockRows * kWarp},
         is_wide ? combine_grad_kernel<kVector> : combine_grad_kernel<1>, a, dout, dy, dweights);
}

}  // namespace treadle::cuda::TREADLE_TARGET
