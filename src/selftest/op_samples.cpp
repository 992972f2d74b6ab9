#include "selftest/op_samples.h"

#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "backends/aten/cudnn.h"
#include "backends/packed.h"
#include "ops/attention.h"
#include "ops/dispatch.h"
#include "ops/divergence.h"
#include "ops/experts.h"
#include "ops/fused.h"
#include "ops/head.h"
#include "ops/latent_attention.h"
#include "ops/losses.h"
#include "ops/low_rank.h"
#include "ops/norm.h"
#include "ops/recurrent.h"
#include "ops/replace_rows.h"
#include "ops/rope.h"
#include "ops/sources.h"
#include "ops/unpack.h"
#include "passes/differentiate.h"
#include "passes/remove_dead_nodes.h"

namespace treadle {
namespace {

Type type_of(const Tensor& tensor) {
  const DType dtype = dtype_of(tensor);
  Shape shape = tensor.sizes().vec();
  if (!shape.empty()) shape.back() = elements_in(dtype, shape.back());
  return {dtype, {shape.begin(), shape.end()}};
}

class SampleMaker {
 public:
  SampleMaker(DType dtype, uint64_t seed)
      : dtype_(dtype), sizes_(seed), generator_(at::detail::createCPUGenerator(seed)) {
    // A prompt with three children, one of them with a child of its own, and a lone root.
    for (int32_t parent : {-1, 0, 0, 0, 2, -1}) forest_.add_segment(Tokens(size(1, 21)), parent);
    t_ = std::ssize(forest_.tokens);
    add_row_ops();
    add_products();
    add_attention();
    add_latent_attention();
    add_recurrent();
    add_experts();
    add_head();
    add_losses();
    add_shares();
    add_fused(2 * size(4, 20));
    add_frozen_weights();
  }

  void add_real_widths() {
    forest_ = {};
    for (int32_t parent : {-1, 0, 0, -1}) forest_.add_segment(Tokens(size(20, 70)), parent);
    t_ = std::ssize(forest_.tokens);
    add_real_rows();
    add_fused(/*head_dim=*/64);
    add_real_attention(t_, t_);
    add_many_latent_heads();
    add_long_attention();

    // Five samples, whose pages lie scattered behind a prompt that some of them share.
    constexpr int32_t kPage = 16, kPages = 80;
    AttentionLayout layout;
    for (int32_t page = 0; int32_t pages : {0, 1, 4, 11, 35}) {
      const auto row = static_cast<int32_t>(layout.size());
      AttentionSegment& segment = layout.emplace_back(AttentionSegment{{row, 1}, {}});
      if (pages > 1) segment.keys.push_back({kPages * kPage, 37});
      for (int32_t i = 0; i <= pages; ++i)
        segment.keys.push_back({page++ * 7 % kPages * kPage, i < pages ? kPage : row + 1});
    }
    decoding_ = layout;
    add_real_attention(std::ssize(layout), kPages * kPage + 37);
    // And a prompt that joins them.
    decoding_->push_back({{5, 30}, {{kPages * kPage, 37}}});
    add_grouped_attention(35, kPages * kPage + 37);
  }

  std::vector<OpSample> samples;

 private:
  int64_t size(int64_t least, int64_t most) {
    return least + static_cast<int64_t>(sizes_() % (most - least + 1));
  }
  Tensor normal(const Shape& shape, double stddev = 1) {
    return at::empty(shape, scalar_type(dtype_)).normal_(0, stddev, generator_);
  }
  Tensor wide_normal(const Shape& shape, double stddev = 1) {
    return at::empty(shape, scalar_type(ops::wide(dtype_))).normal_(0, stddev, generator_);
  }
  Tensor ids(int64_t count, int64_t end) {
    return at::empty({count}, at::kInt).random_(0, end, generator_);
  }
  template <typename T>
  void add(T op, std::vector<Tensor> inputs, std::vector<size_t> varying) {
    samples.push_back({std::string(op.name()), std::make_shared<const T>(std::move(op)),
                       std::move(inputs), std::move(varying), forest_.attention_layout()});
    // Rounding may decide between a head's two best tokens.
    if (std::is_same_v<T, ops::LogProbHead> && dtype_ == DType::bf16) samples.back().outputs = 3;
    if (!decoding_) return;
    samples.back().varying.clear();
    samples.back().layout = *decoding_;
    samples.back().outputs = 1;
  }

  void add_row_ops() {
    const int64_t d = 2 * size(4, 20);
    const Tensor x = normal({t_, 3 * d}), y = normal({t_, 3 * d});
    add(ops::Add(), {x, y}, {0, 1});
    add(ops::View(Type(dtype_, {3 * t_, d})), {x}, {0});
    add(ops::Keys(), {x}, {0});
    add(ops::Scale(0.3), {x}, {0});
    add(ops::RepeatHeads(3), {x}, {0});
    add(ops::Concat(3), {x, normal({t_, 6})}, {0, 1});
    add(ops::Split(3, {d - 3, 3}), {x}, {0});
    add(ops::Gather(dtype_), {x, ids(50, t_)}, {0});
    add(ops::ScatterAdd(7, /*frozen_row=*/2), {x, ids(t_, 7)}, {});
    add(ops::CacheWrite(), {normal({2 * t_, 3 * d}), x, at::arange(t_, at::kInt).flip(0) * 2}, {});
    for (auto f : {ops::Nonlinearity::silu, ops::Nonlinearity::gelu, ops::Nonlinearity::gelu_tanh,
                   ops::Nonlinearity::relu, ops::Nonlinearity::sigmoid}) {
      add(ops::Activation(f), {x * 3}, {0});
      add(ops::Activation(f), {x * 3, y}, {0, 1});
    }
    for (const Tensor& factor : {y, wide_normal({t_, 1}), wide_normal({1})})
      add(ops::Multiply(), {x, factor}, {0, 1});
    add(ops::SoftCap(2), {wide_normal({t_, d}, 2)}, {});
    add(ops::ClampedSwiglu(1.7, 2.001), {x * 2}, {0});
    add(ops::Norm(1e-5, false), {x, wide_normal({3 * d})}, {0, 1});
    add(ops::Norm(1e-5, false), {x, wide_normal({d})}, {0, 1});
    add(ops::Norm(1e-5, true), {x + 2, wide_normal({3 * d}), wide_normal({3 * d})}, {0, 1, 2});
    ops::RopeTable table({1, 0.1F, 0.003F}, 1.2, ops::wide(dtype_));
    add(table, {ids(t_, 100000)}, {});
    table.boost = 0.1;
    table.boost_period = 8192;
    add(table, {ids(t_, 100000)}, {});
    add(ops::Rope(d), {x, wide_normal({t_, d})}, {0});
    add(ops::Rope(d, /*offset=*/2, /*interleaved=*/true), {x, wide_normal({t_, d - 4})}, {0});
  }

  void add_frozen_weights() {
    const int64_t rows = size(1, 30), block = dtype_bytes(DType::mxfp4);
    add(ops::Unpack(dtype_), {quantize_nf4(normal({rows * 128})).view({rows, -1})}, {});
    const Tensor bytes = at::empty({2, rows, 3 * block}, scalar_type(DType::mxfp4));
    bytes.random_(-128, 128, generator_)
        .view({-1, block})
        .select(1, 0)
        .random_(120, 127, generator_);
    add(ops::Unpack(dtype_), {bytes}, {});
    add(ops::ReplaceRows({4, -1, 1}), {normal({6, 5}), wide_normal({3, 5})}, {1});
  }

  void add_products() {
    const int64_t k = size(1, 300), n = size(1, 100);
    const Tensor w = normal({n, k}, 0.2);
    add(ops::Linear(), {normal({t_, k}), w, wide_normal({n})}, {0, 1, 2});
    add(ops::Linear(), {normal({1, k}), w}, {0, 1});
    add(ops::Linear(), {normal({0, k}), w}, {0, 1});
    add(ops::Linears(3), {normal({t_, k}), w, normal({n + 3, k}, 0.2), w * 2}, {});
    add(ops::Linears(2), {normal({2, k}), w, w * 2, wide_normal({n}), wide_normal({n})}, {});
    add(ops::LinearAdd(ops::Linear()), {normal({t_, n}), normal({t_, k}), w, wide_normal({n})}, {});
    add(ops::LinearInputGradAdd(ops::LinearInputGrad()), {normal({t_, k}), normal({t_, n}), w}, {});
    add(ops::AddLowRank(0.5), {w, wide_normal({3, k}), wide_normal({n, 3})}, {0, 1, 2});
    if (dtype_ == DType::bf16) {
      add(ops::Linear(/*widens=*/true), {normal({t_, k}), w}, {0, 1});
      add(ops::Linear(), {normal({t_, k}), wide_normal({n, k})}, {0, 1});
      add(ops::Gather::embedding(dtype_, 1), {w, ids(t_, n)}, {0});
    }
    if (dtype_ == DType::f32) {
      add(ops::Linear(), {normal({t_, k}), w.to(at::kBFloat16)}, {0, 1});
      add(ops::Gather(dtype_), {w.to(at::kBFloat16), ids(t_, n)}, {0});
    }
  }

  void add_attention() {
    for (const auto& [heads, kv_heads] : {std::pair(6, 2), std::pair(2, 2)}) {
      const int64_t d = size(2, 70);
      add(ops::Attention(d, 1 / std::sqrt(d)),
          {normal({t_, heads * d}), normal({t_, kv_heads * d}), normal({t_, kv_heads * d})},
          {0, 1, 2});
      std::vector<Tensor> inputs = samples.back().inputs;
      // Under a window of 1 two gradients are 0, and bf16's errors are taken relative to them.
      const int64_t window = std::max<int64_t>(size(1, 30), dtype_ == DType::bf16 ? 2 : 1);
      add(ops::Attention(d, 1 / std::sqrt(d), window), inputs, {0, 1, 2});
      inputs.push_back(wide_normal({heads}, 2));
      add(ops::Attention(d, 1 / std::sqrt(d), heads == kv_heads ? 0 : 9), inputs, {0, 1, 2, 3});
    }
  }

  void add_recurrent() {
    const int64_t channels = size(1, 70), heads = 4, key_dim = size(2, 20), value_dim = size(1, 70);
    const Tensor x = normal({t_, channels}), g = -wide_normal({t_, heads}).abs();
    const std::vector<Tensor> conv = {x, normal({channels, 4}), wide_normal({channels})};
    const std::vector<Tensor> rule = {
        normal({t_, 2 * key_dim}), normal({t_, 2 * key_dim}, 0.7 / std::sqrt(key_dim)),
        normal({t_, heads * value_dim}), g, wide_normal({t_, heads}).sigmoid()};
    add(ops::ShortConv(), {x, normal({channels, 2})}, {0, 1});
    add(ops::ShortConv(), conv, {0, 1, 2});
    add(ops::LogDecay(), {wide_normal({t_, heads}, 4), wide_normal({heads}), wide_normal({heads})},
        {0, 1, 2});
    add(ops::DeltaRule(key_dim), rule, {0, 1, 2, 3, 4});
  }

  // What an earlier op of the same layer would give.
  Tensor last_output(int index) const {
    return samples.back().run(reference_, false).at("output." + std::to_string(index));
  }

  void add_latent_attention() {
    const int64_t heads = size(1, 10), value = size(2, 40), width = value + 6, rows = size(1, 20);
    const Tensor up = normal({heads * (rows + 5), value}, 0.2);
    add(ops::HeadLinear(heads, 5, rows, false), {normal({t_, heads * value}), up}, {0, 1});
    add(ops::HeadLinear(heads, 0, rows, true), {normal({t_, heads * rows}), up}, {0, 1});

    // Few index heads, so that many scores tie at zero.
    const int64_t d = size(2, 20);
    std::vector<Tensor> indexer = {normal({t_, 2 * d}), normal({t_, d}), normal({t_, 2})};
    add(ops::IndexTopK(7), indexer, {});
    const Tensor selection = last_output(0), q = normal({t_, heads * width}),
                 kv = normal({t_, width});
    add(ops::LatentAttention(value, 0.2), {q, kv}, {0, 1});
    add(ops::LatentAttention(value, 0.2), {q, kv, selection}, {0, 1});
    indexer.insert(indexer.end(), {wide_normal({t_}).abs(), q, kv});
    add(ops::IndexerLoss(0.2), indexer, {0, 1, 2});
    indexer.push_back(selection);
    add(ops::IndexerLoss(0.2), indexer, {0, 1, 2});
  }

  void add_experts() {
    constexpr int64_t kExperts = 12, kChosen = 3;
    const Tensor logits = wide_normal({t_, kExperts}), bias = wide_normal({kExperts}, 0.3);
    bias[5].fill_(-9);  // An expert without tokens.
    add(ops::SelectExperts(ops::Scoring::softmax, kChosen), {logits.round()}, {});
    add(ops::SelectExperts(ops::Scoring::sigmoid, kChosen, 4, 2), {logits, bias}, {});
    const Tensor chosen = last_output(0);
    for (auto scoring : {ops::Scoring::sigmoid, ops::Scoring::softmax}) {
      add(ops::ExpertWeights(scoring, true, 2.5), {logits, chosen}, {0});
      add(ops::ExpertWeights(scoring, false, 1), {logits, chosen}, {0});
      add(ops::BalanceLoss(scoring, kChosen), {logits, ids(90, t_), ids(90, 3)}, {0});
    }
    add(ops::SortByExpert(kExperts), {chosen}, {});
    const Tensor places = last_output(1), offsets = last_output(2);
    const Tensor routed = normal({kChosen * t_, size(1, 70)});
    add(ops::GroupedLinear(),
        {routed, normal({kExperts, size(1, 50), routed.size(1)}, 0.2), offsets}, {0, 1});
    add(ops::GroupedBias(), {routed, normal({kExperts, routed.size(1)}), offsets}, {0, 1});
    add(ops::Combine(), {routed, wide_normal({t_, kChosen}), places}, {0, 1});
  }

  void add_head() {
    const int64_t d = size(4, 40), vocab = size(50, 300), rows = 37, targets = 60;
    ops::LogProbHead head(0.7);
    head.chunk_rows = 8;
    head.kept_elements = 20 * vocab;  // Two chunks are kept, and three computed again.
    add(head,
        {normal({rows, d}), normal({vocab, d}, 0.3), std::get<0>(ids(targets, rows).sort()),
         ids(targets, vocab)},
        {0, 1});
    head.soft_cap = 1.5;
    add(head, samples.back().inputs, {0, 1});
    for (double beta : {0.0, 0.3, 1.0}) {
      ops::Divergence divergence(0.7, beta);
      divergence.chunk_rows = 8;
      divergence.soft_cap = beta == 0 ? 0 : 1.5;
      divergence.teacher_soft_cap = beta == 1 ? 0 : 2;
      add(divergence,
          {normal({rows, d}), normal({vocab, d}, 0.3), wide_normal({rows, d + 3}),
           normal({vocab, d + 3}, 0.3)},
          {0, 1});
    }

    const Tensor logits = wide_normal({rows, vocab}, 2);
    const Tensor uniforms = at::empty({targets}, at::kDouble).uniform_(0, 1, generator_);
    add(ops::Sample(), {logits, ids(targets, rows), uniforms, sampling_rules(rows)}, {});
  }

  // Each kind twice in a row.
  static Tensor sampling_rules(int64_t rows) {
    const std::vector<double> kinds = {0.7, 0, 1,   0, 1.3, 12, 0.8, 0,   1, 1,  1,   0,
                                       1,   0, 0.5, 0, 1.5, 0,  1,   0.1, 2, 50, 0.9, 0.3};
    const Tensor places = at::arange(rows, at::kLong).floor_divide(2) % 6;
    return to_tensor(kinds).view({-1, ops::Sample::kRuleWidth}).index_select(0, places);
  }

  void add_losses() {
    const Tensor logprobs = -wide_normal({t_}).abs(), weights = wide_normal({t_}).abs();
    const Tensor sequences = ids(t_, 5), advantages = wide_normal({5}).index_select(0, sequences);
    add(ops::CrossEntropy(), {logprobs, weights}, {0});
    for (bool per_sequence : {false, true}) {
      ops::PolicyLoss loss;
      loss.low = 0.1;
      loss.high = 0.15;
      loss.beta = 0.3;
      loss.per_sequence = per_sequence;
      add(loss,
          {logprobs, weights, logprobs + wide_normal({t_}, 0.4), logprobs + wide_normal({t_}, 0.4),
           advantages, sequences},
          {0});
      loss.off_policy_threshold = 0.01;
      add(loss, samples.back().inputs, {0});
      loss.cispo_cap = 1.1;
      add(loss, samples.back().inputs, {0});
    }
    ops::PreferenceLoss preference;
    preference.beta = 0.6;
    preference.smoothing = 0.1;
    preference.sigmoid = preference.hinge = preference.robust = 0.5;
    preference.sigmoid_norm = preference.ipo = preference.apo_zero = 0.8;
    const Tensor answers = at::arange(t_, at::kInt) % 6;
    add(preference, {logprobs, wide_normal({6}).index_select(0, answers) - t_ / 8.0, answers}, {0});
  }

  void add_fused(int64_t head_dim) {
    const int64_t d = 2 * head_dim;
    const Tensor x = normal({t_, d}), y = normal({t_, d}), weight = wide_normal({d});
    add(ops::AddNorm({1e-5, false}), {x, y, weight}, {});
    add(ops::AddNorm({1e-5, true}), {x, y, weight, wide_normal({d})}, {});
    add(ops::NormGradAdd({1e-5, false}), {normal({t_, d}), x, weight, y}, {});
    add(ops::RopeCacheWrite(ops::Rope(head_dim)),
        {normal({2 * t_, d}), x, at::arange(t_, at::kInt).flip(0) * 2, wide_normal({t_, head_dim})},
        {});
    add(ops::GatedHalves(ops::Nonlinearity::silu), {x * 3}, {0});
  }

  // Long enough for cuDNN, in both calls, and with every size to be padded.
  void add_long_attention() {
    forest_ = {};
    forest_.add_segment(Tokens(30), -1);
    for (int64_t length : {aten::Cudnn::kLeastQueries + 1, int64_t{20}})
      forest_.add_segment(Tokens(length), 0);
    const int64_t t = std::ssize(forest_.tokens);
    add(ops::Attention(64, 0.125), {normal({t, 128}), normal({t, 64}), normal({t, 64})}, {0, 1, 2});
  }

  // A GPU takes many heads in another way than few.
  void add_many_latent_heads() {
    constexpr int64_t kHeads = 64, kWidth = 576;
    add(ops::LatentAttention(512, 0.06), {normal({2, kHeads * kWidth}), normal({40, kWidth})},
        {0, 1});
    samples.back().layout = {{.queries = {0, 2}, .keys = {{0, 40}}}};
  }

  void add_real_rows() {
    constexpr int64_t kHidden = 1024, kHead = 128, kVocab = 5000, kExperts = 64, kChosen = 8;
    const Tensor x = normal({t_, kHidden}), table = wide_normal({t_, kHead});
    add(ops::Norm(1e-6, false), {x, wide_normal({kHidden})}, {0, 1});
    add(ops::Norm(1e-6, false), {x, wide_normal({kHead})}, {0, 1});
    add(ops::Rope(kHead), {x, table}, {0});
    add(ops::Activation(ops::Nonlinearity::silu), {x, normal({t_, kHidden})}, {0, 1});
    add(ops::Gather::embedding(dtype_), {x, ids(50, t_)}, {0});
    add(ops::CacheWrite(), {normal({2 * t_, kHidden}), x, at::arange(t_, at::kInt).flip(0) * 2},
        {});
    add(ops::Linear(), {x, normal({kHead, kHidden}, 0.03)}, {0, 1});

    const Tensor narrow = normal({t_, 64}), logits = wide_normal({t_, kExperts});
    add(ops::SelectExperts(ops::Scoring::sigmoid, kChosen), {logits, wide_normal({kExperts})}, {});
    add(ops::SortByExpert(kExperts), {last_output(0)}, {});
    const Tensor places = last_output(1), offsets = last_output(2);
    const Tensor routed = normal({kChosen * t_, 64});
    add(ops::GroupedLinear(), {routed, normal({kExperts, 32, 64}, 0.2), offsets}, {0, 1});
    add(ops::Combine(), {routed, wide_normal({t_, kChosen}), places}, {0, 1});

    add(ops::LogProbHead(1),
        {narrow, normal({kVocab, 64}, 0.3), at::arange(t_, at::kInt), ids(t_, kVocab)}, {0, 1});
    const Tensor uniforms = at::empty({8}, at::kDouble).uniform_(0, 1, generator_);
    add(ops::Sample(), {wide_normal({4, kVocab}, 4), ids(8, 4), uniforms, sampling_rules(4)}, {});
  }

  void add_grouped_attention(int64_t queries, int64_t keys) {
    for (const auto& [kv_heads, d] : {std::pair<int64_t, int64_t>(2, 128), {4, 64}}) {
      add(ops::Attention(d, 1 / std::sqrt(d)),
          {normal({queries, 4 * d}), normal({keys, kv_heads * d}), normal({keys, kv_heads * d})},
          {0, 1, 2});
    }
    std::vector<Tensor> inputs = samples.back().inputs;
    inputs.push_back(wide_normal({4}));
    add(ops::Attention(64, 0.125, /*window=*/24), inputs, {0, 1, 2, 3});
  }

  void add_real_attention(int64_t queries, int64_t keys) {
    add_grouped_attention(queries, keys);
    // Small integers, whose sums are exact in any order.
    constexpr int64_t kHeads = 16, kWidth = 576, kIndexHeads = 32, kIndexWidth = 128;
    std::vector<Tensor> indexer = {normal({queries, kIndexHeads * kIndexWidth}).round(),
                                   normal({keys, kIndexWidth}).round(),
                                   normal({queries, kIndexHeads}).round()};
    add(ops::IndexTopK(64), indexer, {});
    const Tensor selection = last_output(0), q = normal({queries, kHeads * kWidth}),
                 kv = normal({keys, kWidth});
    add(ops::LatentAttention(512, 0.06), {q, kv, selection}, {0, 1});
    if (decoding_) add(ops::LatentAttention(512, 0.06), {q, kv}, {});
  }

  // As a rank with a share of the vocabulary, or of the experts, would.
  void add_shares() {
    constexpr int64_t kShares = 3, kVocab = 50, kRows = 9, kTargets = 20;
    add(ops::JoinVocabulary(ops::LogProbHead(1), kShares, kVocab, {}, {}),
        {wide_normal({kTargets}), wide_normal({kShares * kRows}), ids(kTargets, kRows),
         ids(kTargets, kVocab), normal({kRows, 4}), normal({kVocab / kShares, 4})},
        {});
    const Tensor best = wide_normal({kShares * kRows, 2});
    best.select(1, 1).copy_(ids(kShares * kRows, 2));
    add(ops::IsLikeliest(2 * kShares, kShares),
        {best, ids(kTargets, kRows), ids(kTargets, 2 * kShares)}, {});
    const Tensor arriving = ids(4 * kShares, 5);
    add(ops::PlanRoute(kShares, arriving.sum().item<int64_t>()), {ids(4 * kShares, 5), arriving},
        {});
  }

  DType dtype_;
  Backend reference_ = Backend::for_device(at::kCPU, "reference");
  std::optional<AttentionLayout> decoding_;
  std::mt19937_64 sizes_;
  at::Generator generator_;
  Forest forest_;
  int64_t t_ = 0;
};

std::pair<Graph, Feed> program_of(const OpSample& sample, bool with_backward) {
  const auto& [label, op, inputs, varying, layout, outputs] = sample;
  Graph graph;
  Feed feed{.sizes = {{symbols::kKeys, inputs[0].size(0)}}, .layout = layout};
  const auto add_input = [&](const std::string& name, const Tensor& tensor, const Type& type) {
    feed.inputs[name] = tensor.clone();  // A cache is written in place.
    return graph.add(ops::Input(name, type));
  };
  Values in;
  for (const Tensor& tensor : inputs) {
    in.push_back(add_input(std::to_string(in.size()), tensor, type_of(tensor)));
  }
  const Values out = graph.append(op, in);
  for (size_t i = 0; i < std::min(out.size(), outputs); ++i)
    graph.results()["output." + std::to_string(i)] = out[i];

  if (with_backward && !varying.empty()) {
    const Type type = graph.type(out[0]);
    const Tensor dy = at::empty(type.shape(feed.sizes), scalar_type(type.dtype()))
                          .normal_(0, 1, at::detail::createCPUGenerator(0));
    const Value seed = graph.results()["dy"] = add_input("dy", dy, type);
    Values wanted;
    for (size_t i : varying) wanted.push_back(in[i]);
    const Values gradients = differentiate(graph, {{out[0], seed}}, wanted);
    for (size_t i = 0; i < varying.size(); ++i) {
      graph.results()["gradient." + std::to_string(varying[i])] = gradients[i];
    }
  }
  remove_dead_nodes(graph);
  return {std::move(graph), std::move(feed)};
}

}  // namespace

TensorMap OpSample::run(const Backend& backend, bool with_backward) const {
  auto [graph, feed] = program_of(*this, with_backward);
  return on_host(Executor(std::move(graph), backend).run(feed));
}

std::set<std::string> OpSample::op_names() const {
  const Graph graph = program_of(*this, /*with_backward=*/true).first;
  std::set<std::string> names;
  for (const Node& node : graph.nodes()) {
    if (!node.as<ops::Input>()) names.emplace(node.op->name());
  }
  return names;
}

std::vector<OpSample> op_samples(DType dtype, uint64_t seed) {
  return SampleMaker(dtype, seed).samples;
}

std::vector<OpSample> device_op_samples(DType dtype, uint64_t seed) {
  SampleMaker maker(dtype, seed);
  maker.add_real_widths();
  return maker.samples;
}

}  // namespace treadle
