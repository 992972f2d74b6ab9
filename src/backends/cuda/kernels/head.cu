// The log-prob head's work between its matrix products, with a block for each row. A row finds its
// targets by bisection, so the host need not know which lie in a chunk.
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/softmax.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

DEVICE int64_t first_target_from(const HeadChunk& a, int64_t row) {
  int64_t low = 0, high = a.targets;
  while (low < high) {
    const int64_t middle = (low + high) / 2;
    if (a.target_rows[middle] < row) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

template <int V>
__global__ void __launch_bounds__(kMaxThreads)
    logprobs_kernel(HeadChunk a, float* logprobs, float* lse) {
  const int64_t row = a.first_row + blockIdx.x;
  const In logits = a.logits + int64_t{blockIdx.x} * a.vocab;
  const float own_lse =
      row_statistics<V>(logits, a.vocab, a.inverse_temperature, *shared_memory<Exchange>()).lse;
  if (warp_index() > 0) return;
  if (lane_index() == 0) lse[row] = own_lse;
  for (int64_t t = first_target_from(a, row) + lane_index();
       t < a.targets && a.target_rows[t] == row; t += kWarp) {
    const int32_t id = a.target_ids[t];
    logprobs[t] = id < 0 ? 0 : tempered(load_one(logits + id), a.inverse_temperature) - own_lse;
  }
}

template <int V>
__global__ void __launch_bounds__(kMaxThreads)
    logits_grad_kernel(HeadChunk a, const float* dlogprobs, const float* lse, Out dlogits) {
  const int64_t row = a.first_row + blockIdx.x, start = int64_t{blockIdx.x} * a.vocab;
  const int64_t begin = first_target_from(a, row);
  const float own_lse = lse[row];
  int64_t end = begin;
  float total = 0;
  for (; end < a.targets && a.target_rows[end] == row; ++end) total += dlogprobs[end];

  // A target's term is added before rounding, since it nearly cancels that of a likely token.
  for_each_pack<V>(a.logits + start, a.vocab, [&](int column, Pack<V> x) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      x[i] = -total * fast_exp(tempered(x[i], a.inverse_temperature) - own_lse);
    }
    for (int64_t t = begin; t < end; ++t) {
      const int place = a.target_ids[t] - column;
      if (place < 0 || place >= V) continue;
#pragma unroll
      for (int i = 0; i < V; ++i) x[i] += i == place ? dlogprobs[t] : 0;
    }
#pragma unroll
    for (int i = 0; i < V; ++i) x[i] *= a.inverse_temperature;
    store(dlogits + (start + column), x);
  });
}

DEVICE float joined_lse(const JoinVocabulary& a, int64_t row) {
  float peak = kLowest, sum = 0;
  for (int share = 0; share < a.shares; ++share) {
    peak = fmaxf(peak, a.share_lse[share * a.rows + row]);
  }
  for (int share = 0; share < a.shares; ++share) {
    sum += expf(a.share_lse[share * a.rows + row] - peak);
  }
  return peak + logf(sum);
}

__global__ void join_vocabulary_kernel(JoinVocabulary a, PackGrid place) {
  const int64_t i = place.row();
  if (i < a.rows) a.lse[i] = joined_lse(a, i);
  if (i >= a.targets) return;
  const int64_t row = a.target_rows[i];
  const int64_t share = ((int64_t{a.target_ids[i]} + 1) * a.shares - 1) / a.vocab;
  a.logprobs[i] = a.share_logprobs[i] + (a.share_lse[share * a.rows + row] - joined_lse(a, row));
}

}  // namespace

void logprobs(Queue& queue, const HeadChunk& a, float* logprobs, float* lse) {
  const bool is_wide = a.vocab % kVector == 0 && are_aligned(a.logits);
  launch(queue, {a.rows, 1, threads_for(a.vocab / kVector), sizeof(Exchange)},
         is_wide ? logprobs_kernel<kVector> : logprobs_kernel<1>, a, logprobs, lse);
}

void logits_grad(Queue& queue, const HeadChunk& a, const float* dlogprobs, const float* lse,
                 Out dlogits) {
  const bool is_wide = a.vocab % kVector == 0 && are_aligned(a.logits, dlogits);
  launch(queue, {a.rows, 1, threads_for(a.vocab / kVector)},
         is_wide ? logits_grad_kernel<kVector> : logits_grad_kernel<1>, a, dlogprobs, lse, dlogits);
}

void join_vocabulary(Queue& queue, const JoinVocabulary& a) {
  const PackGrid place(greater(a.rows, a.targets), 1, 1);
  launch(queue, place.grid(), join_vocabulary_kernel, a, place);
}

}  // namespace treadle::cuda::TREADLE_TARGET
