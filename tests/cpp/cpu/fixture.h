// What the tests of the CPU kernels share. Each runs once for every kernel set.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <limits>
#include <ostream>
#include <random>
#include <vector>

#include "backends/cpu/kernels/kernels.h"

namespace treadle::cpu {

using Floats = std::vector<float>;
using Doubles = std::vector<double>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
constexpr float kInf = std::numeric_limits<float>::infinity();

// An output starts as NaN, so an element that a kernel skips fails any comparison.
inline Floats unwritten(int64_t count) { return Floats(count, kNan); }

// Each element is within absolute + relative * |expected|.
testing::AssertionResult near(const Floats& actual, const Doubles& expected, double absolute,
                              double relative = 0);

testing::AssertionResult same_bits(const Floats& actual, const Floats& expected);

// Rows [first, first + count) of x[rows, width].
Floats rows_of(const Floats& x, int64_t width, int64_t first, int64_t count = 1);

// Rounding errors in a sum of `terms` products of standard normals grow about as fast as this.
double sum_tolerance(int64_t terms);

// Cuts the values to bf16, and returns their bits.
std::vector<uint16_t> truncate_to_bf16(Floats& values);

void use_threads(int count);

// Expects `compute` to give the same bits with one, two and five threads.
void expect_same_for_any_threads(const std::function<Floats()>& compute);

// GoogleTest finds this by name; without it CTest's name for a test would hold an address.
inline void PrintTo(const Kernels* set, std::ostream* out) { *out << set->name; }

class CpuKernels : public testing::TestWithParam<const Kernels*> {
 protected:
  CpuKernels() { use_threads(2); }

  static const Kernels& kernels() { return *GetParam(); }

  int32_t between(int32_t low, int32_t high);
  double uniform();
  Floats normal(int64_t count, float deviation = 1);

  std::mt19937 random_{1234};
};

// For the sets that multiply in bf16, AMX's always among them, emulated.
class Bf16Gemms : public CpuKernels {};

}  // namespace treadle::cpu
