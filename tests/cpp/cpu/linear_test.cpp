#include <cmath>

#include "backends/cpu/kernels/blocks.h"
#include "cpu/fixture.h"

namespace treadle::cpu {
namespace {

struct Sizes {
  int64_t m, out, in;
};

std::ostream& operator<<(std::ostream& stream, Sizes s) {
  return stream << "m " << s.m << ", out " << s.out << ", in " << s.in;
}

// Empty ones, ones that cross each kind of block, and random ones.
std::vector<Sizes> test_sizes(std::mt19937& random) {
  std::vector<Sizes> sizes = {{0, 7, 5},     {3, 0, 5},      {3, 7, 0},     {1, 1, 1},
                              {1, 131, 67},  {2, 96, 64},    {3, 50, 23},   {4, 67, 128},
                              {16, 96, 64},  {410, 50, 19},  {19, 410, 35}, {7, 13, 700},
                              {70, 5, 2600}, {200, 200, 48}, {3, 411, 37}};
  std::uniform_int_distribution<int64_t> size(1, 70);
  for (int i = 0; i < 40; ++i) sizes.push_back({size(random), size(random), size(random)});
  return sizes;
}

Floats linear(const Kernels& set, const Floats& x, int64_t m, const Matrix& w, const float* bias) {
  Floats y = unwritten(m * w.rows);
  set.linear(x.data(), m, w, bias, y.data());
  return y;
}

Floats input_grad(const Kernels& set, const Floats& dy, int64_t m, const Matrix& w) {
  Floats dx = unwritten(m * w.columns);
  set.linear_input_grad(dy.data(), m, w, nullptr, dx.data());
  return dx;
}

// Of both products that have an epilogue.
void expect_bits_of_a_separate_add(const Kernels& set, int64_t m, const Matrix& w, const Floats& x,
                                   const Floats& dy) {
  const float* const bias = m % 2 == 1 ? dy.data() : nullptr;
  Floats y = unwritten(m * w.rows), expected = linear(set, x, m, w, bias);
  const Projection only{w, bias, y.data(), dy.data()};
  set.linears(x.data(), m, {&only, 1});
  for (size_t i = 0; i < y.size(); ++i) expected[i] += dy[i];
  EXPECT_TRUE(same_bits(y, expected)) << Sizes{m, w.rows, w.columns};

  Floats dx = unwritten(m * w.columns);
  expected = input_grad(set, dy, m, w);
  set.linear_input_grad(dy.data(), m, w, x.data(), dx.data());
  for (size_t i = 0; i < dx.size(); ++i) expected[i] += x[i];
  EXPECT_TRUE(same_bits(dx, expected)) << Sizes{m, w.rows, w.columns};
}

TEST_P(CpuKernels, EpiloguesEqualASeparateAdd) {
  for (const Sizes s : test_sizes(random_)) {
    const Floats w = normal(s.out * s.in);
    expect_bits_of_a_separate_add(kernels(), s.m, {w.data(), DType::f32, s.out, s.in},
                                  normal(s.m * s.in), normal(s.m * s.out));
  }
}

TEST_P(Bf16Gemms, EpiloguesEqualASeparateAdd) {
  for (const Sizes s : test_sizes(random_)) {
    Floats w = normal(s.out * s.in);
    const std::vector<uint16_t> bits = truncate_to_bf16(w);
    expect_bits_of_a_separate_add(kernels(), s.m, {bits.data(), DType::bf16, s.out, s.in},
                                  normal(s.m * s.in), normal(s.m * s.out));
  }
}

TEST_P(CpuKernels, LinearMatchesDoubles) {
  for (const Sizes s : test_sizes(random_)) {
    const Floats x = normal(s.m * s.in), w = normal(s.out * s.in), bias = normal(s.out);
    const bool has_bias = between(0, 1) == 1;
    Doubles expected;
    for (int64_t t = 0; t < s.m; ++t) {
      for (int64_t o = 0; o < s.out; ++o) {
        double sum = has_bias ? bias[o] : 0;
        for (int64_t i = 0; i < s.in; ++i) sum += double{x[t * s.in + i]} * w[o * s.in + i];
        expected.push_back(sum);
      }
    }
    const Floats y = linear(kernels(), x, s.m, {w.data(), DType::f32, s.out, s.in},
                            has_bias ? bias.data() : nullptr);
    EXPECT_TRUE(near(y, expected, sum_tolerance(s.in))) << s;
  }
}

TEST_P(CpuKernels, LinearInputGradMatchesDoubles) {
  for (const Sizes s : test_sizes(random_)) {
    const Floats dy = normal(s.m * s.out), w = normal(s.out * s.in);
    Doubles expected(s.m * s.in);
    for (int64_t t = 0; t < s.m; ++t) {
      for (int64_t o = 0; o < s.out; ++o) {
        const double factor = dy[t * s.out + o];
        for (int64_t i = 0; i < s.in; ++i) expected[t * s.in + i] += factor * w[o * s.in + i];
      }
    }
    const Floats dx = input_grad(kernels(), dy, s.m, {w.data(), DType::f32, s.out, s.in});
    EXPECT_TRUE(near(dx, expected, sum_tolerance(s.out))) << s;
  }
}

TEST_P(CpuKernels, LinearWeightGradAddsToItsOutput) {
  for (const Sizes s : test_sizes(random_)) {
    const Floats dy = normal(s.m * s.out), x = normal(s.m * s.in);
    Floats dw = normal(s.out * s.in);
    Doubles expected(dw.begin(), dw.end());
    for (int64_t t = 0; t < s.m; ++t) {
      for (int64_t o = 0; o < s.out; ++o) {
        const double factor = dy[t * s.out + o];
        for (int64_t i = 0; i < s.in; ++i) expected[o * s.in + i] += factor * x[t * s.in + i];
      }
    }
    kernels().linear_weight_grad(dy.data(), x.data(), s.m, s.out, s.in, dw.data());
    EXPECT_TRUE(near(dw, expected, sum_tolerance(s.m))) << s;
  }
}

TEST_P(CpuKernels, Bf16WeightsActAsTheirValues) {
  for (const Sizes s : test_sizes(random_)) {
    Floats w = normal(s.out * s.in);
    const std::vector<uint16_t> bits = truncate_to_bf16(w);
    const Matrix wide{w.data(), DType::f32, s.out, s.in},
        narrow{bits.data(), DType::bf16, s.out, s.in};
    const Floats x = normal(s.m * s.in), dy = normal(s.m * s.out), bias = normal(s.out);
    EXPECT_TRUE(same_bits(linear(kernels(), x, s.m, narrow, bias.data()),
                          linear(kernels(), x, s.m, wide, bias.data())))
        << s;
    EXPECT_TRUE(
        same_bits(input_grad(kernels(), dy, s.m, narrow), input_grad(kernels(), dy, s.m, wide)))
        << s;
  }
}

// Random blocks, and their values by the layout's definition.
template <class Format>
std::pair<std::vector<uint8_t>, Floats> random_blocks(int64_t count, std::mt19937& random) {
  constexpr int64_t kSize = block_size(Format::kDType);
  std::vector<uint8_t> bytes(byte_size(Format::kDType, count));
  Floats values;
  for (size_t at = 0; at < bytes.size(); at += dtype_bytes(Format::kDType)) {
    const float scale = 0.01F * static_cast<float>(1 + random() % 300);
    bytes[at] = 120 + random() % 10;
    if (Format::kDType == DType::nf4) std::memcpy(&bytes[at], &scale, sizeof(scale));
    std::array<int, kSize> codes{};
    for (int& code : codes) {
      code = static_cast<int>(random() % 16);
      values.push_back(Format::kValues[code] * Format::scale(&bytes[at]));
    }
    write_codes(&bytes[at + Format::kScaleBytes], kSize, [&](int64_t i) { return codes[i]; });
  }
  return {bytes, values};
}

TEST_P(CpuKernels, PackedWeightsActAsTheirValues) {
  std::mt19937 random(7);
  for (const int64_t m : {1, 2, 3, 4, 5, 8, 17, 50, 130}) {
    for (const DType dtype : {DType::nf4, DType::mxfp4}) {
      const Sizes s{m, between(1, 150), block_size(dtype) * between(1, m < 50 ? 5 : 45)};
      const auto [bytes, w] =
          (dtype == DType::nf4 ? random_blocks<Nf4> : random_blocks<Mxfp4>)(s.out * s.in, random);
      const Matrix wide{w.data(), DType::f32, s.out, s.in},
          packed{bytes.data(), dtype, s.out, s.in};
      const Floats x = normal(s.m * s.in), dy = normal(s.m * s.out), bias = normal(s.out);
      Floats widened(w.size());
      kernels().widen(packed, widened.data());
      EXPECT_TRUE(same_bits(widened, w)) << s;
      EXPECT_TRUE(same_bits(linear(kernels(), x, s.m, packed, bias.data()),
                            linear(kernels(), x, s.m, wide, bias.data())))
          << s;
      EXPECT_TRUE(
          same_bits(input_grad(kernels(), dy, s.m, packed), input_grad(kernels(), dy, s.m, wide)))
          << s;
    }
  }
}

TEST_P(CpuKernels, LinearRowsIgnoreTheirBatch) {
  for (const Sizes s : {Sizes{230, 101, 77}, Sizes{100, 35, 1600}, Sizes{200, 60, 2999}}) {
    const Floats x = normal(s.m * s.in), weights = normal(s.out * s.in), bias = normal(s.out);
    const Matrix w{weights.data(), DType::f32, s.out, s.in};
    const Floats all = linear(kernels(), x, s.m, w, bias.data());
    for (const int32_t m : {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 49, 65}) {
      const int64_t first = between(0, static_cast<int32_t>(s.m) - m);
      const Floats some = linear(kernels(), rows_of(x, s.in, first, m), m, w, bias.data());
      EXPECT_TRUE(same_bits(some, rows_of(all, s.out, first, m))) << m << " rows of " << s;
    }
  }
}

TEST_P(CpuKernels, InputGradOfFewRowsEqualsThatOfMany) {
  const Sizes s{20, 411, 77};
  const Floats dy = normal(s.m * s.out), weights = normal(s.out * s.in);
  const Matrix w{weights.data(), DType::f32, s.out, s.in};
  const Floats all = input_grad(kernels(), dy, s.m, w);
  for (const int64_t m : {1, 2, 3, 4, 5}) {
    const Floats some = input_grad(kernels(), rows_of(dy, s.out, 0, m), m, w);
    EXPECT_TRUE(same_bits(some, rows_of(all, s.in, 0, m))) << m << " rows";
  }
}

TEST_P(CpuKernels, LinearKeepsNanInItsRow) {
  const Sizes s{20, 9, 11};
  Floats x = normal(s.m * s.in);
  const Floats weights = normal(s.out * s.in);
  const Matrix w{weights.data(), DType::f32, s.out, s.in};
  const Floats clean = linear(kernels(), x, s.m, w, nullptr);
  x.back() = kNan;
  const Floats y = linear(kernels(), x, s.m, w, nullptr);
  EXPECT_TRUE(same_bits(rows_of(y, s.out, 0, s.m - 1), rows_of(clean, s.out, 0, s.m - 1)));
  for (const float value : rows_of(y, s.out, s.m - 1)) EXPECT_TRUE(std::isnan(value));
}

TEST_P(CpuKernels, GemmsIgnoreTheNumberOfThreads) {
  for (const Sizes s : {Sizes{1, 1000, 700}, Sizes{210, 150, 90}}) {
    const Floats x = normal(s.m * s.in), dy = normal(s.m * s.out), weights = normal(s.out * s.in);
    const Matrix w{weights.data(), DType::f32, s.out, s.in};
    expect_same_for_any_threads([&] { return linear(kernels(), x, s.m, w, nullptr); });
    expect_same_for_any_threads([&] { return input_grad(kernels(), dy, s.m, w); });
    expect_same_for_any_threads([&] {
      Floats dw = weights;
      kernels().linear_weight_grad(dy.data(), x.data(), s.m, s.out, s.in, dw.data());
      return dw;
    });
  }
}

// To the nearest bf16, and to the even one of two.
Floats rounded(Floats values) {
  for (float& value : values) {
    int exponent = 0;
    const float fraction = std::frexp(value, &exponent);
    value = std::ldexp(std::nearbyint(fraction * 256), exponent - 8);
  }
  return values;
}

Doubles doubles(const Floats& x) { return {x.begin(), x.end()}; }

TEST_P(Bf16Gemms, EqualThoseInFp32OnRoundedOperands) {
  const Kernels& exact = *available_kernels().back();
  std::vector<Sizes> sizes = test_sizes(random_);
  sizes.insert(sizes.end(), {{801, 40, 64}, {20, 801, 32}, {130, 33, 4128}});
  for (const Sizes s : sizes) {
    Floats weights = normal(s.out * s.in), dw = normal(s.out * s.in), expected = dw;
    const std::vector<uint16_t> bits = truncate_to_bf16(weights);
    const Matrix w{bits.data(), DType::bf16, s.out, s.in};
    const Floats x = normal(s.m * s.in), dy = normal(s.m * s.out), bias = normal(s.out);
    EXPECT_TRUE(near(linear(kernels(), x, s.m, w, bias.data()),
                     doubles(linear(exact, rounded(x), s.m, w, bias.data())), sum_tolerance(s.in)))
        << s;
    EXPECT_TRUE(near(input_grad(kernels(), dy, s.m, w),
                     doubles(input_grad(exact, rounded(dy), s.m, w)), sum_tolerance(s.out)))
        << s;
    kernels().linear_weight_grad(dy.data(), x.data(), s.m, s.out, s.in, dw.data());
    exact.linear_weight_grad(rounded(dy).data(), rounded(x).data(), s.m, s.out, s.in,
                             expected.data());
    EXPECT_TRUE(near(dw, doubles(expected), sum_tolerance(s.m))) << s;
  }
}

TEST_P(Bf16Gemms, RowsIgnoreTheirBatchAndTheThreads) {
  for (const Sizes s : {Sizes{230, 101, 77}, Sizes{100, 64, 1600}, Sizes{200, 48, 2999}}) {
    Floats weights = normal(s.out * s.in), x = normal(s.m * s.in);
    const std::vector<uint16_t> bits = truncate_to_bf16(weights);
    const Matrix w{bits.data(), DType::bf16, s.out, s.in};
    const Floats bias = normal(s.out), all = linear(kernels(), x, s.m, w, bias.data());
    for (const int32_t m : {1, 2, 3, 5, 8, 9, 16, 17, 32, 49, 65}) {
      const int64_t first = between(0, static_cast<int32_t>(s.m) - m);
      const Floats some = linear(kernels(), rows_of(x, s.in, first, m), m, w, bias.data());
      EXPECT_TRUE(same_bits(some, rows_of(all, s.out, first, m))) << m << " rows of " << s;
    }
    x.back() = kNan;
    EXPECT_TRUE(same_bits(rows_of(linear(kernels(), x, s.m, w, bias.data()), s.out, 0, s.m - 1),
                          rows_of(all, s.out, 0, s.m - 1)));
    expect_same_for_any_threads([&] { return linear(kernels(), x, 19, w, nullptr); });
  }
}

TEST_P(Bf16Gemms, PackedWeightsActAsTheirRoundedValues) {
  for (const int64_t m : {1, 2, 3, 4, 5, 8, 17, 50, 130}) {
    for (const DType dtype : {DType::nf4, DType::mxfp4}) {
      const Sizes s{m, between(49, 200), block_size(dtype) * between(1, m < 50 ? 5 : 45)};
      const auto [bytes, values] =
          (dtype == DType::nf4 ? random_blocks<Nf4> : random_blocks<Mxfp4>)(s.out * s.in, random_);
      Floats weights = rounded(values);
      const std::vector<uint16_t> bits = truncate_to_bf16(weights);
      const Matrix w{bits.data(), DType::bf16, s.out, s.in},
          packed{bytes.data(), dtype, s.out, s.in};
      const Floats x = normal(s.m * s.in), dy = normal(s.m * s.out), bias = normal(s.out);
      EXPECT_TRUE(same_bits(linear(kernels(), x, s.m, packed, bias.data()),
                            linear(kernels(), x, s.m, w, bias.data())))
          << s;
      EXPECT_TRUE(
          same_bits(input_grad(kernels(), dy, s.m, packed), input_grad(kernels(), dy, s.m, w)))
          << s;
    }
  }
}

TEST_P(Bf16Gemms, LeaveAMatrixInFp32Exact) {
  const Sizes s{9, 20, 70};
  Floats weights = normal(s.out * s.in), y = unwritten(s.m * s.out), coarse = y;
  const std::vector<uint16_t> bits = truncate_to_bf16(weights);
  const Matrix wide{weights.data(), DType::f32, s.out, s.in},
      narrow{bits.data(), DType::bf16, s.out, s.in};
  const Floats x = normal(s.m * s.in);
  const std::vector<Projection> both = {{wide, nullptr, y.data()},
                                        {narrow, nullptr, coarse.data()}};
  kernels().linears(x.data(), s.m, both);
  EXPECT_TRUE(near(y, doubles(linear(*available_kernels().back(), x, s.m, wide, nullptr)),
                   sum_tolerance(s.in)));
  EXPECT_TRUE(same_bits(coarse, linear(kernels(), x, s.m, narrow, nullptr)));
}

TEST_P(Bf16Gemms, GroupsAreGemmsOfTheirOwn) {
  constexpr int64_t kOut = 35, kIn = 64, kRows = 23;
  const std::vector<int32_t> offsets = {0, 3, 3, kRows};
  Floats weights = normal(3 * kOut * kIn), y = unwritten(kRows * kOut);
  const std::vector<uint16_t> bits = truncate_to_bf16(weights);
  const Floats x = normal(kRows * kIn);
  Floats dx = unwritten(kRows * kIn);
  const Matrix first{bits.data(), DType::bf16, kOut, kIn},
      last{&bits[2 * kOut * kIn], DType::bf16, kOut, kIn};
  kernels().sparse.grouped_linear(x.data(), offsets, first, y.data());
  kernels().sparse.grouped_linear_input_grad(y.data(), offsets, first, dx.data());
  const Floats own = linear(kernels(), rows_of(x, kIn, 3, 20), 20, last, nullptr);
  EXPECT_TRUE(same_bits(rows_of(y, kOut, 3, 20), own));
  EXPECT_TRUE(same_bits(rows_of(dx, kIn, 3, 20), input_grad(kernels(), own, 20, last)));
}

}  // namespace
}  // namespace treadle::cpu
