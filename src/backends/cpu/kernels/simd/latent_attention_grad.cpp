// The backward pass of latent attention, recomputing the weights for one query and a chunk of its
// selected keys at a time.
#include <algorithm>
#include <array>

#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/key_gradient.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

struct Arguments {
  const float* dout;
  const float* q;
  const float* kv;
  const float* out;
  const float* lse;
  LatentShape shape;
  float* dq;
};

struct Workspace {
  Scratch query_pairs, dout_pairs, queries, douts, dqueries, keys, by_pair, by_head;
};

class QueryGradient {
 public:
  QueryGradient(const Arguments& arguments, const KeySums& dkv, Workspace& workspace)
      : args_(arguments),
        shape_(arguments.shape),
        dkv_(dkv),
        padded_heads_(round_up(shape_.heads, kLanes)),
        query_pairs_(shape_.heads, shape_.key_width, workspace.query_pairs),
        dout_pairs_(shape_.heads, shape_.value_width, workspace.dout_pairs),
        queries_(shape_.heads, shape_.key_width, workspace.queries),
        douts_(shape_.heads, shape_.value_width, workspace.douts),
        dqueries_(shape_.heads, shape_.key_width, workspace.dqueries),
        chunk_(arguments.kv, shape_.key_width, workspace.keys),
        weights_(workspace.by_pair.reserve(2 * kChunkKeys * padded_heads_)),
        dscores_(weights_ + kChunkKeys * padded_heads_),
        lse_(workspace.by_head.reserve(2 * padded_heads_)),
        deltas_(lse_ + padded_heads_) {
    std::fill_n(lse_, 2 * padded_heads_, 0.0f);
  }

  void run(const SelectedKeys& keys) {
    const int64_t index = keys.query * shape_.heads,
                  steps = std::ssize(keys.rows) * padded_heads_ / kLanes;
    load_query(index);
    const auto next_row = [&](const float* tensor, int64_t width) {
      return NextRow(tensor + index * width, shape_.heads * width, steps);
    };
    NextRows next = {next_row(args_.q, shape_.key_width), next_row(args_.dq, shape_.key_width),
                     next_row(args_.out, shape_.value_width),
                     next_row(args_.dout, shape_.value_width)};
    const KeyTerm terms[] = {{dscores_, &queries_}, {weights_, &douts_}};
    for_each_chunk(keys, [&](const Chunk& chunk) {
      chunk_.gather(chunk);
      dot_with_keys(chunk_, query_pairs_, weights_);
      dot_with_keys(chunk_, dout_pairs_, dscores_);
      for (int64_t h = 0; h < padded_heads_; h += kLanes) {
        differentiate_softmax(h, chunk.rows, next);
      }
      mix_keys(dscores_, chunk_, nullptr, dqueries_);
      add_to_keys(terms, chunk.rows, dkv_);
    });
    dqueries_.write(args_.dq + index * shape_.key_width, shape_.scale);
  }

 private:
  using NextRows = std::array<NextRow, 4>;

  // `index` is that of its first head in lse.
  void load_query(int64_t index) {
    const int64_t width = shape_.value_width;
    const float* const q = args_.q + index * shape_.key_width;
    const float *const dout = args_.dout + index * width, *const out = args_.out + index * width;
    queries_.read(q, shape_.scale);
    query_pairs_.read(q, shape_.scale);
    douts_.read(dout, 1);
    dout_pairs_.read(dout, 1);
    dqueries_.set_zero();
    for (int64_t h = 0; h < shape_.heads; ++h) {
      Vec delta = {};
      for_each_vector(h * width, (h + 1) * width, [&](int64_t i, auto count) {
        delta = fma(load(dout + i, count), load(out + i, count), delta);
      });
      deltas_[h] = sum_of_lanes(delta);
      lse_[h] = args_.lse[index + h];
    }
  }

  // Turns scores into weights, and the weights' gradients into those of the scores, for one vector
  // of heads.
  void differentiate_softmax(int64_t head, std::span<const int32_t> rows, NextRows& next) {
    const Vec lse = load(lse_ + head), delta = load(deltas_ + head);
    float *const weights = weights_ + head, *const dscores = dscores_ + head;
    const int64_t stride = padded_heads_;
    for (int64_t s = 0, i = 0; s < std::ssize(rows); ++s, i += stride) {
      TREADLE_UNROLL
      for (NextRow& row : next) row.step();
      prefetch(address_of(dkv_.row(rows[s])));
      prefetch(address_of(dkv_.row(rows[s])) + kLineBytes);
      const Vec weight = exp(load(weights + i) - lse);
      store(weights + i, weight);
      store(dscores + i, weight * (load(dscores + i) - delta));
    }
  }

  const Arguments& args_;
  const LatentShape& shape_;
  const KeySums dkv_;
  const int64_t padded_heads_;
  HeadPairs query_pairs_, dout_pairs_;  // Here and below, the queries are scaled.
  HeadRows queries_, douts_, dqueries_;
  KeyChunk chunk_;
  float *const weights_, *const dscores_;  // [kChunkKeys, padded_heads]
  float *const lse_, *const deltas_;       // [padded_heads]; a delta is dout . out.
};

}  // namespace

void latent_attention_grad(const float* dout, const float* q, const float* kv, const float* out,
                           const float* lse, const LatentShape& shape,
                           std::span<const AttentionSegment> layout, const Selection& selection,
                           float* dq, float* dkv) {
  const Arguments arguments{dout, q, kv, out, lse, shape, dq};
  KeyGradient gradient(layout, selection, 5 * shape.key_width * ceil_div(shape.heads, kLanes));
  gradient.compute(shape.key_rows, shape.key_width, dkv,
                   [&](int64_t, std::span<const QueryRun> runs, const KeySums& sums) {
                     thread_local Workspace workspace;
                     QueryGradient one(arguments, sums, workspace);
                     for_each_query(runs, selection,
                                    [&](const SelectedKeys& keys) { one.run(keys); });
                   });
}

TREADLE_SET_END
