// Attention over a forest, for one block of queries and one key head at a time.
//
// A row is a (query, head) pair. Scores are laid out by position in the sequence, whatever rows the
// keys come from; a score is one chain over the channels, and an output one chain over exactly the
// positions that its query sees. So nothing depends on ranges, on blocks or on unseen keys.
#include <algorithm>
#include <bit>
#include <cmath>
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
  const float* q;
  const float* k;
  const float* v;
  AttentionShape shape;
  float* out;
  float* lse;
};

// Query heads that read one key head.
struct Heads {
  int64_t first;
  int64_t count;
};

struct Row {
  int64_t index;  // In lse.
  int32_t start;  // It sees the positions [start, keys).
  int32_t keys;
  float total;  // Of its unnormalised weights.
};

// The rows [first_row, end_row) of a block against the keys at positions [first_key, end_key).
struct Patch {
  const AttentionSegment* segment;
  int64_t first_row;
  int64_t end_row;
  int32_t first_key;
  int32_t end_key;
};

struct Workspace {
  std::vector<Row> rows;
  std::vector<Patch> patches;  // Those of a row are in order of position.
  Scratch queries, scores, sums, chunk;
};

int32_t first_seen(const QueryBlock& block) {
  int32_t first = INT32_MAX;
  for (const QueryRun& run : block.runs) first = std::min(first, run.start());
  return first;
}

class BlockAttention {
 public:
  BlockAttention(const Arguments& arguments, const QueryBlock& block, Heads heads,
                 Workspace& workspace)
      : args_(arguments),
        dim_(arguments.shape.head_dim),
        padded_dim_(round_up(dim_, kLanes)),
        kv_head_(heads.first / (arguments.shape.heads / arguments.shape.kv_heads)),
        rows_(workspace.rows),
        patches_(workspace.patches) {
    lay_out(block, heads);
    const auto rows = static_cast<int64_t>(rows_.size());
    queries_ = workspace.queries.reserve(rows * padded_dim_);
    scores_ = workspace.scores.reserve(rows * score_stride_);
    sums_ = workspace.sums.reserve(rows * padded_dim_);
    chunk_ = workspace.chunk.reserve(kChunkKeys * padded_dim_);
  }

  void run() {
    load_queries();
    for (const Patch& patch : patches_) score(patch);
    exponentiate();
    for (const Patch& patch : patches_) mix_values(patch);
    store_outputs();
  }

 private:
  void lay_out(const QueryBlock& block, Heads own) {
    const int64_t heads = args_.shape.heads, group = own.count;
    rows_.clear();
    origin_ = first_seen(block);
    patches_.assign(1,
                    {block.runs[0].segment, 0, block.queries * group, origin_, block.shared_keys});
    int32_t most_keys = 0;
    for (const QueryRun& run : block.runs) {
      const auto first_row = static_cast<int64_t>(rows_.size());
      for (int32_t i = 0; i < run.queries.length; ++i) {
        const int64_t index = (run.queries.begin + i) * heads + own.first;
        for (int64_t h = 0; h < group; ++h)
          rows_.push_back({index + h, run.start(i), run.first_keys + i, 0});
      }
      patches_.push_back({run.segment, first_row, first_row + run.queries.length * group,
                          std::max(block.shared_keys, run.start()), run.last_keys()});
      most_keys = std::max(most_keys, run.last_keys());
    }
    // Room for a last vector that starts anywhere.
    score_stride_ = odd_lines(most_keys - origin_ + kLanes);
  }

  float* scores_of(int64_t row, int32_t key) const {
    return scores_ + row * score_stride_ + (key - origin_);
  }

  void load_queries() {
    float* to = queries_;
    for (const Row& row : rows_) {
      const float* const from = args_.q + row.index * dim_;
      for_each_vector(0, dim_, [&](int64_t i, auto count) {
        store(to + i, load(from + i, count) * args_.shape.scale);
      });
      to += padded_dim_;
    }
    std::fill_n(sums_, rows_.size() * padded_dim_, 0.0f);
  }

  // Where this head of each of the next `count` keys begins, in k and in v.
  void locate_keys(KeyCursor& cursor, int32_t count, int64_t* offsets) const {
    for (int32_t done = 0; done < count;) {
      const RowRange range = cursor.next(count - done);
      for (int64_t row = range.begin; row < range.end(); ++row) {
        offsets[done++] = (row * args_.shape.kv_heads + kv_head_) * dim_;
      }
    }
  }

  void score(const Patch& patch) {
    KeyCursor cursor(*patch.segment, patch.first_key);
    int64_t offsets[kChunkKeys];
    for (int32_t key = patch.first_key; key < patch.end_key; key += kChunkKeys) {
      const int32_t count = std::min(kChunkKeys, patch.end_key - key);
      locate_keys(cursor, count, offsets);
      transpose([&](int64_t i) { return args_.k + offsets[i]; }, count, dim_, chunk_, kChunkKeys);
      int64_t row = patch.first_row;
      while (rows_[row].keys <= key) ++row;
      multiply({.a = queries_ + row * padded_dim_,
                .a_row_stride = padded_dim_,
                .b = chunk_,
                .b_stride = kChunkKeys,
                .c = scores_of(row, key),
                .c_stride = score_stride_,
                .depth = dim_},
               patch.end_row - row, ceil_div(count, kLanes));
    }
  }

  // A row's vectors start at the first key that it sees.
  void exponentiate() {
    for (int64_t index = 0; Row & row : rows_) {
      float* const scores = scores_of(index++, row.start);
      const int64_t seen = row.keys - row.start, padded = round_up(seen, kLanes),
                    last = padded - kLanes;
      store(scores + last, first_lanes(load(scores + last), seen - last, -kInfinity));
      const float* const sinks = args_.shape.sinks;
      const float sink = sinks ? sinks[row.index % args_.shape.heads] : -kInfinity;
      const float peak = std::max(max_of(scores, padded), sink);
      Vec total = {};
      for (int64_t i = 0; i < padded; i += kLanes) {
        const Vec weights = exp(load(scores + i) - peak);
        store(scores + i, weights);
        total += weights;
      }
      row.total = sum_of_lanes(total) + (sinks ? std::exp(sink - peak) : 0);
      args_.lse[row.index] = peak + std::log(row.total);
    }
  }

  void mix_values(const Patch& patch) {
    // A single tile of rows would use a copy only once.
    if (patch.end_row - patch.first_row <= kTileRows && dim_ == padded_dim_) {
      const int64_t stride = args_.shape.kv_heads * dim_;
      int32_t key = patch.first_key;
      return for_each_key_range(*patch.segment, key, patch.end_key, [&](RowRange rows) {
        mix_tile(patch.first_row, patch.end_row, key, rows.length,
                 args_.v + rows.begin * stride + kv_head_ * dim_, stride);
        key += rows.length;
      });
    }
    KeyCursor cursor(*patch.segment, patch.first_key);
    int64_t offsets[kChunkKeys];
    for (int32_t key = patch.first_key; key < patch.end_key; key += kChunkKeys) {
      const int32_t count = std::min(kChunkKeys, patch.end_key - key);
      locate_keys(cursor, count, offsets);
      for (int32_t i = 0; i < count; ++i) {
        copy_padded(args_.v + offsets[i], dim_, chunk_ + i * padded_dim_);
      }
      for (int64_t row = patch.first_row; row < patch.end_row; row += kTileRows) {
        mix_tile(row, std::min(row + kTileRows, patch.end_row), key, count, chunk_, padded_dim_);
      }
    }
  }

  // Adds the `count` values from position `key` to the sums of rows [first, end). Masking
  // by a weight of zero would not do: it lets in a later key's NaN.
  void mix_tile(int64_t first, int64_t end, int32_t key, int32_t count, const float* values,
                int64_t stride) {
    const auto seen_by = [&](int64_t row) {
      return std::pair(std::clamp(rows_[row].start - key, 0, count),
                       std::clamp(rows_[row].keys - key, 0, count));
    };
    const auto extend = [&](int64_t row, int64_t rows, int32_t from, int32_t to) {
      if (from >= to) return;
      multiply({.a = scores_of(row, key + from),
                .a_row_stride = score_stride_,
                .b = values + from * stride,
                .b_stride = stride,
                .c = sums_ + row * padded_dim_,
                .c_stride = padded_dim_,
                .depth = to - from,
                .chain = Chain::extend},
               rows, padded_dim_ / kLanes);
    };
    // What each row sees of [from, to), neighbours that see the same together.
    const auto extend_each = [&](int32_t from, int32_t to) {
      for (int64_t row = first, next = first; from < to && row < end; row = next) {
        while (next < end && seen_by(next) == seen_by(row)) ++next;
        extend(row, next - row, std::max(from, seen_by(row).first),
               std::min(to, seen_by(row).second));
      }
    };
    int32_t common_begin = 0, common_end = count;
    for (int64_t row = first; row < end; ++row) {
      common_begin = std::max(common_begin, seen_by(row).first);
      common_end = std::min(common_end, seen_by(row).second);
    }
    extend_each(0, common_begin);
    extend(first, end - first, common_begin, common_end);
    extend_each(std::max(common_begin, common_end), count);
  }

  void store_outputs() const {
    const float* from = sums_;
    for (const Row& row : rows_) {
      float* const to = args_.out + row.index * dim_;
      const float total = row.total;
      for_each_vector(0, dim_,
                      [&](int64_t i, auto count) { store(to + i, load(from + i) / total, count); });
      from += padded_dim_;
    }
  }

  const Arguments& args_;
  const int64_t dim_, padded_dim_, kv_head_;
  std::vector<Row>& rows_;
  std::vector<Patch>& patches_;
  int32_t origin_ = 0;  // The position of the first column of scores.
  int64_t score_stride_ = 0;
  float* queries_ = nullptr;  // [rows, padded_dim], scaled.
  float* scores_ = nullptr;   // [rows, score_stride]
  float* sums_ = nullptr;     // [rows, padded_dim]
  float* chunk_ = nullptr;    // Keys as [dim, kChunkKeys], or values as [kChunkKeys, padded_dim].
};

// In decoding, keys and values come from memory, which delivers whole rows faster than one head of
// each. This reads a block's rows, as far as they can stay in cache. Prefetches would be dropped.
void fetch_keys(const Arguments& args, const QueryBlock& block) {
  const int64_t width = args.shape.kv_heads * args.shape.head_dim;
  int64_t floats_left = 1 << 20;
  const auto fetch = [&](RowRange rows) {
    floats_left -= 2 * width * rows.length;
    if (floats_left < 0) return;
    // Four streams keep more lines on their way than two.
    const int64_t first = rows.begin * width, half = rows.length * width / 2;
    for (int64_t i = first; i < first + half; i += kLineBytes / 4) {
      for (const float* at : {args.k + i, args.v + i, args.k + half + i, args.v + half + i}) {
        asm volatile("" : : "r"(std::bit_cast<uint32_t>(*at)));
      }
    }
  };
  for_each_key_range(*block.runs[0].segment, first_seen(block), block.shared_keys, fetch);
  for (const QueryRun& run : block.runs) {
    for_each_key_range(*run.segment, std::max(block.shared_keys, run.start()), run.last_keys(),
                       fetch);
  }
}

}  // namespace

void attention(const float* q, const float* k, const float* v, const AttentionShape& shape,
               std::span<const AttentionSegment> layout, float* out, float* lse) {
  if (shape.heads == 0) return;
  int64_t queries = 0, pairs = 0;
  for (const AttentionSegment& segment : layout) {
    queries += segment.queries.length;
    pairs += int64_t{segment.queries.length} *
             std::min(segment.num_keys(), shape.window ? shape.window : INT32_MAX);
  }
  const int64_t cost = pairs * shape.heads * ceil_div(4 * shape.head_dim, kLanes);
  const int64_t threads = threads_for(cost);
  // Blocks shrink until each thread has one.
  const int64_t max_queries =
      std::max<int64_t>(1, std::min(kBlockRows * shape.kv_heads / shape.heads,
                                    ceil_div(queries * shape.kv_heads, threads)));
  thread_local std::vector<QueryRun> runs;
  thread_local std::vector<QueryBlock> own_blocks;
  cut_into_runs(layout, max_queries, runs, shape.window);
  join_siblings(runs, max_queries, own_blocks);

  const std::span<const QueryBlock> blocks = own_blocks;
  const auto count = static_cast<int64_t>(blocks.size());
  const Arguments arguments{q, k, v, shape, out, lse};
  const bool decodes = queries == std::ssize(layout);
  const bool takes_all_heads = decodes && (count % threads == 0 || count > 4 * threads);
  // Where there are more threads than blocks and key heads, each query head is a task.
  const int64_t group = count * shape.kv_heads < threads ? 1 : shape.heads / shape.kv_heads;
  const int64_t heads_per_task = takes_all_heads ? shape.heads : group;
  parallel_tasks(count * shape.heads / heads_per_task, cost, [&](int64_t task) {
    thread_local Workspace workspace;
    const int64_t first = task * heads_per_task;
    // Later queries see more keys, and long tasks should come first.
    const QueryBlock& block = blocks[count - 1 - first / shape.heads];
    if (takes_all_heads) fetch_keys(arguments, block);
    for (int64_t i = first; i < first + heads_per_task; i += group) {
      BlockAttention(arguments, block, {i % shape.heads, group}, workspace).run();
    }
  });
}

TREADLE_SET_END
