#include <gtest/gtest.h>

#include "backends/arena.h"
#include "ops/fused.h"
#include "ops/movement.h"
#include "ops/sources.h"
#include "runtime/executor.h"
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

TEST(AProductThatAdds, OverwritesItsAddendOnlyIfNothingElseHoldsIt) {
  const Backend backend = Backend::for_device(at::kCPU, "aten");
  const ops::LinearAdd op{ops::Linear()};
  const Type type(DType::f32, {2, 2});
  Graph graph;
  const Value x = graph.add(ops::Input("x", type));
  const Value kept = graph.add(ops::Scale(1), {x}), viewed = graph.add(ops::Scale(1), {x});
  graph.results() = {{"kept", kept}, {"view", graph.add(ops::View(type), {viewed})}};
  graph.results()["a"] = graph.add(op, {kept, x, x});
  graph.results()["b"] = graph.add(op, {viewed, x, x});
  graph.results()["c"] = graph.add(op, {x, kept, kept});
  const Feed feed{.inputs = {{"x", at::full({2, 2}, 1.0F)}}};
  for (const auto& [name, result] : Executor(std::move(graph), backend).run(feed))
    EXPECT_TRUE(result.eq(name == "kept" || name == "view" ? 1 : 3).all().item<bool>()) << name;
  const Tensor& ones = feed.inputs.at("x");
  EXPECT_TRUE(ones.eq(1).all().item<bool>());

  const Tensor in[] = {ones.clone(), ones, ones};
  OutputSlot out{{2, 2}};
  LayoutCache cache;
  backend.find(op.name())({op, backend, *Arena::shared(at::kCPU), {}, in, {&out, 1}, cache});
  EXPECT_TRUE(out.tensor.is_same(in[0]) && out.tensor.eq(3).all().item<bool>());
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
