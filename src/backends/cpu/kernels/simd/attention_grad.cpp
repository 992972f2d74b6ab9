// The backward pass of attention, recomputing the weights for a run of queries and a chunk of keys
// at a time.
//
// The list of (key head, run) pairs is cut into one share of equal cost for each thread. Many runs
// add to a key's gradient, so each share sums into buffers of its own, one for each key head that
// it meets, and a second pass adds those up in a fixed order.
#include <algorithm>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/query_blocks.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/functions.h"
#include "backends/cpu/kernels/simd/gemm/tile.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kBlockRows = 96;
constexpr int32_t kChunkKeys = 48;

struct Arguments {
  const float* dout;
  const float* q;
  const float* k;
  const float* v;
  const float* out;
  const float* lse;
  AttentionShape shape;
  float* dq;
};

// The runs of one key head that fall to one share.
struct Partial {
  int64_t share = 0;
  int64_t kv_head = 0;
  std::span<const QueryRun> runs;
  RowRange keys;        // Covers every key row that the runs see.
  float* dk = nullptr;  // [keys.length, padded_dim]
  float* dv = nullptr;
};

// A row is a (query, head) pair, as in the forward pass.
class RunGradient {
 public:
  RunGradient(const Arguments& arguments, const Partial& partial, const QueryRun& run)
      : args_(arguments),
        partial_(partial),
        run_(run),
        dim_(arguments.shape.head_dim),
        padded_dim_(round_up(dim_, kLanes)),
        group_(arguments.shape.heads / arguments.shape.kv_heads),
        rows_(run.queries.length * group_) {
    thread_local Scratch by_row, by_pair, by_key;
    queries_ = by_row.reserve(rows_ * (3 * padded_dim_ + 2));
    douts_ = queries_ + rows_ * padded_dim_;
    dqueries_ = douts_ + rows_ * padded_dim_;
    lse_ = dqueries_ + rows_ * padded_dim_;
    deltas_ = lse_ + rows_;
    weights_ = by_pair.reserve(2 * rows_ * kChunkKeys);
    dscores_ = weights_ + rows_ * kChunkKeys;
    chunk_ = by_key.reserve(kChunkKeys * padded_dim_);
  }

  void run() {
    load_rows();
    KeyCursor cursor(*run_.segment, run_.start());
    for (int32_t position = run_.start(); position < run_.last_keys();) {
      const RowRange keys = cursor.next(std::min(kChunkKeys, run_.last_keys() - position));
      add_chunk(keys, position);
      position += keys.length;
    }
    for_each_row([&](int64_t row, int64_t index) {
      const float* const from = dqueries_ + row * padded_dim_;
      float* const to = args_.dq + index * dim_;
      const float scale = args_.shape.scale;
      for_each_vector(0, dim_,
                      [&](int64_t i, auto count) { store(to + i, load(from + i) * scale, count); });
    });
  }

 private:
  // Calls body(row, its index in lse).
  template <class Body>
  void for_each_row(const Body& body) const {
    for (int64_t query = 0; query < run_.queries.length; ++query) {
      const int64_t index =
          (run_.queries.begin + query) * args_.shape.heads + partial_.kv_head * group_;
      for (int64_t h = 0; h < group_; ++h) body(query * group_ + h, index + h);
    }
  }

  void load_rows() {
    for_each_row([&](int64_t row, int64_t index) {
      Vec delta = {};
      for_each_vector(0, dim_, [&](int64_t i, auto count) {
        const int64_t from = index * dim_ + i, to = row * padded_dim_ + i;
        const Vec dout = load(args_.dout + from, count);
        delta = fma(dout, load(args_.out + from, count), delta);
        store(queries_ + to, load(args_.q + from, count) * args_.shape.scale);
        store(douts_ + to, dout);
        store(dqueries_ + to, Vec{});
      });
      deltas_[row] = sum_of_lanes(delta);
      lse_[row] = args_.lse[index];
    });
  }

  void add_chunk(RowRange keys, int32_t position) {
    const int64_t stride = args_.shape.kv_heads * dim_;
    const int64_t offset = keys.begin * stride + partial_.kv_head * dim_;
    const int64_t first_query = std::max(position + 1 - run_.first_keys, 0);
    const int64_t first = first_query * group_;  // Earlier rows see none of these keys.
    dot_with_keys(queries_, args_.k + offset, first, keys.length, weights_);
    dot_with_keys(douts_, args_.v + offset, first, keys.length, dscores_);
    for (int64_t query = first_query; query < run_.queries.length; ++query) {
      for (int64_t row = query * group_; row < (query + 1) * group_; ++row) {
        differentiate_softmax(row, keys.length, run_.start(static_cast<int32_t>(query)) - position,
                              run_.first_keys + query - position);
      }
    }
    const int64_t at = (keys.begin - partial_.keys.begin) * padded_dim_;
    add_to_keys(weights_, douts_, first, keys.length, partial_.dv + at);
    add_to_keys(dscores_, queries_, first, keys.length, partial_.dk + at);
    for (int64_t i = 0; i < keys.length; ++i) {
      copy_padded(args_.k + offset + i * stride, dim_, chunk_ + i * padded_dim_);
    }
    multiply({.a = dscores_ + first * kChunkKeys,
              .a_row_stride = kChunkKeys,
              .b = chunk_,
              .b_stride = padded_dim_,
              .c = dqueries_ + first * padded_dim_,
              .c_stride = padded_dim_,
              .depth = keys.length,
              .chain = Chain::add},
             rows_ - first, padded_dim_ / kLanes);
  }

  // by_pair = by_row * keys^T, from row `first` on.
  void dot_with_keys(const float* by_row, const float* keys, int64_t first, int64_t count,
                     float* by_pair) {
    const int64_t stride = args_.shape.kv_heads * dim_;
    transpose([&](int64_t i) { return keys + i * stride; }, count, dim_, chunk_, kChunkKeys);
    multiply({.a = by_row + first * padded_dim_,
              .a_row_stride = padded_dim_,
              .b = chunk_,
              .b_stride = kChunkKeys,
              .c = by_pair + first * kChunkKeys,
              .c_stride = kChunkKeys,
              .depth = dim_},
             rows_ - first, ceil_div(count, kLanes));
  }

  // Turns a row's scores into weights, and the weights' gradients into those of the scores. It
  // sees the keys [begin, end) of the chunk.
  void differentiate_softmax(int64_t row, int64_t count, int64_t begin, int64_t end) {
    float* const weights = weights_ + row * kChunkKeys;
    float* const dscores = dscores_ + row * kChunkKeys;
    const float lse = lse_[row], delta = deltas_[row];
    for (int64_t i = 0; i < count; i += kLanes) {
      const Vec weight = exp(load(weights + i) - lse);
      const auto seen = [&](Vec v) { return later_lanes(first_lanes(v, end - i), begin - i); };
      store(weights + i, seen(weight));
      store(dscores + i, seen(weight * (load(dscores + i) - delta)));
    }
  }

  // by_key += by_pair^T * by_row, from row `first` on.
  void add_to_keys(const float* by_pair, const float* by_row, int64_t first, int64_t count,
                   float* by_key) const {
    multiply({.a = by_pair + first * kChunkKeys,
              .a_row_stride = 1,
              .a_depth_stride = kChunkKeys,
              .b = by_row + first * padded_dim_,
              .b_stride = padded_dim_,
              .c = by_key,
              .c_stride = padded_dim_,
              .depth = rows_ - first,
              .chain = Chain::add},
             count, padded_dim_ / kLanes);
  }

  const Arguments& args_;
  const Partial& partial_;
  const QueryRun& run_;
  const int64_t dim_, padded_dim_, group_, rows_;
  float *queries_, *douts_, *dqueries_;  // [rows, padded_dim]; the queries are scaled.
  float *lse_, *deltas_;                 // [rows]; a delta is dout . out.
  float *weights_, *dscores_;            // [rows, kChunkKeys]
  float* chunk_;                         // Keys or values, transposed or not.
};

// Replaces `partials`; `pairs` is the sum over the runs.
void cut_into_shares(std::span<const QueryRun> runs, int64_t pairs, int64_t kv_heads,
                     int64_t shares, std::vector<Partial>& partials) {
  partials.clear();
  int64_t done = 0;
  for (int64_t kv_head = 0; kv_head < kv_heads; ++kv_head) {
    for (const QueryRun& run : runs) {
      const int64_t share = (done + run.pairs() / 2) * shares / (pairs * kv_heads);
      done += run.pairs();
      if (partials.empty() || partials.back().share != share ||
          partials.back().kv_head != kv_head) {
        partials.push_back({share, kv_head, {&run, 1}});
      } else {
        partials.back().runs = {partials.back().runs.data(), &run + 1};
      }
    }
  }
}

void give_buffers(std::span<Partial> partials, int64_t padded_dim) {
  int64_t rows = 0;
  for (Partial& partial : partials) {
    partial.keys = covered_keys(partial.runs);
    rows += partial.keys.length;
  }
  thread_local Scratch scratch;
  float* next = scratch.reserve(2 * rows * padded_dim);
  for (Partial& partial : partials) {
    partial.dk = next;
    partial.dv = partial.dk + partial.keys.length * padded_dim;
    next = partial.dv + partial.keys.length * padded_dim;
  }
}

// Rows [begin, end) of dk and dv.
void sum_partials(std::span<const Partial> partials, const AttentionShape& shape, int64_t begin,
                  int64_t end, float* dk, float* dv) {
  const int64_t dim = shape.head_dim, width = shape.kv_heads * dim;
  std::fill(dk + begin * width, dk + end * width, 0.0f);
  std::fill(dv + begin * width, dv + end * width, 0.0f);
  for (const Partial& partial : partials) {
    const int64_t last = std::min<int64_t>(end, partial.keys.end());
    for (int64_t row = std::max<int64_t>(begin, partial.keys.begin); row < last; ++row) {
      const int64_t from = (row - partial.keys.begin) * round_up(dim, kLanes);
      const int64_t to = row * width + partial.kv_head * dim;
      for_each_vector(0, dim, [&](int64_t i, auto count) {
        store(dk + to + i, load(dk + to + i, count) + load(partial.dk + from + i), count);
        store(dv + to + i, load(dv + to + i, count) + load(partial.dv + from + i), count);
      });
    }
  }
}

}  // namespace

void attention_grad(const float* dout, const float* q, const float* k, const float* v,
                    const float* out, const float* lse, const AttentionShape& shape,
                    std::span<const AttentionSegment> layout, float* dq, float* dk, float* dv) {
  if (shape.heads == 0) return;
  thread_local std::vector<QueryRun> runs;
  cut_into_runs(layout, std::max<int64_t>(kBlockRows * shape.kv_heads / shape.heads, 1), runs,
                shape.window);
  int64_t pairs = 0;
  for (const QueryRun& run : runs) pairs += run.pairs();
  const int64_t padded_dim = round_up(shape.head_dim, kLanes);
  const int64_t cost = 5 * pairs * shape.heads * padded_dim / kLanes, shares = threads_for(cost);

  thread_local std::vector<Partial> own_partials;
  cut_into_shares(runs, pairs, shape.kv_heads, shares, own_partials);
  give_buffers(own_partials, padded_dim);

  const std::span<const Partial> partials = own_partials;
  const Arguments arguments{dout, q, k, v, out, lse, shape, dq};
  parallel_tasks(shares, cost, [&](int64_t share) {
    for (const Partial& partial : partials) {
      if (partial.share != share) continue;
      std::fill_n(partial.dk, partial.keys.length * padded_dim, 0.0f);
      std::fill_n(partial.dv, partial.keys.length * padded_dim, 0.0f);
      for (const QueryRun& run : partial.runs) RunGradient(arguments, partial, run).run();
    }
  });
  parallel_for(
      shape.key_rows, 8 * shape.key_rows * shape.kv_heads * padded_dim / kLanes,
      [&](int64_t begin, int64_t end) { sum_partials(partials, shape, begin, end, dk, dv); });
}

TREADLE_SET_END
