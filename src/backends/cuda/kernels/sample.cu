// Drawing tokens, with a block for each draw. Probabilities are fixed-point numbers, in which the
// likeliest token has 2^40.
#include "backends/cuda/kernels/ranking.cuh"
#include "backends/cuda/kernels/set.cuh"
#include "backends/cuda/kernels/softmax.cuh"

namespace treadle::cuda::TREADLE_TARGET {
namespace {

constexpr float kUnit = 0x1p40F;
constexpr int kMaxVocab = 1 << 23;  // So that the weights' sum fits 64 bits.

struct Rule {
  float inverse_temperature;
  int64_t top_k;
  double top_p;
  float min_p;
};

template <int V>
DEVICE int likeliest(In logits, int vocab, Exchange& exchange) {
  const Ranking ranking(vocab, logits.is_bf16);
  uint64_t best = ~uint64_t{0};
  for_each_pack<V>(logits, vocab, [&](int first, const Pack<V>& values) {
#pragma unroll
    for (int i = 0; i < V; ++i) best = lesser(best, ranking.rank(values[i], first + i));
  });
  return ranking.place(block_reduce(best, Min(), exchange));
}

template <int V>
DEVICE int draw(const Sample& a, const Rule& rule, In logits, float peak, double uniform,
                Histogram& histogram) {
  const Ranking ranking(a.vocab, logits.is_bf16);
  uint64_t last_kept = ~uint64_t{0};
  float least = 0;
  const auto weigh = [&](float logit, uint64_t rank) {
    const float share = fast_exp(tempered(logit, rule.inverse_temperature) - peak);
    return rank <= last_kept && share > 0 && share >= least ? static_cast<uint64_t>(share * kUnit)
                                                            : 0;
  };
  if (rule.top_k > 0 && rule.top_k < a.vocab) {
    last_kept = kth_rank<V>(logits, a.vocab, ranking, rule.top_k, histogram);
  }
  if (rule.top_p < 1) {
    const auto need = [&](uint64_t total) {
      const auto part = static_cast<uint64_t>(ceil(rule.top_p * static_cast<double>(total)));
      return greater(lesser(part, total), uint64_t{1});
    };
    last_kept =
        lesser(last_kept, last_needed_rank<V>(logits, a.vocab, ranking, weigh, need, histogram));
  }
  least = rule.min_p;

  // In order of id: first the run of ids in which the uniform number falls, then the id.
  const int run_bits = greater(bits_for(a.vocab) - Histogram::kBits, bits_for(V));
  histogram.clear();
  for_each_pack<V>(logits, a.vocab, [&](int first, const Pack<V>& values) {
    uint64_t sum = 0;
#pragma unroll
    for (int i = 0; i < V; ++i) sum += weigh(values[i], ranking.rank(values[i], first + i));
    histogram.add(first >> run_bits, sum);
  });
  const Histogram::Found run = histogram.find([&](uint64_t total) {
    const auto passed = static_cast<uint64_t>(uniform * static_cast<double>(total));
    return greater(lesser(passed + 1, total), uint64_t{1});
  });

  const int first = run.bin << run_bits, end = lesser(first + (1 << run_bits), a.vocab);
  histogram.clear();
  for (int id = first + thread_index(); id < end; id += block_threads()) {
    const float logit = load_one(logits + id);
    histogram.add(id - first, weigh(logit, ranking.rank(logit, id)));
  }
  return first + histogram.find([&](uint64_t) { return run.needed; }).bin;
}

template <int V>
__global__ void __launch_bounds__(kMaxThreads, 1) sample_kernel(Sample a) {
  Histogram& histogram = *shared_memory<Histogram>();
  const int64_t index = blockIdx.x;
  const In logits = a.logits + int64_t{a.rows[index]} * a.vocab;
  const double* given = a.rules + int64_t{a.rows[index]} * 4;
  const Rule rule{static_cast<float>(1 / given[0]), static_cast<int64_t>(given[1]), given[2],
                  static_cast<float>(given[3])};
  const RowStatistics row =
      row_statistics<V>(logits, a.vocab, rule.inverse_temperature, histogram.exchange);
  const int token = rule.top_k == 1
                        ? likeliest<V>(logits, a.vocab, histogram.exchange)
                        : draw<V>(a, rule, logits, row.peak, a.uniforms[index], histogram);
  if (thread_index() > 0) return;
  a.tokens[index] = token;
  store_one(a.logprobs + index,
            tempered(load_one(logits + token), rule.inverse_temperature) - row.lse);
  store_one(a.entropy + index, row.entropy);
}

}  // namespace

bool sample(Queue& queue, const Sample& a) {
  if (a.vocab > kMaxVocab) return false;
  const bool is_wide = a.vocab % kVector == 0 && are_aligned(a.logits);
  launch(queue, {a.draws, 1, threads_for(a.vocab / kVector), sizeof(Histogram)},
         is_wide ? sample_kernel<kVector> : sample_kernel<1>, a);
  return true;
}

}  // namespace treadle::cuda::TREADLE_TARGET
