// Routing, and the rows' way to their experts and back.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "cuda/fixture.h"

namespace treadle::cuda {
namespace {

Doubles scores_of(Doubles logits, bool sigmoid) {
  const double lse = log_sum_exp(logits);
  for (double& x : logits) x = sigmoid ? 1 / (1 + std::exp(-x)) : std::exp(x - lse);
  return logits;
}

void bar_weak_groups(Doubles& merit, int groups, int top_groups) {
  const int64_t size = std::ssize(merit) / groups;
  Doubles group_merit;
  for (int group = 0; group < groups; ++group) {
    Doubles own = slice(merit, group * size, size);
    std::ranges::sort(own, std::greater());
    group_merit.push_back(own[0] + own[1]);
  }
  const Ints kept = best_places(group_merit, top_groups);
  for (int64_t e = 0; e < std::ssize(merit); ++e) {
    if (std::ranges::count(kept, e / size) == 0) merit[e] = -kInf;
  }
}

TEST_P(CudaKernels, RoutersChooseAndWeighExperts) {
  struct Case {
    int experts, k, groups, top_groups;
    bool sigmoid;
  };
  for (const Case c : {Case{256, 8, 1, 1, true}, Case{256, 8, 8, 4, true}, Case{80, 3, 40, 5, true},
                       Case{between(40, 130), 40, 1, 1, false}, Case{1, 1, 1, 1, false}}) {
    const int64_t tokens = between(1, 9);
    // Without a bias, whole numbers tie.
    Doubles values = normal(tokens * c.experts).values();
    for (double& value : values) value = c.sigmoid ? value : std::round(value);
    const Array logits(values, GetParam()), bias = normal(c.experts, 0.3, wide());
    const Router router{logits, tokens, c.experts, c.k, c.sigmoid};
    const bool normalized = c.groups == 1;
    Ints chosen(tokens * c.k, -1), expected;
    Array weights = unwritten(tokens * c.k, wide());
    ASSERT_TRUE(kernels().select_experts(queue_, router, c.sigmoid ? bias : In(), c.groups,
                                         c.top_groups, chosen.data()));
    kernels().expert_weights(queue_, router, chosen.data(), normalized, 2.5, weights);

    const Doubles added = c.sigmoid ? bias.values() : Doubles(c.experts);
    Doubles expected_weights;
    for (int64_t t = 0; t < tokens; ++t) {
      const Doubles scores = scores_of(slice(values, t * c.experts, c.experts), c.sigmoid);
      Doubles merit = scores;
      for (int e = 0; e < c.experts; ++e) merit[e] += added[e];
      if (c.groups > 1) bar_weak_groups(merit, c.groups, c.top_groups);
      const Ints best = best_places(merit, c.k);
      double sum = 0;
      for (const int32_t e : best) sum += scores[e];
      for (const int32_t e : best) {
        expected.push_back(e);
        expected_weights.push_back(2.5 * scores[e] / (normalized ? sum : 1));
      }
    }
    EXPECT_EQ(chosen, expected) << c.experts;
    EXPECT_TRUE(near(weights, expected_weights, 1e-6)) << c.experts;
  }
}

TEST_P(CudaKernels, SortByExpertIsStable) {
  for (const int tokens : {0, 1, between(2, 100), 1500}) {
    const int experts = between(2, 9), k = between(1, 8), count = tokens * k;
    const Ints chosen = ids(count, 1, experts - 1);  // Expert 0 gets nothing.
    Ints token_of_row(count, -1), places(count, -1), offsets(experts + 1, -1), order(count);
    kernels().sort_by_expert(queue_, {chosen.data(), tokens, experts, k, token_of_row.data(),
                                      places.data(), offsets.data()});
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, {}, [&](int32_t i) { return chosen[i]; });
    for (int row = 0; row < count; ++row) {
      ASSERT_EQ(places[order[row]], row);
      ASSERT_EQ(token_of_row[row], order[row] / k);
    }
    for (int e = 0; e <= experts; ++e) {
      EXPECT_EQ(offsets[e], std::ranges::count_if(chosen, [&](int32_t own) { return own < e; }));
    }
  }
}

TEST_P(CudaKernels, MoveRowsGathersAndScatters) {
  for (const int width : {1, between(2, 600), 8 * between(1, 300)}) {
    const Array x = normal(int64_t{5} * width);
    Ints from = ids(9, 0, 4), to = permutation(9);
    from[2] = to[3] = -1;
    Array gathered = unwritten(int64_t{9} * width, wide()), cache = unwritten(int64_t{9} * width);
    kernels().move_rows(queue_, {9, width, x, from.data(), nullptr, gathered});
    kernels().move_rows(queue_, {5, width, x, nullptr, to.data(), cache});

    const Doubles input = x.values();
    Doubles expected(size_t{9} * width), expected_cache(size_t{9} * width, kNan);
    for (int i = 0; i < 9 * width; ++i) {
      const int row = i / width, column = i % width;
      if (from[row] >= 0) expected[i] = input[from[row] * width + column];
      if (row < 5 && to[row] >= 0) expected_cache[to[row] * width + column] = input[i];
    }
    EXPECT_TRUE(near(gathered, expected, 0));
    EXPECT_TRUE(near(cache, expected_cache, 0));
  }
}

TEST_P(CudaKernels, AddRowsSkipsPaddingAndTheFrozenRow) {
  for (const int width : {2 * between(0, 40) + 1, 2 * between(1, 300)}) {
    const Array x = normal(int64_t{20} * width);
    Ints to = ids(20, -1, 4);
    to[0] = -1, to[1] = 2;
    Array sums = normal(int64_t{5} * width, 1, wide());
    Doubles expected = sums.values();
    kernels().add_rows(queue_, {20, width, x, to.data(), 2, sums.floats()});
    const Doubles input = x.values();
    for (int i = 0; i < 20 * width; ++i) {
      const int row = to[i / width];
      if (row >= 0 && row != 2) expected[row * width + i % width] += input[i];
    }
    EXPECT_TRUE(near(sums, expected, 3e-6));
  }
}

TEST_P(CudaKernels, GroupedProductsTakeGroupsOfAnySize) {
  const int wide_one = between(129, 150), narrow_one = 8 * between(1, 3);
  for (const auto& [n, k] : {std::pair(wide_one, narrow_one), {narrow_one, wide_one}}) {
    Ints offsets = {0};
    for (int rows : {0, between(1, 20), 0, 0, between(129, 140), 1, 0})
      offsets.push_back(offsets.back() + rows);
    const int64_t rows = offsets.back();
    const Groups a{rows, static_cast<int>(offsets.size()) - 1, n, k, offsets.data()};
    const Array x = normal(rows * k), w = normal(int64_t{a.count} * n * k), dy = normal(rows * n);
    Array y = unwritten(rows * n), dx = unwritten(rows * k);
    Array dw = normal(int64_t{a.count} * n * k, 1, wide());
    const Doubles inputs = x.values(), weights = w.values(), slopes = dy.values();
    Doubles expected_y(rows * n), expected_dx(rows * k), expected_dw = dw.values();
    ASSERT_EQ(kernels().grouped_linear(queue_, a, x, w, y), x.is_bf16());
    ASSERT_EQ(kernels().grouped_linear_input_grad(queue_, a, dy, w, dx), x.is_bf16());
    ASSERT_EQ(kernels().grouped_linear_weight_grad(queue_, a, dy, x, dw.floats()), x.is_bf16());
    if (!x.is_bf16()) continue;

    for (int i = 0; i < std::ssize(weights); ++i) {
      const int group = i / k / n, output = i / k % n, input = i % k;
      for (int row = offsets[group]; row < offsets[group + 1]; ++row) {
        expected_y[row * n + output] += inputs[row * k + input] * weights[i];
        expected_dx[row * k + input] += slopes[row * n + output] * weights[i];
        expected_dw[i] += slopes[row * n + output] * inputs[row * k + input];
      }
    }
    EXPECT_TRUE(near(y, expected_y, 1e-4));
    EXPECT_TRUE(near(dx, expected_dx, 1e-4));
    EXPECT_TRUE(near(dw, expected_dw, 1e-4));
  }
}

TEST_P(CudaKernels, CombineAndItsGradient) {
  for (const int width : {between(1, 300), 8 * between(33, 300)}) {
    const int tokens = between(1, 5), k = between(1, 8), routed = tokens * k;
    const Array y = normal(int64_t{routed} * width), dout = normal(int64_t{tokens} * width);
    const Array weights = normal(routed, 1, wide());
    const Ints places = permutation(routed);
    Array out = unwritten(int64_t{tokens} * width), dy = unwritten(int64_t{routed} * width);
    Array dweights = unwritten(routed, wide());
    const Combine a{tokens, k, width, y, weights, places.data()};
    kernels().combine(queue_, a, out);
    kernels().combine_grad(queue_, a, dout, dy, dweights);

    const Doubles rows = y.values(), slopes = dout.values(), w = weights.values();
    Doubles expected(slopes.size()), expected_dy(rows.size()), expected_dweights(routed);
    for (int i = 0; i < routed; ++i) {
      for (int c = 0; c < width; ++c) {
        const int own = i / k * width + c, there = places[i] * width + c;
        expected[own] += w[i] * rows[there];
        expected_dy[there] = w[i] * slopes[own];
        expected_dweights[i] += rows[there] * slopes[own];
      }
    }
    EXPECT_TRUE(near(out, expected, 5e-6));
    EXPECT_TRUE(near(dy, expected_dy, 0));
    EXPECT_TRUE(near(dweights, expected_dweights, 1e-4));
  }
}

}  // namespace
}  // namespace treadle::cuda
