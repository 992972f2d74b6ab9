#include <algorithm>
#include <cmath>
#include <numeric>

#include "cpu/forests.h"

namespace treadle::cpu {
namespace {

struct Problem {
  AttentionShape shape;
  AttentionLayout layout;
  Floats q, k, v;

  int64_t query_width() const { return shape.heads * shape.head_dim; }
  int64_t key_width() const { return shape.kv_heads * shape.head_dim; }
};

template <class Vector>
struct Results {
  Vector out, lse, dq, dk, dv;
};

Problem make_problem(AttentionShape shape, const std::vector<Node>& forest, std::mt19937& random) {
  Problem p{shape, training_layout(forest)};
  const int32_t rows = count_queries(p.layout);
  p.shape.key_rows = rows;
  p.shape.scale = 1 / std::sqrt(static_cast<float>(shape.head_dim));
  const auto normal = [&](int64_t width) {
    Floats x(rows * width);
    std::normal_distribution<float> distribution;
    for (float& value : x) value = distribution(random);
    return x;
  };
  p.q = normal(p.query_width());
  p.k = normal(p.key_width());
  p.v = normal(p.key_width());
  return p;
}

std::vector<Problem> test_problems(std::mt19937& random) {
  const auto between = [&](int32_t low, int32_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  std::vector<Problem> problems = {
      make_problem({9, 3, 64}, {{70, -1}, {40, 0}, {1, 0}, {13, 0}}, random),
      make_problem({1, 1, 8}, {{230, -1}}, random),
      make_problem({100, 1, 4}, {{5, -1}, {2, 0}, {2, 0}}, random),
      make_problem({2, 1, 6}, {{0, -1}, {3, 0}, {0, 1}, {2, 2}}, random),
      make_problem({2, 2, 16}, {}, random)};
  for (const int64_t dim : {1, 6, 16, 24, 33, 80}) {
    for (const int32_t longest : {3, 60}) {
      std::vector<Node> forest(6);
      for (int32_t i = 0; i < 6; ++i) forest[i] = {between(1, longest), between(-1, i - 1)};
      const int64_t kv_heads = between(1, 2);
      problems.push_back(make_problem({kv_heads * between(1, 4), kv_heads, dim}, forest, random));
    }
  }
  for (Problem p : std::vector(problems)) {
    p.shape.window = between(1, between(1, 110));
    problems.push_back(std::move(p));
  }
  return problems;
}

// One head of one query, which sees `rows`.
void add_reference(const Problem& p, const Floats& dout, int64_t index,
                   std::span<const int32_t> rows, Results<Doubles>& r) {
  const int64_t dim = p.shape.head_dim, at = index * dim;
  const int64_t kv_head = index % p.shape.heads / (p.shape.heads / p.shape.kv_heads);
  const auto key_at = [&](size_t j) { return rows[j] * p.key_width() + kv_head * dim; };
  Doubles weights(rows.size()), dweights(rows.size());
  for (size_t j = 0; j < rows.size(); ++j) {
    double score = 0;
    for (int64_t c = 0; c < dim; ++c) {
      score += double{p.q[at + c]} * p.k[key_at(j) + c];
      dweights[j] += double{dout[at + c]} * p.v[key_at(j) + c];
    }
    weights[j] = std::exp(score * p.shape.scale);
  }
  const double total = std::accumulate(weights.begin(), weights.end(), 0.0);
  const double mean = std::inner_product(weights.begin(), weights.end(), dweights.begin(), 0.0);
  r.lse[index] = std::log(total);
  for (size_t j = 0; j < rows.size(); ++j) {
    const double weight = weights[j] / total;
    const double dscore = weight * (dweights[j] - mean / total) * p.shape.scale;
    for (int64_t c = 0; c < dim; ++c) {
      r.out[at + c] += weight * p.v[key_at(j) + c];
      r.dq[at + c] += dscore * p.k[key_at(j) + c];
      r.dk[key_at(j) + c] += dscore * p.q[at + c];
      r.dv[key_at(j) + c] += weight * dout[at + c];
    }
  }
}

Results<Doubles> reference(const Problem& p, const Floats& dout) {
  Results<Doubles> r{Doubles(p.q.size()), Doubles(p.q.size() / p.shape.head_dim),
                     Doubles(p.q.size()), Doubles(p.k.size()), Doubles(p.v.size())};
  for (const AttentionSegment& segment : p.layout) {
    const std::vector<int32_t> rows = key_rows(segment);
    for (int32_t i = 0; i < segment.queries.length; ++i) {
      std::span seen(rows.data(), rows.size() - segment.queries.length + i + 1);
      if (p.shape.window > 0) seen = seen.last(std::min<size_t>(seen.size(), p.shape.window));
      for (int64_t h = 0; h < p.shape.heads; ++h) {
        add_reference(p, dout, (segment.queries.begin + i) * p.shape.heads + h, seen, r);
      }
    }
  }
  return r;
}

Results<Floats> forward(const Kernels& set, const Problem& p) {
  Results<Floats> r{Floats(p.q.size(), kNan), Floats(p.q.size() / p.shape.head_dim, kNan)};
  set.attention(p.q.data(), p.k.data(), p.v.data(), p.shape, p.layout, r.out.data(), r.lse.data());
  return r;
}

Results<Floats> forward_and_backward(const Kernels& set, const Problem& p, const Floats& dout) {
  Results<Floats> r = forward(set, p);
  r.dq.assign(p.q.size(), kNan);
  r.dk.assign(p.k.size(), kNan);
  r.dv.assign(p.v.size(), kNan);
  set.attention_grad(dout.data(), p.q.data(), p.k.data(), p.v.data(), r.out.data(), r.lse.data(),
                     p.shape, p.layout, r.dq.data(), r.dk.data(), r.dv.data());
  return r;
}

Problem paged(const Problem& p, int32_t page) {
  const Pages pages(p.shape.key_rows, page);
  Problem result{p.shape, pages.move(p.layout), p.q, pages.move(p.k, p.key_width()),
                 pages.move(p.v, p.key_width())};
  result.shape.key_rows = pages.key_rows();
  return result;
}

void expect_matches_doubles(const Kernels& set, const Problem& p, const Floats& dout) {
  SCOPED_TRACE(testing::Message() << p.shape.heads << " heads of " << p.shape.head_dim);
  const Results<Floats> actual = forward_and_backward(set, p, dout);
  const Results<Doubles> expected = reference(p, dout);
  EXPECT_TRUE(near(actual.out, expected.out, 3e-6));
  EXPECT_TRUE(near(actual.lse, expected.lse, 3e-6));
  EXPECT_TRUE(near(actual.dq, expected.dq, 1e-5));
  EXPECT_TRUE(near(actual.dk, expected.dk, 1e-5, 2e-6));
  EXPECT_TRUE(near(actual.dv, expected.dv, 1e-5, 2e-6));
}

TEST_P(CpuKernels, AttentionAndItsGradientsMatchDoubles) {
  for (const Problem& p : test_problems(random_)) {
    expect_matches_doubles(kernels(), p, normal(std::ssize(p.q)));
  }
}

TEST_P(CpuKernels, AttentionGradHandlesPagesAndAnyThreads) {
  const Problem p = paged(make_problem({6, 3, 20}, {{50, -1}, {45, 0}, {30, 0}}, random_), 16);
  const Floats dout = normal(std::ssize(p.q));
  for (const int threads : {1, 7, 2}) {
    use_threads(threads);
    expect_matches_doubles(kernels(), p, dout);
    EXPECT_TRUE(same_bits(forward_and_backward(kernels(), p, dout).dk,
                          forward_and_backward(kernels(), p, dout).dk));
  }
}

TEST_P(CpuKernels, AttentionIgnoresHowKeysAreSplit) {
  for (const Problem& p : test_problems(random_)) {
    const Results<Floats> expected = forward(kernels(), p);
    for (const int32_t page : {1, 7, 16}) {
      const Results<Floats> actual = forward(kernels(), paged(p, page));
      EXPECT_TRUE(same_bits(actual.out, expected.out));
      EXPECT_TRUE(same_bits(actual.lse, expected.lse));
    }
  }
}

TEST_P(CpuKernels, DecodingEqualsPrefill) {
  for (const Problem& whole : test_problems(random_)) {
    const Results<Floats> expected = forward(kernels(), whole);
    Problem decode = paged(whole, 16);
    decode.layout = decoding_layout(decode.layout);
    const Results<Floats> together = forward(kernels(), decode);
    EXPECT_TRUE(same_bits(together.out, expected.out));
    EXPECT_TRUE(same_bits(together.lse, expected.lse));

    Floats out(expected.out.size()), lse(expected.lse.size());
    for (const AttentionSegment& segment : decode.layout) {
      kernels().attention(decode.q.data(), decode.k.data(), decode.v.data(), decode.shape,
                          {&segment, 1}, out.data(), lse.data());
    }
    EXPECT_TRUE(same_bits(out, expected.out));
    EXPECT_TRUE(same_bits(lse, expected.lse));
  }
}

TEST_P(CpuKernels, AttentionIgnoresALaterNan) {
  Problem p = make_problem({4, 2, 8}, {{21, -1}}, random_);
  const Floats clean = forward(kernels(), p).out;
  const int64_t spoiled = 13;
  std::fill_n(&p.k[spoiled * p.key_width()], p.key_width(), kNan);
  std::fill_n(&p.v[spoiled * p.key_width()], p.key_width(), kNan);
  const Floats out = forward(kernels(), p).out;
  EXPECT_TRUE(same_bits(rows_of(out, p.query_width(), 0, spoiled),
                        rows_of(clean, p.query_width(), 0, spoiled)));
  EXPECT_TRUE(std::isnan(out.back()));
}

TEST_P(CpuKernels, AttentionSurvivesHugeScores) {
  Problem p = make_problem({1, 1, 1}, {{3, -1}}, random_);
  p.q = {1e3, 1e3, -1e3};
  p.k = {1e3, 2e3, 3e3};
  const Results<Floats> r = forward(kernels(), p);
  EXPECT_EQ(r.out, (Floats{p.v[0], p.v[1], p.v[0]}));
  EXPECT_EQ(r.lse, (Floats{1e6, 2e6, -1e6}));
}

TEST_P(CpuKernels, AttentionIgnoresTheNumberOfThreads) {
  const Problem p = make_problem({6, 2, 32}, {{60, -1}, {9, 0}, {2, 0}, {2, 0}}, random_);
  expect_same_for_any_threads([&] { return forward(kernels(), p).out; });
}

}  // namespace
}  // namespace treadle::cpu
