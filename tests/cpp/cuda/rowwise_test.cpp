// Norms, rope, activations and the optimizer against fp64. Gradients are judged by differences.
#include <bit>
#include <cmath>
#include <numbers>

#include "cuda/fixture.h"

namespace treadle::cuda {
namespace {

Doubles normed(Doubles x, const NormShape& shape) {
  double mean = 0, squares = 0;
  for (const double value : x) mean += shape.centered ? value / shape.width : 0;
  for (double& value : x) squares += std::pow(value -= mean, 2);
  const double deviation = std::sqrt(squares / shape.width + shape.eps);
  for (double& value : x) value /= deviation;
  return x;
}

TEST_P(CudaKernels, NormAddsTheResidualFirst) {
  for (const int width : {1, between(2, 300), 128, 576, GetParam().is_aligned ? 6144 : 4096}) {
    for (const bool centered : {false, true}) {
      const NormShape shape{between(1, 3000 / width % 40 + 2), width, 1e-5F, centered};
      const int64_t count = shape.rows * width;
      const Array x = normal(count), residual = normal(count);
      const Array weight = normal(width, 1, wide()), bias = normal(width);
      Array sum = unwritten(count), y = unwritten(count);
      const bool adds = between(0, 1) == 1 || width == 576;
      ASSERT_TRUE(kernels().norm(queue_, {shape, x, adds ? residual : In(), weight,
                                          centered ? bias : In(), adds ? sum : Out(), y}));

      Doubles input = x.values(), expected;
      if (adds) {
        const Doubles other = residual.values();
        for (int64_t i = 0; i < count; ++i) input[i] += other[i];
        EXPECT_TRUE(near(sum, input, 0));
        input = sum.values();
      }
      const Doubles w = weight.values(), b = bias.values();
      for (int64_t row = 0; row < shape.rows; ++row) {
        const Doubles n = normed(slice(input, row * width, width), shape);
        for (int c = 0; c < width; ++c) expected.push_back(n[c] * w[c] + (centered ? b[c] : 0));
      }
      EXPECT_TRUE(near(y, expected, 1e-5)) << width;
    }
  }
}

TEST_P(CudaKernels, NormGradMatchesDifferences) {
  for (const int width : {between(8, 300), 128, 576, GetParam().is_aligned ? 6144 : 4096}) {
    for (const bool centered : {false, true}) {
      const NormShape shape{between(1, 3000 / width % 40 + 2), width, 1e-5F, centered};
      const int64_t count = shape.rows * width;
      const Array x = normal(count), dy = normal(count), dresidual = normal(count);
      const Array weight = normal(width, 1, wide());
      Array dx = unwritten(count, wide()), dweight = normal(width, 1, wide());
      Doubles expected_dweight = dweight.values();
      ASSERT_TRUE(kernels().norm_grad(
          queue_, {shape, dy, x, weight, centered ? In() : dresidual, dx, dweight.floats()}));

      const Doubles input = x.values(), slopes = dy.values(), w = weight.values();
      const Doubles added = dresidual.values(), actual = dx.values();
      for (int64_t start = 0; start < count; start += width) {
        const Doubles row = slice(input, start, width), n = normed(row, shape);
        for (int c = 0; c < width; ++c) expected_dweight[c] += slopes[start + c] * n[c];
        // Along a random direction, which a fault in any one element disturbs.
        Doubles ahead = row, behind = row;
        double along = 0, difference = 0;
        for (int c = 0; c < width; ++c) {
          const double step = between(0, 1) == 0 ? 1e-6 : -1e-6;
          ahead[c] += step;
          behind[c] -= step;
          along += 2 * step * (actual[start + c] - (centered ? 0 : added[start + c]));
        }
        ahead = normed(ahead, shape);
        behind = normed(behind, shape);
        for (int c = 0; c < width; ++c) {
          difference += slopes[start + c] * w[c] * (ahead[c] - behind[c]);
        }
        EXPECT_NEAR(along / 2e-6, difference / 2e-6, 1e-4) << width;
      }
      EXPECT_TRUE(near(dweight, expected_dweight, 3e-5)) << width;

      Array alone = unwritten(count);
      ASSERT_TRUE(
          kernels().norm_grad(queue_, {shape, dy, x, weight, centered ? In() : dresidual, alone}));
      EXPECT_TRUE(near(alone, actual, 0));
    }
  }
}

TEST_P(CudaKernels, NormGradSumsMoreRowsThanItsGridHolds) {
  const NormShape shape{GetParam().is_aligned ? 1100 : 1, 1032, 1e-5F};
  const Array ones(Doubles(shape.rows * shape.width, 1), GetParam());
  Array dweight(Doubles(shape.width), wide());
  ASSERT_TRUE(kernels().norm_grad(queue_, {shape, ones, ones, ones, {}, {}, dweight.floats()}));
  EXPECT_TRUE(near(dweight, Doubles(shape.width, shape.rows / std::sqrt(1 + 1e-5)), 5e-3));
}

TEST_P(CudaKernels, RopeTurnsPairsIntoTheirSlots) {
  const int odd = 2 * between(1, 20);
  for (Rope a : {Rope{.heads = 3, .head_dim = 128, .table_width = 128},
                 Rope{.heads = 32, .head_dim = 128, .offset = 8, .table_width = 64},
                 Rope{.heads = 2, .head_dim = odd + 5, .offset = 3, .table_width = odd}}) {
    for (int variant = 0; variant < 4; ++variant) {
      a.rows = between(2, 5);
      a.interleaved = variant % 2 == 1;
      a.inverse = between(0, 1) == 1;
      const int width = a.heads * a.head_dim, half = a.table_width / 2;
      const Array x = normal(a.rows * width);
      const Array table = normal(a.rows * a.table_width, 1, variant == 3 ? GetParam() : wide());
      Array y = unwritten(int64_t{9} * width);
      Ints slots = permutation(9);
      slots[1] = -1;
      a.x = x, a.table = table, a.y = y;
      a.slots = variant < 2 ? slots.data() : nullptr;
      kernels().rope(queue_, a);

      const Doubles input = x.values(), angles = table.values();
      Doubles expected(size_t{9} * width, kNan);
      for (int row = 0; row < a.rows; ++row) {
        const int64_t target = a.slots ? slots[row] : row;
        if (target < 0) continue;
        const double* in = &input[int64_t{row} * width];
        double* out = &expected[target * width];
        std::copy_n(in, width, out);
        for (int head = a.offset; head < width; head += a.head_dim) {
          for (int j = 0; j < half; ++j) {
            const int first = head + (a.interleaved ? 2 * j : j);
            const int second = first + (a.interleaved ? 1 : half);
            const double c = angles[row * a.table_width + j];
            const double s = angles[row * a.table_width + half + j] * (a.inverse ? -1 : 1);
            out[first] = in[first] * c - in[second] * s;
            out[second] = in[second] * c + in[first] * s;
          }
        }
      }
      EXPECT_TRUE(near(y, expected, 2e-6)) << a.head_dim << " " << variant;
    }
  }
}

TEST_P(CudaKernels, RopeTableRoundsItsAnglesToFp32) {
  const std::vector<float> frequencies = {1, 0.31F, 0.002F};
  const Ints positions = ids(70, 0, 1000000);
  Array table = unwritten(int64_t{70} * 6);
  ASSERT_TRUE(
      kernels().rope_table(queue_, {positions.data(), 70, frequencies.data(), 3, 1.2, table}));
  Doubles expected;
  for (const int32_t position : positions) {
    for (int i = 0; i < 6; ++i) {
      const double angle = static_cast<float>(position) * frequencies[i % 3];
      expected.push_back(1.2 * (i < 3 ? std::cos(angle) : std::sin(angle)));
    }
  }
  EXPECT_TRUE(near(table, expected, 1e-7));
}

double apply(Nonlinearity f, double x) {
  using std::numbers::pi;
  switch (f) {
    case Nonlinearity::silu: return x / (1 + std::exp(-x));
    case Nonlinearity::gelu: return x * std::erfc(-x / std::sqrt(2)) / 2;
    case Nonlinearity::gelu_tanh:
      return x * (1 + std::tanh(std::sqrt(2 / pi) * (x + 0.044715 * x * x * x))) / 2;
    case Nonlinearity::relu: break;
  }
  return std::max(x, 0.0);
}

TEST_P(CudaKernels, ActivationsOfOneOrBothHalvesOfAMatrix) {
  for (int variant = 0; variant < 16; ++variant) {
    const auto f = static_cast<Nonlinearity>(variant % 4);
    const bool is_gated = variant / 4 % 2 == 0;
    const int width = variant < 8 ? 8 * between(1, variant == 0 ? 600 : 9) : between(1, 300);
    const int64_t rows = between(2, 4), count = rows * width;
    const int64_t half_bytes = int64_t{width} * (GetParam().is_bf16 ? 2 : 4);
    Array both = normal(2 * count, 3), y = unwritten(count), dboth = unwritten(2 * count);
    both.set(0, -200);
    both.set(int64_t{2} * width, 200);
    const Array dy = normal(count);
    const Out x = both, dx = dboth;
    const In up{static_cast<char*>(x.data) + half_bytes, x.is_bf16};
    const Out dup{static_cast<char*>(dx.data) + half_bytes, dx.is_bf16};
    const Activation a{f, rows, width, 2 * width, both, is_gated ? up : In()};
    kernels().activation(queue_, a, y);
    kernels().activation_grad(queue_, a, dy, dx, is_gated ? dup : Out());

    const Doubles input = both.values(), slopes = dy.values();
    Doubles expected(count), expected_grad(2 * count, kNan);
    for (int64_t i = 0; i < count; ++i) {
      const int64_t own = i + i / width * width;
      const double value = input[own], factor = is_gated ? input[own + width] : 1;
      expected[i] = apply(f, value) * factor;
      expected_grad[own] =
          slopes[i] * factor * (apply(f, value + 1e-7) - apply(f, value - 1e-7)) / 2e-7;
      if (is_gated) expected_grad[own + width] = slopes[i] * apply(f, value);
    }
    EXPECT_TRUE(near(y, expected, 2e-5)) << variant;
    EXPECT_TRUE(near(dboth, expected_grad, 3e-5)) << variant;
  }
}

TEST_P(CudaKernels, AdamWFollowsItsDefinition) {
  const int64_t count = 8 * between(300, 600) + between(1, 7);
  Array master = normal(count, 1, wide()), copy = unwritten(count);
  Array exp_avg(Doubles(count), wide()), exp_avg_sq(Doubles(count), wide());
  Doubles weight = master.values(), mean(count), square(count);
  for (int step = 1; step <= 3; ++step) {
    Array grad = normal(count, 1, wide());
    const Doubles g = grad.values();
    double total = 7, squares = 7;
    kernels().add_squares(queue_, grad.floats(), count, &total);
    kernels().adamw(queue_,
                    {0.01, 0.9, 0.99, 1e-3, 0.1, 0.5, step, count, master.floats(), grad.floats(),
                     exp_avg.floats(), exp_avg_sq.floats(), step == 2 ? Out() : copy});
    for (int64_t i = 0; i < count; ++i) {
      squares += g[i] * g[i];
      mean[i] = 0.9 * mean[i] + 0.1 * 0.5 * g[i];
      square[i] = 0.99 * square[i] + 0.01 * std::pow(0.5 * g[i], 2);
      const double root = std::sqrt(square[i] / (1 - std::pow(0.99, step)));
      weight[i] -= 0.01 * (0.1 * weight[i] + mean[i] / (1 - std::pow(0.9, step)) / (root + 1e-3));
    }
    EXPECT_NEAR(total, squares, 1e-9);
    EXPECT_EQ(grad.values(), Doubles(count));
  }
  EXPECT_TRUE(near(master, weight, 1e-6));
  EXPECT_TRUE(near(exp_avg, mean, 1e-7));
  EXPECT_TRUE(near(exp_avg_sq, square, 1e-8));
  EXPECT_TRUE(near(copy, master.values(), 0));
}

TEST_P(CudaKernels, UnpackGivesEachCodesValueTimesItsScale) {
  Array table = normal(16, 1, {});
  for (const auto& [size, scale_bytes] : {std::pair(64, 4), {32, 1}}) {
    const int blocks = between(1, 70);
    std::vector<uint8_t> data;
    Doubles expected;
    for (int block = 0; block < blocks; ++block) {
      const float scale = std::ldexp(scale_bytes == 1 ? 1.0F : 1.25F, between(-3, 3));
      const uint32_t bits = std::bit_cast<uint32_t>(scale) >> (scale_bytes == 1 ? 23 : 0);
      for (int i = 0; i < scale_bytes; ++i) data.push_back(bits >> 8 * i & 0xff);
      const Ints codes = ids(size, 0, 15);
      for (int i = 0; i < size; ++i) {
        if (i % 32 < 16) data.push_back(codes[i] | codes[i + 16] << 4);
        expected.push_back(table.floats()[codes[i]] * scale);
      }
    }
    Array y = unwritten(std::ssize(expected));
    kernels().unpack(queue_, {data.data(), blocks, size, scale_bytes, table.floats(), y});
    EXPECT_TRUE(near(y, expected, 0));
  }
}

}  // namespace
}  // namespace treadle::cuda
