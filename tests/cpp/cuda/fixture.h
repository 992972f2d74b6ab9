// What the tests of the CUDA kernels share. They run on the emulated grid, once for each storage.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <deque>
#include <limits>
#include <ostream>
#include <random>
#include <vector>

#include "backends/cuda/kernels/kernels.h"

namespace treadle::cuda {

using Doubles = std::vector<double>;
using Ints = std::vector<int32_t>;

constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
constexpr double kInf = std::numeric_limits<double>::infinity();

struct Storage {
  bool is_bf16 = false;
  bool is_aligned = true;  // Else arrays begin one element past a multiple of 16 bytes.
};
void PrintTo(const Storage& storage, std::ostream* out);

// It ends where its allocation does, and starts as NaN.
class Array {
 public:
  Array(int64_t count, Storage storage);
  Array(const Doubles& values, Storage storage);

  operator In() const { return {bytes_.data() + start_, is_bf16_}; }
  operator Out() { return {bytes_.data() + start_, is_bf16_}; }
  float* floats() { return static_cast<float*>(Out(*this).data); }

  bool is_bf16() const { return is_bf16_; }
  Doubles values() const;
  void set(int64_t index, double value);

 private:
  bool is_bf16_;
  size_t start_;
  std::vector<unsigned char> bytes_;
};

// Each element is within `tolerance` of what is expected, besides the rounding of its storage. NaN
// must be where it is expected.
testing::AssertionResult near(const Array& actual, const Doubles& expected, double tolerance);

class HostQueue final : public Queue {
 public:
  void* scratch(int64_t bytes) override;
  int64_t scratch_bytes = 0;

 private:
  std::deque<std::vector<unsigned char>> blocks_;
};

class CudaKernels : public testing::TestWithParam<Storage> {
 protected:
  CudaKernels();

  static const Kernels& kernels() { return host::kernels(); }
  static Storage wide() { return {false, GetParam().is_aligned}; }
  static Array unwritten(int64_t count, Storage storage = GetParam()) { return {count, storage}; }

  int between(int low, int high);
  double uniform();
  Array normal(int64_t count, double deviation = 1, Storage storage = GetParam());
  Ints ids(int count, int low, int high);
  Ints permutation(int count);

  HostQueue queue_;
  std::mt19937 random_;
};

// The places of the `k` greatest values, ascending. Ties go to the lower one, and NaN comes last.
Ints best_places(const Doubles& values, int k);
double log_sum_exp(const Doubles& values);
Doubles slice(const Doubles& values, int64_t begin, int64_t count);

}  // namespace treadle::cuda
