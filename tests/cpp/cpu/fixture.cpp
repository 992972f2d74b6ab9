#include "cpu/fixture.h"

#include <omp.h>

#include <bit>
#include <cmath>
#include <string>

#include "backends/cpu/kernels/bf16_gemms.h"

namespace treadle::cpu {

namespace wide {
extern const Kernels kKernels;
}
namespace emulated_tiles {
extern const Kernels kGemms;
}

namespace {

std::vector<const Kernels*> sets_under_test(bool in_bf16) {
  static const Kernels kAmx = with_bf16_gemms<wide::kKernels, emulated_tiles::kGemms>();
  std::vector<const Kernels*> sets(available_kernels().begin(), available_kernels().end());
  sets.insert(sets.end(), {&wide::kKernels, &kAmx});
  std::erase_if(sets, [=](const Kernels* set) { return set->multiplies_in_bf16 != in_bf16; });
  return sets;
}

constexpr auto kName = [](const auto& test) { return std::string(test.param->name); };

}  // namespace

INSTANTIATE_TEST_SUITE_P(, CpuKernels, testing::ValuesIn(sets_under_test(false)), kName);
INSTANTIATE_TEST_SUITE_P(, Bf16Gemms, testing::ValuesIn(sets_under_test(true)), kName);

testing::AssertionResult near(const Floats& actual, const Doubles& expected, double absolute,
                              double relative) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    const double error = std::abs(actual[i] - expected[i]);
    if (!(error <= absolute + relative * std::abs(expected[i]))) {
      return testing::AssertionFailure() << "element " << i << " is " << actual[i] << ", not "
                                         << expected[i] << ": off by " << error;
    }
  }
  return testing::AssertionSuccess();
}

testing::AssertionResult same_bits(const Floats& actual, const Floats& expected) {
  if (actual.size() != expected.size()) return testing::AssertionFailure() << "sizes differ";
  for (size_t i = 0; i < actual.size(); ++i) {
    if (std::bit_cast<uint32_t>(actual[i]) != std::bit_cast<uint32_t>(expected[i])) {
      return testing::AssertionFailure()
             << "element " << i << " is " << actual[i] << ", not " << expected[i];
    }
  }
  return testing::AssertionSuccess();
}

Floats rows_of(const Floats& x, int64_t width, int64_t first, int64_t count) {
  return {x.begin() + first * width, x.begin() + (first + count) * width};
}

double sum_tolerance(int64_t terms) { return 3e-7 * static_cast<double>(terms + 4); }

std::vector<uint16_t> truncate_to_bf16(Floats& values) {
  std::vector<uint16_t> bits;
  for (float& value : values) {
    bits.push_back(std::bit_cast<uint32_t>(value) >> 16);
    value = std::bit_cast<float>(uint32_t{bits.back()} << 16);
  }
  return bits;
}

void use_threads(int count) { omp_set_num_threads(count); }

void expect_same_for_any_threads(const std::function<Floats()>& compute) {
  use_threads(1);
  const Floats expected = compute();
  for (const int threads : {5, 2}) {
    use_threads(threads);
    EXPECT_TRUE(same_bits(compute(), expected)) << threads << " threads";
  }
}

int32_t CpuKernels::between(int32_t low, int32_t high) {
  return std::uniform_int_distribution(low, high)(random_);
}

double CpuKernels::uniform() { return std::uniform_real_distribution()(random_); }

Floats CpuKernels::normal(int64_t count, float deviation) {
  std::normal_distribution<float> distribution(0, deviation);
  Floats x(count);
  for (float& value : x) value = distribution(random_);
  return x;
}

}  // namespace treadle::cpu
