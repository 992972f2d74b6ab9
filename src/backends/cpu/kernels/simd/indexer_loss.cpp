// The indexer's KL loss and its gradient, one query at a time.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/key_gradient.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr float kSmallestTarget = 1e-10f;

struct Arguments {
  Indexer indexer;
  const float* q;
  const float* kv;
  LatentShape shape;
  const float* weights;
  float* dq;
  float* dw;
};

struct Workspace {
  Scratch attention_pairs, index_pairs, queries, dqueries, latents, keys;
  Scratch by_pair, by_key, by_head;
};

class QueryLoss {
 public:
  QueryLoss(const Arguments& arguments, const KeySums& dk, Workspace& workspace)
      : args_(arguments),
        indexer_(arguments.indexer),
        shape_(arguments.shape),
        dk_(dk),
        workspace_(workspace),
        attention_pairs_(shape_.heads, shape_.key_width, workspace.attention_pairs),
        index_pairs_(indexer_.heads, indexer_.head_dim, workspace.index_pairs),
        queries_(indexer_.heads, indexer_.head_dim, workspace.queries),
        dqueries_(indexer_.heads, indexer_.head_dim, workspace.dqueries),
        latents_(arguments.kv, shape_.key_width, workspace.latents),
        keys_(indexer_.k, indexer_.head_dim, workspace.keys),
        head_weights_(workspace.by_head.reserve(index_pairs_.padded_heads())) {}

  // Returns the query's weighted loss.
  double run(const SelectedKeys& selected) {
    const int64_t query = selected.query;
    const int64_t width = indexer_.heads * indexer_.head_dim;
    float *const dq = args_.dq + query * width, *const dw = args_.dw + query * indexer_.heads;
    const float weight = args_.weights[query];
    if (weight == 0 || selected.rows.empty()) {
      std::fill_n(dq, width, 0.0f);
      std::fill_n(dw, indexer_.heads, 0.0f);
      return 0;
    }
    count_ = std::ssize(selected.rows);
    by_pair_ = workspace_.by_pair.reserve(
        count_ * std::max(attention_pairs_.padded_heads(), index_pairs_.padded_heads()));
    targets_ = workspace_.by_key.reserve(2 * round_up(count_, kLanes));
    scores_ = targets_ + round_up(count_, kLanes);

    find_targets(selected);
    find_scores(selected);
    const double loss = compare();
    differentiate_heads(weight * indexer_.scale, dw);
    queries_.read(indexer_.q + query * width, 1);
    dqueries_.set_zero();
    for_each_chunk(selected, [&](const Chunk& chunk) {
      const KeyTerm term{by_pair_ + chunk.first * index_pairs_.padded_heads(), &queries_};
      keys_.gather(chunk);
      mix_keys(term.by_pair, keys_, nullptr, dqueries_);
      add_to_keys({&term, 1}, chunk.rows, dk_);
    });
    dqueries_.write(dq, 1);
    return weight * loss;
  }

 private:
  void dot(KeyChunk& keys, const SelectedKeys& selected, const HeadPairs& heads) {
    for_each_chunk(selected, [&](const Chunk& chunk) {
      keys.gather(chunk);
      dot_with_keys(keys, heads, by_pair_ + chunk.first * heads.padded_heads());
    });
  }

  // The mean over the heads of attention's probabilities.
  void find_targets(const SelectedKeys& selected) {
    attention_pairs_.read(args_.q + selected.query * shape_.heads * shape_.key_width, shape_.scale);
    dot(latents_, selected, attention_pairs_);
    const int64_t stride = attention_pairs_.padded_heads(), count = count_;
    // The first vector of each key's pairs collects the probabilities of all vectors of heads.
    float* const sums = by_pair_;
    for (int64_t h = 0; h < stride; h += kLanes) {
      float* const pairs = by_pair_ + h;
      Vec peak = broadcast(-kInfinity), total = {};
      for (int64_t s = 0; s < count; ++s) peak = max(load(pairs + s * stride), peak);
      for_each_chunk(selected, [&](const Chunk& chunk) {
        Vec part = {};
        for (int64_t s = chunk.first; s < chunk.first + std::ssize(chunk.rows); ++s) {
          const Vec weight = exp(load(pairs + s * stride) - peak);
          store(pairs + s * stride, weight);
          part += weight;
        }
        total += part;
      });
      const Vec factor =
          first_lanes(1 / (total * static_cast<float>(shape_.heads)), shape_.heads - h);
      for (int64_t s = 0; s < count; ++s) {
        const Vec earlier = h == 0 ? Vec{} : load(sums + s * stride);
        store(sums + s * stride, fma(load(pairs + s * stride), factor, earlier));
      }
    }
    for (int64_t s = 0; s < count; ++s) targets_[s] = sum_of_lanes(load(sums + s * stride));
  }

  // The index scores. Each head's product with each key stays in by_pair_.
  void find_scores(const SelectedKeys& selected) {
    index_pairs_.read(indexer_.q + selected.query * indexer_.heads * indexer_.head_dim, 1);
    dot(keys_, selected, index_pairs_);
    const int64_t stride = index_pairs_.padded_heads();
    std::fill_n(head_weights_, stride, 0.0f);
    std::copy_n(indexer_.w + selected.query * indexer_.heads, indexer_.heads, head_weights_);
    for (int64_t s = 0; s < count_; ++s) {
      Vec sum = {};
      for (int64_t h = 0; h < stride; h += kLanes) {
        sum = fma(load(head_weights_ + h), max(Vec{}, load(by_pair_ + s * stride + h)), sum);
      }
      scores_[s] = sum_of_lanes(sum) * indexer_.scale;
    }
  }

  // Returns the divergence, and replaces the scores with its gradient in them.
  double compare() {
    const float peak = max_of(scores_, count_);
    double total = 0;
    for_each_vector(0, count_, [&](int64_t i, auto count) {
      total += sum_of_lanes(first_lanes(exp(load(scores_ + i, count) - peak), count));
    });
    const double lse = peak + std::log(total);
    double loss = 0;
    for (int64_t s = 0; s < count_; ++s) {
      loss += targets_[s] * (std::log(std::max(targets_[s], kSmallestTarget)) - (scores_[s] - lse));
    }
    const auto factor = static_cast<float>(1 / total);
    for_each_vector(0, count_, [&](int64_t i, auto count) {
      store(scores_ + i, exp(load(scores_ + i, count) - peak) * factor - load(targets_ + i, count));
    });
    return loss;
  }

  // Writes dw, and replaces each head's product with each key by the gradient in it.
  void differentiate_heads(float factor, float* dw) {
    const int64_t stride = index_pairs_.padded_heads();
    for_each_vector(0, indexer_.heads, [&](int64_t h, auto count) {
      const Vec weights = load(head_weights_ + h) * factor;
      Vec sum = {};
      for (int64_t s = 0; s < count_; ++s) {
        float* const pair = by_pair_ + s * stride + h;
        const Vec product = load(pair), dscore = broadcast(scores_[s]);
        sum = fma(dscore, max(Vec{}, product), sum);
        store(pair, product > 0 ? dscore * weights : Vec{});
      }
      store(dw + h, sum * factor, count);
    });
  }

  const Arguments& args_;
  const Indexer& indexer_;
  const LatentShape& shape_;
  const KeySums dk_;
  Workspace& workspace_;
  HeadPairs attention_pairs_, index_pairs_;
  HeadRows queries_, dqueries_;  // The indexer's.
  KeyChunk latents_, keys_;
  float* const head_weights_;  // Padded with zeros.
  int64_t count_ = 0;          // Of the selected keys.
  float* by_pair_ = nullptr;   // [count, padded heads], of attention and then of the indexer.
  float* targets_ = nullptr;   // [count]
  float* scores_ = nullptr;    // [count]
};

}  // namespace

double indexer_loss(const Indexer& indexer, const float* q, const float* kv,
                    const LatentShape& shape, std::span<const AttentionSegment> layout,
                    const Selection& selection, const float* weights, float* dq, float* dk,
                    float* dw) {
  const Arguments arguments{indexer, q, kv, shape, weights, dq, dw};
  KeyGradient gradient(layout, selection,
                       shape.key_width * ceil_div(shape.heads, kLanes) +
                           3 * indexer.head_dim * ceil_div(indexer.heads, kLanes));
  std::vector<double> losses(gradient.shares());
  gradient.compute(indexer.key_rows, indexer.head_dim, dk,
                   [&](int64_t share, std::span<const QueryRun> runs, const KeySums& sums) {
                     thread_local Workspace workspace;
                     QueryLoss one(arguments, sums, workspace);
                     double loss = 0;
                     for_each_query(runs, selection,
                                    [&](const SelectedKeys& keys) { loss += one.run(keys); });
                     losses[share] = loss;
                   });
  return std::accumulate(losses.begin(), losses.end(), 0.0);
}

TREADLE_SET_END
