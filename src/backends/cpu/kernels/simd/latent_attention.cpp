// Latent attention, one query at a time, with a running softmax over chunks of its selected keys.
//
// Chunks are counted from the query's first selected key and each head keeps to its own lane, so
// nothing depends on where the keys lie, on other queries or on how the heads are shared out.
#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/selected_keys.h"
#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/gathered.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kRunQueries = 32;

struct Workspace {
  Scratch queries, sums, keys, by_pair, by_head;
};

// Attends with shape.heads consecutive heads of a query.
class QueryAttention {
 public:
  QueryAttention(const float* kv, const LatentShape& shape, Workspace& workspace)
      : scale_(shape.scale),
        padded_heads_(round_up(shape.heads, kLanes)),
        query_floats_(shape.heads * shape.key_width),
        queries_(shape.heads, shape.key_width, workspace.queries),
        sums_(shape.heads, shape.value_width, workspace.sums),
        chunk_(kv, shape.key_width, workspace.keys),
        weights_(workspace.by_pair.reserve(kChunkKeys * padded_heads_)),
        peaks_(workspace.by_head.reserve(3 * padded_heads_)),
        totals_(peaks_ + padded_heads_),
        keep_(totals_ + padded_heads_) {}

  void run(const float* q, const SelectedKeys& keys, float* out, float* lse) {
    queries_.read(q, scale_);
    sums_.set_zero();
    const int64_t steps = std::ssize(keys.rows) * padded_heads_ / kLanes;
    NextRow next_q(q, query_floats_, steps), next_out(out, sums_.heads() * sums_.width(), steps);
    // Finite, or a chunk whose scores are all minus infinity would give NaN.
    std::fill_n(peaks_, padded_heads_, std::numeric_limits<float>::lowest());
    std::fill_n(totals_, padded_heads_, 0.0f);
    for_each_chunk(keys, [&](const Chunk& chunk) {
      chunk_.gather(chunk);
      dot_with_keys(chunk_, queries_, weights_);
      for (int64_t h = 0; h < padded_heads_; h += kLanes) {
        exponentiate(h, next_q, next_out);
      }
      mix_keys(weights_, chunk_, keep_, sums_);
    });
    for (int64_t h = 0; h < sums_.heads(); ++h) {
      const float* const from = sums_.row(h);
      float* const to = out + h * sums_.width();
      const float factor = keys.rows.empty() ? 0 : 1 / totals_[h];
      for_each_vector(0, sums_.width(), [=](int64_t i, auto count) {
        store(to + i, load(from + i) * factor, count);
      });
      lse[h] = peaks_[h] + std::log(totals_[h]);
    }
  }

 private:
  // Turns the chunk's scores into weights, for one vector of heads.
  void exponentiate(int64_t head, NextRow& next_q, NextRow& next_out) {
    const int64_t stride = padded_heads_;
    float *const begin = weights_ + head, *const end = begin + chunk_.size() * stride;
    const Vec earlier_peak = load(peaks_ + head);
    Vec peak = earlier_peak, total = {};
    for (const float* at = begin; at < end; at += stride) peak = max(load(at), peak);
    for (float* at = begin; at < end; at += stride) {
      const Vec weight = exp(load(at) - peak);
      store(at, weight);
      total += weight;
      next_q.step();
      next_out.step();
    }
    const Vec keep = exp(earlier_peak - peak);
    store(keep_ + head, keep);
    store(peaks_ + head, peak);
    store(totals_ + head, fma(load(totals_ + head), keep, total));
  }

  const float scale_;
  const int64_t padded_heads_, query_floats_;
  HeadPairs queries_;
  HeadRows sums_;
  KeyChunk chunk_;
  float* const weights_;  // [kChunkKeys, padded_heads]
  float* const peaks_;    // The largest score so far.
  float* const totals_;   // Of the weights so far, which are relative to the peak.
  float* const keep_;     // What the last chunk's peak scales earlier weights by.
};

}  // namespace

void latent_attention(const float* q, const float* kv, const LatentShape& shape,
                      std::span<const AttentionSegment> layout, const Selection& selection,
                      float* out, float* lse) {
  thread_local std::vector<QueryRun> own_runs;
  cut_into_runs(layout, kRunQueries, own_runs);
  const int64_t vectors = ceil_div(shape.heads, kLanes);
  const int64_t cost =
      selected_pairs(own_runs, selection) * vectors * (shape.key_width + shape.value_width);
  const int64_t threads = threads_for(cost);
  if (std::ssize(own_runs) < 4 * threads) cut_into_runs(layout, 1, own_runs);
  const std::span<const QueryRun> runs = own_runs;
  if (runs.empty()) return;

  // With fewer queries than threads, the heads are shared out too.
  const int64_t parts = std::min(vectors, ceil_div(threads, std::ssize(runs)));
  parallel_tasks(std::ssize(runs) * parts, cost, [&](int64_t task) {
    const int64_t part = task % parts, first = part_begin(vectors, parts, part) * kLanes;
    LatentShape own = shape;
    own.heads = std::min(part_begin(vectors, parts, part + 1) * kLanes, shape.heads) - first;
    thread_local Workspace workspace;
    QueryAttention attention(kv, own, workspace);
    // Later queries see more keys, and long tasks should come first.
    for_each_query(runs.subspan(runs.size() - 1 - task / parts, 1), selection,
                   [&](const SelectedKeys& keys) {
                     const int64_t index = keys.query * shape.heads + first;
                     attention.run(q + index * shape.key_width, keys,
                                   out + index * shape.value_width, lse + index);
                   });
  });
}

TREADLE_SET_END
