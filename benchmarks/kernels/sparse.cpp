// Latent attention, the indexer and experts, on the sizes of a small GLM-5 and of the published
// one.
#include <algorithm>
#include <random>
#include <vector>

#include "measure.h"

namespace treadle::cpu {
namespace {

struct Model {
  int64_t heads, key_width, value_width, nope, head_values, index_heads, index_dim, top;
};

constexpr Model kSmall{8, 80, 64, 48, 64, 4, 32, 128};
constexpr Model kPublished{64, 576, 512, 192, 256, 32, 128, 2048};

// random_floats is an arithmetic sequence, whose dot products would select keys in a pattern.
Buffer shuffled_floats(int64_t count) {
  static std::minstd_rand random;
  Buffer buffer = random_floats(count);
  std::shuffle(buffer.get(), buffer.get() + count, random);
  return buffer;
}

// The last range(0) queries of a sequence of range(1) tokens, and the keys that they select.
struct Sequence {
  Sequence(const benchmark::State& state, const Model& model)
      : m(model), queries(state.range(0)), keys(state.range(1)) {
    for (int64_t seen = keys - queries + 1; seen <= keys; ++seen) {
      selected_pairs += std::min(seen, m.top);
      if (seen > m.top) scored_pairs += seen;
    }
    select();
  }

  void select() { fastest().sparse.index_top_k(indexer, layout, m.top, positions.data()); }
  void attend() {
    fastest().sparse.latent_attention(q.get(), kv.get(), shape, layout, selection, out.get(),
                                      lse.get());
  }

  Model m;
  int64_t queries, keys, selected_pairs = 0, scored_pairs = 0;
  AttentionLayout layout = {
      {{0, static_cast<int32_t>(queries)}, {{0, static_cast<int32_t>(keys)}}}};
  Buffer q = random_floats(queries * m.heads * m.key_width), kv = random_floats(keys * m.key_width);
  Buffer out = random_floats(queries * m.heads * m.value_width);
  Buffer lse = random_floats(queries * m.heads);
  Buffer index_q = shuffled_floats(queries * m.index_heads * m.index_dim);
  Buffer index_k = shuffled_floats(keys * m.index_dim);
  Buffer index_w = shuffled_floats(queries * m.index_heads);
  std::vector<int32_t> positions = std::vector<int32_t>(queries * m.top);
  LatentShape shape{m.heads, m.key_width, m.value_width, keys, 0.0625f};
  Indexer indexer{index_q.get(), index_k.get(), index_w.get(), m.index_heads,
                  m.index_dim,   keys,          0.0625f};
  Selection selection{positions.data(), m.top};
};

void index_top_k(benchmark::State& state, const Model& m) {
  Sequence s(state, m);
  while (state.KeepRunning()) s.select();
  report_flops(state, 2 * s.scored_pairs * m.index_heads * m.index_dim);
}

void latent_attention(benchmark::State& state, const Model& m) {
  Sequence s(state, m);
  while (state.KeepRunning()) s.attend();
  report_flops(state, 2 * s.selected_pairs * m.heads * (m.key_width + m.value_width));
}

void latent_attention_grad(benchmark::State& state, const Model& m) {
  Sequence s(state, m);
  s.attend();
  const Buffer dout = random_floats(s.queries * m.heads * m.value_width);
  const Buffer dq = random_floats(s.queries * m.heads * m.key_width);
  const Buffer dkv = random_floats(s.keys * m.key_width);
  while (state.KeepRunning()) {
    fastest().sparse.latent_attention_grad(dout.get(), s.q.get(), s.kv.get(), s.out.get(),
                                           s.lse.get(), s.shape, s.layout, s.selection, dq.get(),
                                           dkv.get());
  }
  report_flops(state, 2 * s.selected_pairs * m.heads * (3 * m.key_width + 2 * m.value_width));
}

void indexer_loss(benchmark::State& state, const Model& m) {
  const Sequence s(state, m);
  const std::vector<float> weights(s.queries, 1);
  const Buffer dq = random_floats(s.queries * m.index_heads * m.index_dim);
  const Buffer dk = random_floats(s.keys * m.index_dim);
  const Buffer dw = random_floats(s.queries * m.index_heads);
  while (state.KeepRunning()) {
    fastest().sparse.indexer_loss(s.indexer, s.q.get(), s.kv.get(), s.shape, s.layout, s.selection,
                                  weights.data(), dq.get(), dk.get(), dw.get());
  }
  report_flops(state,
               2 * s.selected_pairs * (m.heads * m.key_width + 3 * m.index_heads * m.index_dim));
}

enum class Pass { forward, input_grad, weight_grad };

// The values' half of kv_b_proj, for range(0) tokens.
void head_linear(benchmark::State& state, const Model& m, Pass pass) {
  const int64_t tokens = state.range(0), rows = m.heads * (m.nope + m.head_values);
  const HeadBlocks blocks{m.heads, m.nope, m.head_values};
  const Buffer a = random_floats(tokens * m.heads * m.head_values);
  const Buffer b = random_floats(tokens * m.heads * m.value_width);
  const Buffer weights = random_floats(rows * m.value_width);
  const Matrix w{weights.get(), DType::f32, rows, m.value_width};
  const SparseKernels& set = fastest().sparse;
  while (state.KeepRunning()) {
    if (pass == Pass::forward) {
      set.head_linear(b.get(), tokens, w, blocks, false, a.get());
    } else if (pass == Pass::input_grad) {
      set.head_linear(a.get(), tokens, w, blocks, true, b.get());
    } else {
      set.head_linear_weight_grad(a.get(), b.get(), tokens, blocks, rows, w.columns, weights.get());
    }
  }
  report_flops(state, 2 * tokens * m.heads * m.head_values * m.value_width);
}

// The busiest expert has three times the rows of the idlest.
void grouped_linear(benchmark::State& state, Pass pass) {
  const int64_t experts = state.range(0), mean_rows = state.range(1);
  const int64_t out = state.range(2), in = state.range(3);
  std::vector<int32_t> offsets = {0};
  for (int64_t e = 0; e < experts; ++e) {
    offsets.push_back(offsets.back() + mean_rows / 2 + (2 * e + 1) * mean_rows / (2 * experts));
  }
  const Buffer x = random_floats(offsets.back() * in), y = random_floats(offsets.back() * out);
  const Buffer weights = random_floats(experts * out * in);
  const Matrix w{weights.get(), DType::f32, out, in};
  const SparseKernels& set = fastest().sparse;
  while (state.KeepRunning()) {
    if (pass == Pass::forward) {
      set.grouped_linear(x.get(), offsets, w, y.get());
    } else if (pass == Pass::input_grad) {
      set.grouped_linear_input_grad(y.get(), offsets, w, x.get());
    } else {
      set.grouped_linear_weight_grad(y.get(), x.get(), offsets, out, in, weights.get());
    }
  }
  report_flops(state, 2 * out * in * offsets.back());
}

using Benchmark = benchmark::internal::Benchmark;

void timed(Benchmark* b) { b->UseRealTime()->Unit(benchmark::kMicrosecond); }

void small_sequences(Benchmark* b) {
  b->ArgNames({"queries", "keys"})->Args({4096, 4096})->Args({1024, 40960})->Apply(timed);
}

void published_sequences(Benchmark* b) {
  b->ArgNames({"queries", "keys"})->Args({48, 16384})->Args({1, 16384})->Apply(timed);
}

void small_tokens(Benchmark* b) { b->ArgName("tokens")->Arg(4096)->Apply(timed); }
void published_tokens(Benchmark* b) { b->ArgName("tokens")->Arg(384)->Arg(1)->Apply(timed); }

void experts(Benchmark* b) {
  b->ArgNames({"experts", "rows", "out", "in"})->Args({16, 512, 256, 256});
  b->Args({16, 512, 256, 128})->Args({64, 4, 256, 256})->Apply(timed);
}

BENCHMARK_CAPTURE(index_top_k, small, kSmall)->Apply(small_sequences);
BENCHMARK_CAPTURE(index_top_k, published, kPublished)->Apply(published_sequences);
BENCHMARK_CAPTURE(latent_attention, small, kSmall)->Apply(small_sequences);
BENCHMARK_CAPTURE(latent_attention, published, kPublished)->Apply(published_sequences);
BENCHMARK_CAPTURE(latent_attention_grad, small, kSmall)->Apply(small_sequences);
BENCHMARK_CAPTURE(latent_attention_grad, published, kPublished)->Apply(published_sequences);
BENCHMARK_CAPTURE(indexer_loss, small, kSmall)->Apply(small_sequences);
BENCHMARK_CAPTURE(indexer_loss, published, kPublished)->Apply(published_sequences);
BENCHMARK_CAPTURE(head_linear, small, kSmall, Pass::forward)->Apply(small_tokens);
BENCHMARK_CAPTURE(head_linear, small_transposed, kSmall, Pass::input_grad)->Apply(small_tokens);
BENCHMARK_CAPTURE(head_linear, small_weight_grad, kSmall, Pass::weight_grad)->Apply(small_tokens);
BENCHMARK_CAPTURE(head_linear, published, kPublished, Pass::forward)->Apply(published_tokens);
BENCHMARK_CAPTURE(head_linear, published_transposed, kPublished, Pass::input_grad)
    ->Apply(published_tokens);
BENCHMARK_CAPTURE(head_linear, published_weight_grad, kPublished, Pass::weight_grad)
    ->Apply(published_tokens);
BENCHMARK_CAPTURE(grouped_linear, forward, Pass::forward)->Apply(experts);
BENCHMARK_CAPTURE(grouped_linear, input_grad, Pass::input_grad)->Apply(experts);
BENCHMARK_CAPTURE(grouped_linear, weight_grad, Pass::weight_grad)->Apply(experts);

}  // namespace
}  // namespace treadle::cpu
