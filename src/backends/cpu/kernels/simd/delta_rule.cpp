// The gated delta rule, a token at a time, so that no result depends on where segments are cut.
//
// The columns of a head's state are independent. A block of them, [key_dim, kColumns], stays in L1
// while it goes through a whole tree.
#include <algorithm>
#include <cmath>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kVectors = 4, kColumns = kVectors * kLanes;
// The backward pass keeps a state this often, and holds those between in L2.
constexpr int32_t kChunk = 16;

// One row of a block. Columns past the head's end hold zeros.
struct Row {
  Vec v[kVectors];
};

template <class Body>
[[gnu::always_inline]] inline void each(const Body& body) {
  TREADLE_UNROLL
  for (int64_t j = 0; j < kVectors; ++j) body(j);
}

using Tree = std::vector<int32_t>;  // Its segments, parents first.

std::vector<Tree> trees_of(const DeltaRule& rule) {
  std::vector<Tree> trees;
  std::vector<size_t> tree_of;
  for (int32_t index = 0; index < std::ssize(rule.layout); ++index) {
    const int32_t parent = rule.parents.empty() ? -1 : rule.parents[index];
    tree_of.push_back(parent < 0 ? trees.size() : tree_of[parent]);
    (parent < 0 ? trees.emplace_back() : trees[tree_of.back()]).push_back(index);
  }
  return trees;
}

int64_t cost_of(const DeltaRule& rule) {
  int64_t tokens = 0;
  for (const AttentionSegment& segment : rule.layout) tokens += segment.queries.length;
  return 6 * tokens * rule.heads * rule.key_dim * rule.value_dim / kLanes;
}

// Some columns of one head.
class Block {
 public:
  Block(const DeltaRule& rule, int64_t head, int64_t first_column)
      : rule_(rule),
        head_(head),
        first_(first_column),
        columns_(std::min(kColumns, rule.value_dim - first_column)),
        rows_(rule.key_dim) {}

  int64_t size() const { return rows_ * kColumns; }

  // Takes the state over a token, and returns v - A^T k. `after` may be `before`, and `out` null.
  Row advance(int64_t token, const float* before, float* after, float* out) const {
    const float *const k = rule_.k + key_at(token), *const q = rule_.q + key_at(token);
    const float decay = std::exp(rule_.g[head_at(token)]);
    Row error = read(rule_.v + value_at(token)), update = {}, sum = {};
    for (int64_t i = 0; i < rows_; ++i) {
      const Vec key = broadcast(k[i]);
      each([&](int64_t j) {
        sum.v[j] = fma(load(before + i * kColumns + j * kLanes), key, sum.v[j]);
      });
    }
    each([&](int64_t j) {
      error.v[j] -= sum.v[j] * decay;
      update.v[j] = error.v[j] * rule_.beta[head_at(token)];
      sum.v[j] = Vec{};
    });
    for (int64_t i = 0; i < rows_; ++i) {
      const Vec key = broadcast(k[i]), query = broadcast(q[i]);
      each([&](int64_t j) {
        const int64_t at = i * kColumns + j * kLanes;
        const Vec state = fma(key, update.v[j], load(before + at) * decay);
        store(after + at, state);
        sum.v[j] = fma(state, query, sum.v[j]);
      });
    }
    if (out) write(out + value_at(token), sum);
    return error;
  }

  // Takes the state's gradient back over a token.
  void retreat(int64_t token, const float* before, const float* after, const Row& error,
               const float* douts, float* dstate, const DeltaRuleGrads& grads) const {
    const int64_t keys = key_at(token), head = head_at(token);
    const float *const k = rule_.k + keys, *const q = rule_.q + keys;
    const float decay = std::exp(rule_.g[head]), beta = rule_.beta[head];
    const Row dout = read(douts + value_at(token));
    Row dupdate = {}, dv = {};
    for (int64_t i = 0; i < rows_; ++i) {
      const Vec key = broadcast(k[i]), query = broadcast(q[i]);
      Vec dq = {};
      each([&](int64_t j) {
        const int64_t at = i * kColumns + j * kLanes;
        const Vec d = fma(query, dout.v[j], load(dstate + at));
        store(dstate + at, d);
        dupdate.v[j] = fma(d, key, dupdate.v[j]);
        dq = fma(load(after + at), dout.v[j], dq);
      });
      grads.dq[keys + i] += sum_of_lanes(dq);
    }
    Vec dbeta = {}, dg = {};
    each([&](int64_t j) {
      dv.v[j] = dupdate.v[j] * beta;
      dbeta = fma(dupdate.v[j], error.v[j], dbeta);
    });
    for (int64_t i = 0; i < rows_; ++i) {
      const Vec key = broadcast(-k[i]);
      Vec written = {}, recalled = {}, kept = {};
      each([&](int64_t j) {
        const int64_t at = i * kColumns + j * kLanes;
        const Vec d = load(dstate + at), state = load(before + at);
        const Vec earlier = fma(key, dv.v[j], d) * decay;
        store(dstate + at, earlier);
        written = fma(d, error.v[j], written);
        recalled = fma(state, dv.v[j], recalled);
        kept = fma(earlier, state, kept);
      });
      grads.dk[keys + i] += sum_of_lanes(written * beta - recalled * decay);
      dg += kept;
    }
    write(grads.dv + value_at(token), dv);
    grads.dbeta[head] += sum_of_lanes(dbeta);
    grads.dg[head] += sum_of_lanes(dg);
  }

  // In a slot, each block lies whole, without padding.
  float* in_slot(int64_t slot) const {
    return rule_.slots.states + ((slot * rule_.heads + head_) * rule_.value_dim + first_) * rows_;
  }
  bool is_full() const { return columns_ == kColumns; }
  void unpack(const float* slot, float* state) const {
    for (int64_t i = 0; i < rows_; ++i)
      std::fill(std::copy_n(slot + i * columns_, columns_, state + i * kColumns),
                state + (i + 1) * kColumns, 0.0f);
  }
  void pack(const float* state, float* slot) const {
    for (int64_t i = 0; i < rows_; ++i)
      std::copy_n(state + i * kColumns, columns_, slot + i * columns_);
  }

 private:
  int64_t head_at(int64_t token) const { return token * rule_.heads + head_; }
  int64_t value_at(int64_t token) const { return head_at(token) * rule_.value_dim + first_; }
  int64_t key_at(int64_t token) const {
    return head_at(token) / (rule_.heads / rule_.key_heads) * rows_;
  }

  Row read(const float* from) const {
    Row row = {};
    is_full() ? std::memcpy(&row, from, sizeof(row))
              : std::memcpy(&row, from, columns_ * sizeof(float));
    return row;
  }
  void write(float* to, Row row) const {
    is_full() ? std::memcpy(to, &row, sizeof(row))
              : std::memcpy(to, &row, columns_ * sizeof(float));
  }

  const DeltaRule& rule_;
  const int64_t head_, first_, columns_, rows_;
};

void decode(const DeltaRule& rule, const Block& block, RowRange rows, float* out) {
  thread_local Scratch scratch;
  const int32_t from = rule.slots.from[rows.begin];
  float* const slot = block.in_slot(rule.slots.to[rows.begin]);
  float* const state = block.is_full() ? slot : scratch.reserve(block.size());
  const float* before = state;
  if (from < 0) {
    std::fill_n(state, block.size(), 0.0f);
  } else if (block.is_full()) {
    before = block.in_slot(from);
  } else {
    block.unpack(block.in_slot(from), state);
  }
  for (int64_t token = rows.begin; token < rows.end(); ++token, before = state)
    block.advance(token, before, state, out);
  if (!block.is_full()) block.pack(state, slot);
}

// A state for each segment of a tree.
class SegmentStates {
 public:
  SegmentStates(const Tree& tree, const Block& block, Scratch& scratch)
      : tree_(tree), size_(block.size()), states_(scratch.reserve(std::ssize(tree) * size_)) {}
  float* of(int32_t segment) const {
    return states_ + (std::ranges::lower_bound(tree_, segment) - tree_.begin()) * size_;
  }

 private:
  const Tree& tree_;
  int64_t size_;
  float* states_;
};

// If there are `checkpoints`, each chunk's first state goes there, one after another.
void run_tree(const DeltaRule& rule, const Block& block, const Tree& tree, float* out,
              float* checkpoints) {
  thread_local Scratch scratch;
  const SegmentStates ends(tree, block, scratch);
  for (int32_t index : tree) {
    float* const state = ends.of(index);
    const int32_t parent = rule.parents[index];
    parent < 0 ? std::fill_n(state, block.size(), 0.0f)
               : std::copy_n(ends.of(parent), block.size(), state);
    const RowRange rows = rule.layout[index].queries;
    for (int32_t i = 0; i < rows.length; ++i) {
      if (checkpoints && i % kChunk == 0)
        checkpoints = std::copy_n(state, block.size(), checkpoints);
      block.advance(rows.begin + i, state, state, out);
    }
  }
}

void run_tree_back(const DeltaRule& rule, const Block& block, const Tree& tree, const float* dout,
                   const DeltaRuleGrads& grads) {
  thread_local Scratch kept, between, by_segment;
  const int64_t size = block.size();
  int64_t chunks = 0;
  for (int32_t index : tree) chunks += ceil_div(rule.layout[index].queries.length, kChunk);
  float* const checkpoints = kept.reserve(chunks * size);
  run_tree(rule, block, tree, nullptr, checkpoints);

  float* const states = between.reserve(kChunk * size);
  const SegmentStates dstates(tree, block, by_segment);
  std::fill_n(dstates.of(tree[0]), std::ssize(tree) * size, 0.0f);
  Row errors[kChunk];
  for (auto index = tree.rbegin(); index != tree.rend(); ++index) {
    const RowRange rows = rule.layout[*index].queries;
    float* const dstate = dstates.of(*index);
    for (int64_t chunk = ceil_div(rows.length, kChunk); chunk-- > 0;) {
      const int64_t first = rows.begin + chunk * kChunk,
                    count = std::min<int64_t>(kChunk, rows.end() - first);
      const float* const start = checkpoints + --chunks * size;
      const auto before = [&](int64_t i) { return i == 0 ? start : states + (i - 1) * size; };
      for (int64_t i = 0; i < count; ++i)
        errors[i] = block.advance(first + i, before(i), states + i * size, nullptr);
      for (int64_t i = count; i-- > 0;)
        block.retreat(first + i, before(i), states + i * size, errors[i], dout, dstate, grads);
    }
    if (const int32_t parent = rule.parents[*index]; parent >= 0) {
      float* const sum = dstates.of(parent);
      for (int64_t i = 0; i < size; i += kLanes) store(sum + i, load(sum + i) + load(dstate + i));
    }
  }
}

}  // namespace

void delta_rule(const DeltaRule& rule, float* out) {
  const std::vector<Tree> trees = trees_of(rule);
  parallel_tasks(std::ssize(trees) * rule.heads, cost_of(rule), [&](int64_t task) {
    const Tree& tree = trees[task / rule.heads];
    for (int64_t column = 0; column < rule.value_dim; column += kColumns) {
      const Block block(rule, task % rule.heads, column);
      rule.slots.states ? decode(rule, block, rule.layout[tree[0]].queries, out)
                        : run_tree(rule, block, tree, out, nullptr);
    }
  });
}

// The heads that read one key head add to the same gradients, and so make one task.
void delta_rule_grad(const DeltaRule& rule, const float* dout, const DeltaRuleGrads& grads) {
  const std::vector<Tree> trees = trees_of(rule);
  const int64_t group = rule.heads / rule.key_heads;
  parallel_tasks(std::ssize(trees) * rule.key_heads, 4 * cost_of(rule), [&](int64_t task) {
    for (int64_t head = task % rule.key_heads * group, end = head + group; head < end; ++head) {
      for (int64_t column = 0; column < rule.value_dim; column += kColumns) {
        run_tree_back(rule, Block(rule, head, column), trees[task / rule.key_heads], dout, grads);
      }
    }
  });
}

TREADLE_SET_END
