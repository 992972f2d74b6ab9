#include <gtest/gtest.h>

#include "backends/arena.h"
#include "selftest/bf16_check.h"
#include "selftest/op_samples.h"

namespace treadle {
namespace {

// The reference kernels are plain ATen, so autograd can follow a forward pass through them.
TEST(BackwardRules, MatchAutogradInFp64) {
  const Backend& reference = Backend::named("reference");
  for (uint64_t seed = 0; seed < 5; ++seed) {
    for (const OpSample& sample : op_samples(DType::f64, seed)) {
      if (sample.varying.empty()) continue;
      SCOPED_TRACE(sample.label + ", seed " + std::to_string(seed));
      const TensorMap ours = sample.run(reference);

      OpSample traced = sample;
      for (size_t i : sample.varying) traced.inputs[i] = sample.inputs[i].clone().requires_grad_();
      traced.run(reference, /*with_backward=*/false).at("output.0").backward(ours.at("dy"));
      for (size_t i : sample.varying) {
        const Tensor& gradient = ours.at("gradient." + std::to_string(i));
        EXPECT_TRUE(gradient.allclose(traced.inputs[i].grad(), 1e-10, 1e-11)) << "input " << i;
      }
    }
  }
}

TEST(TunedKernels, TheCheckOfBf16UnitsFindsAWrongProduct) {
  cpu::Kernels set = *cpu::available_kernels().back();
  set.linear_input_grad = [](const float* dy, int64_t m, const cpu::Matrix& w, const float* addend,
                             float* dx) {
    cpu::available_kernels().back()->linear_input_grad(dy, m, w, addend, dx);
    dx[m] += 0.01F;
  };
  for (const KernelCheck& check : check_bf16_gemms(set))
    EXPECT_EQ(check.passed(), check.op != "linear_input_grad") << check.op;
}

TEST(TunedKernels, MatchTheirReferencesOnEveryInstructionSet) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const std::vector<KernelCheck> checks = check_kernels(seed);
    EXPECT_GE(checks.size(), 10 * Backend::tuned_names().size());
    for (const KernelCheck& check : checks) {
      EXPECT_TRUE(check.passed()) << check.kernels << " " << check.op << " is off by "
                                  << check.error << " with seed " << seed;
    }
  }
}

TEST(Arena, JoinsNeighbouringGapsAndNeverOverlaps) {
  const auto arena = std::make_shared<Arena>();
  std::vector<Tensor> tensors;
  tensors.reserve(4);
  for (int i = 0; i < 4; ++i) tensors.push_back(arena->allocate({1024}, at::kFloat).fill_(i));
  const void* start = tensors[0].data_ptr();
  for (int i : {0, 2, 1}) tensors[i].reset();

  EXPECT_EQ(arena->allocate({3072}, at::kFloat).zero_().data_ptr(), start);
  EXPECT_NE(arena->allocate({3073}, at::kFloat).zero_().data_ptr(), start);
  EXPECT_TRUE(tensors[3].eq(3).all().item<bool>());
}

}  // namespace
}  // namespace treadle
