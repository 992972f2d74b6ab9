// The GEMMs by group and by head, which run many small products in one call.
#include <algorithm>

#include "cpu/fixture.h"

namespace treadle::cpu {
namespace {

// One of the products: `m` rows of two activations, a[m, rows] and b[m, columns], and the matrix
// [rows, columns] between them, each given by the index of its first element.
struct Part {
  int64_t m, a, b, w;
};

struct Batch {
  int64_t rows, columns, a_stride, b_stride;
  std::vector<Part> parts;
};

// a = b * w^T, b = a * w and w += a^T * b.
template <class Vector>
struct Results {
  Vector a, b, w;
};

void expect_matches_doubles(const Batch& batch, const Results<Floats>& inputs,
                            const Results<Floats>& actual) {
  Results<Doubles> expected{Doubles(inputs.a.size()), Doubles(inputs.b.size()),
                            Doubles(inputs.w.begin(), inputs.w.end())};
  int64_t longest = 0;
  for (const Part& part : batch.parts) {
    longest = std::max(longest, part.m);
    for (int64_t t = 0; t < part.m; ++t) {
      for (int64_t i = 0; i < batch.rows; ++i) {
        for (int64_t j = 0; j < batch.columns; ++j) {
          const int64_t a = part.a + t * batch.a_stride + i, b = part.b + t * batch.b_stride + j;
          const int64_t w = part.w + i * batch.columns + j;
          expected.a[a] += double{inputs.b[b]} * inputs.w[w];
          expected.b[b] += double{inputs.a[a]} * inputs.w[w];
          expected.w[w] += double{inputs.a[a]} * inputs.b[b];
        }
      }
    }
  }
  EXPECT_TRUE(near(actual.a, expected.a, sum_tolerance(batch.columns)));
  EXPECT_TRUE(near(actual.b, expected.b, sum_tolerance(batch.rows)));
  EXPECT_TRUE(near(actual.w, expected.w, sum_tolerance(longest)));
}

Results<Floats> blank_results(const Results<Floats>& inputs) {
  return {unwritten(std::ssize(inputs.a)), unwritten(std::ssize(inputs.b)), inputs.w};
}

Results<Floats> by_group(const Kernels& set, const Results<Floats>& inputs, const Matrix& w,
                         const std::vector<int32_t>& offsets) {
  Results<Floats> r = blank_results(inputs);
  set.sparse.grouped_linear(inputs.b.data(), offsets, w, r.a.data());
  set.sparse.grouped_linear_input_grad(inputs.a.data(), offsets, w, r.b.data());
  set.sparse.grouped_linear_weight_grad(inputs.a.data(), inputs.b.data(), offsets, w.rows,
                                        w.columns, r.w.data());
  return r;
}

Results<Floats> by_head(const Kernels& set, const Results<Floats>& inputs, int64_t m,
                        const Matrix& w, const HeadBlocks& blocks) {
  Results<Floats> r = blank_results(inputs);
  set.sparse.head_linear(inputs.b.data(), m, w, blocks, false, r.a.data());
  set.sparse.head_linear(inputs.a.data(), m, w, blocks, true, r.b.data());
  set.sparse.head_linear_weight_grad(inputs.a.data(), inputs.b.data(), m, blocks, w.rows, w.columns,
                                     r.w.data());
  return r;
}

void expect_same_bits(const Results<Floats>& actual, const Results<Floats>& expected) {
  EXPECT_TRUE(same_bits(actual.a, expected.a));
  EXPECT_TRUE(same_bits(actual.b, expected.b));
  EXPECT_TRUE(same_bits(actual.w, expected.w));
}

TEST_P(CpuKernels, GroupedLinearAndItsGradientsMatchDoubles) {
  struct Case {
    int64_t out, in;
    std::vector<int32_t> offsets;
  };
  std::vector<Case> cases = {{5, 7, {0}},
                             {5, 7, {0, 0, 0}},
                             {1, 1, {0, 1, 1, 3}},
                             {64, 48, {0, 2, 2, 260, 261, 300, 300}},
                             {210, 19, {0, 30, 61}}};
  for (int i = 0; i < 8; ++i) {
    std::vector<int32_t> offsets = {0};
    for (int e = between(1, 20); e > 0; --e) offsets.push_back(offsets.back() + between(0, 9));
    cases.push_back({between(1, 60), between(1, 60), offsets});
  }
  for (const auto& [out, in, offsets] : cases) {
    SCOPED_TRACE(testing::Message() << "out " << out << ", in " << in);
    const int64_t groups = std::ssize(offsets) - 1, m = offsets.back();
    Results<Floats> inputs{normal(m * out), normal(m * in), normal(groups * out * in)};
    const std::vector<uint16_t> bf16 = truncate_to_bf16(inputs.w);
    Batch batch{out, in, out, in};
    for (int64_t e = 0; e < groups; ++e) {
      batch.parts.push_back(
          {offsets[e + 1] - offsets[e], offsets[e] * out, offsets[e] * in, e * out * in});
    }
    const Results<Floats> r =
        by_group(kernels(), inputs, {inputs.w.data(), DType::f32, out, in}, offsets);
    expect_matches_doubles(batch, inputs, r);
    expect_same_bits(by_group(kernels(), inputs, {bf16.data(), DType::bf16, out, in}, offsets), r);
  }
}

TEST_P(CpuKernels, GroupedLinearGivesARowWhatItGetsAlone) {
  const int64_t out = 70, in = 90;
  const std::vector<int32_t> offsets = {0, 3, 3, 120, 121, 140, 170, 190};
  const Results<Floats> inputs{normal(190 * out), normal(190 * in), normal(7 * out * in)};
  const Matrix w{inputs.w.data(), DType::f32, out, in};
  Floats alone = unwritten(190 * out);
  for (int32_t t = 0; t < 190; ++t) {
    std::vector<int32_t> own;
    own.reserve(offsets.size());
    for (const int32_t offset : offsets) own.push_back(offset > t ? 1 : 0);
    kernels().sparse.grouped_linear(&inputs.b[t * in], own, w, &alone[t * out]);
  }
  for (const int threads : {1, 5, 2}) {
    use_threads(threads);
    EXPECT_TRUE(same_bits(by_group(kernels(), inputs, w, offsets).a, alone));
  }
}

TEST_P(CpuKernels, AnEmptyGroupKeepsItsGradient) {
  const Results<Floats> inputs{{2}, {3}, {-0.0f, 1, -0.0f}};
  const Results<Floats> r =
      by_group(kernels(), inputs, {inputs.w.data(), DType::f32, 1, 1}, {0, 0, 1, 1});
  EXPECT_TRUE(same_bits(r.w, {-0.0f, 7, -0.0f}));
}

struct HeadCase {
  int64_t m, run, columns;
  HeadBlocks blocks;
};

std::vector<HeadCase> head_cases(std::mt19937& random) {
  const auto between = [&](int64_t low, int64_t high) {
    return std::uniform_int_distribution(low, high)(random);
  };
  std::vector<HeadCase> cases = {{0, 4, 5, {2, 1, 3}},        {3, 4, 5, {2, 4, 0}},
                                 {1, 1, 1, {1, 0, 1}},        {30, 112, 64, {8, 0, 48}},
                                 {3, 112, 64, {8, 48, 64}},   {410, 9, 6, {3, 2, 5}},
                                 {7, 448, 512, {2, 192, 256}}};
  for (int i = 0; i < 8; ++i) {
    const int64_t run = between(1, 60), first = between(0, run - 1);
    cases.push_back(
        {between(1, 30), run, between(1, 60), {between(1, 5), first, between(1, run - first)}});
  }
  return cases;
}

TEST_P(CpuKernels, HeadLinearAndItsGradientMatchDoubles) {
  for (const auto& [m, run, columns, blocks] : head_cases(random_)) {
    SCOPED_TRACE(testing::Message() << m << " tokens, " << blocks.rows << " x " << columns);
    const int64_t heads = blocks.heads, all_rows = heads * run;
    Results<Floats> inputs{normal(m * heads * blocks.rows), normal(m * heads * columns),
                           normal(all_rows * columns)};
    const std::vector<uint16_t> bf16 = truncate_to_bf16(inputs.w);
    Batch batch{blocks.rows, columns, heads * blocks.rows, heads * columns};
    for (int64_t h = 0; h < heads; ++h) {
      batch.parts.push_back(
          {m, h * blocks.rows, h * columns, (h * run + blocks.first_row) * columns});
    }
    const Results<Floats> r =
        by_head(kernels(), inputs, m, {inputs.w.data(), DType::f32, all_rows, columns}, blocks);
    expect_matches_doubles(batch, inputs, r);
    expect_same_bits(
        by_head(kernels(), inputs, m, {bf16.data(), DType::bf16, all_rows, columns}, blocks), r);
  }
}

TEST_P(CpuKernels, HeadLinearGivesARowWhatItGetsAlone) {
  for (const auto& [m, run, columns, blocks] : head_cases(random_)) {
    const Floats weights = normal(blocks.heads * run * columns);
    const Matrix w{weights.data(), DType::f32, blocks.heads * run, columns};
    for (const bool transposed : {false, true}) {
      const int64_t in = blocks.heads * (transposed ? blocks.rows : columns);
      const int64_t out = blocks.heads * (transposed ? columns : blocks.rows);
      const Floats x = normal(m * in);
      Floats alone = unwritten(m * out);
      for (int64_t t = 0; t < m; ++t) {
        kernels().sparse.head_linear(x.data() + t * in, 1, w, blocks, transposed,
                                     alone.data() + t * out);
      }
      for (const int threads : {5, 2}) {
        use_threads(threads);
        Floats together = unwritten(m * out);
        kernels().sparse.head_linear(x.data(), m, w, blocks, transposed, together.data());
        EXPECT_TRUE(same_bits(together, alone)) << m << " tokens, transposed " << transposed;
      }
    }
  }
}

}  // namespace
}  // namespace treadle::cpu
