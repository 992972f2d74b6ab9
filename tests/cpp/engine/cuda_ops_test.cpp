// The CUDA kernels as ops, on CPU tensors and the emulated grid.
#include "backends/cuda_ops.h"

#include <gmock/gmock.h>

#include "cuda/emulation/grid.h"
#include "ops/norm.h"
#include "sampler/rollout.h"
#include "selftest/kernel_check.h"
#include "selftest/op_samples.h"
#include "train/trainer.h"

namespace treadle {
namespace {

class CudaOps : public testing::Test {
 protected:
  CudaOps() { lend_host_kernels(&cuda::host::kernels()); }
  ~CudaOps() override { lend_host_kernels(nullptr); }
};

TEST_F(CudaOps, PassTheChecksOfFirstUse) {
  for (const DType dtype : {DType::bf16, DType::f32}) {
    int ours = 0;
    for (const KernelCheck& check : check_device_kernels(at::kCPU, "cuda", dtype).checks) {
      ours += check.kernels == "cuda" ? 1 : 0;
      // Here the exponentials and the sums are the CPU's.
      EXPECT_LE(check.error, dtype == DType::f32 ? KernelCheck().tolerance : check.tolerance)
          << check.kernels << " " << check.op << " " << check.failure;
    }
    EXPECT_GE(ours, 20);
  }
}

// A kernel that always fell back would pass those checks too.
TEST_F(CudaOps, EachHasAUseThatLaunchesIt) {
  KernelTable table;
  add_cuda_kernels(table);
  const Backend backend = Backend::for_device(at::kCPU, "cuda");
  for (const OpSample& sample : device_op_samples(DType::bf16, 1)) {
    const std::set<std::string> ops = sample.op_names();
    if (std::ranges::none_of(ops, [&](const auto& op) { return table.contains(op); })) continue;
    const int64_t before = cuda::host::grids_run();
    sample.run(backend, /*with_backward=*/false);
    const int64_t forward = cuda::host::grids_run() - before;
    if (forward == 0) continue;
    table.erase(sample.label);
    sample.run(backend);
    if (cuda::host::grids_run() - before == 2 * forward) continue;
    for (const std::string& op : ops) table.erase(op);
  }
  for (const auto& [op, kernel] : table) ADD_FAILURE() << op;
}

TEST_F(CudaOps, ARowTooWideGoesToTheFallback) {
  const Tensor x = at::arange(int64_t{2} * 9000, at::kFloat).sin().view({2, 9000});
  const OpSample sample{
      "norm", std::make_shared<ops::Norm>(1e-5, false), {x, x[0].cos()}, {0, 1}, {}};
  const int64_t before = cuda::host::grids_run();
  const TensorMap results = sample.run(Backend::for_device(at::kCPU, "cuda"));
  EXPECT_EQ(cuda::host::grids_run(), before);
  for (const auto& [name, expected] : sample.run(Backend::named("reference"))) {
    EXPECT_TRUE(results.at(name).allclose(expected, 1e-4, 1e-5)) << name;
  }
}

constexpr const char* kQwen = R"({"model_type": "qwen3", "vocab_size": 40, "hidden_size": 32,
    "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4, "head_dim": 16,
    "num_key_value_heads": 2, "tie_word_embeddings": true, "initializer_range": 0.2})";
constexpr const char* kGpt2 = R"({"model_type": "gpt2", "vocab_size": 37, "n_embd": 12,
    "n_layer": 2, "n_head": 2, "n_positions": 32, "initializer_range": 0.2,
    "attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0})";
constexpr const char* kGlm = R"({"model_type": "glm_moe_dsa", "vocab_size": 41, "hidden_size": 16,
    "intermediate_size": 10, "moe_intermediate_size": 8, "num_hidden_layers": 2,
    "num_attention_heads": 3, "q_lora_rank": 8, "kv_lora_rank": 12, "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4, "v_head_dim": 6, "index_n_heads": 4, "index_head_dim": 8,
    "index_topk": 5, "indexer_types": ["full", "shared"], "n_routed_experts": 6,
    "num_experts_per_tok": 2, "first_k_dense_replace": 1, "initializer_range": 0.2})";

std::shared_ptr<Model> tiny(const char* config, const char* kernels, DType dtype = DType::f32) {
  LoadOptions options;
  options.kernels = kernels;
  options.matrix_dtype = dtype;
  return Model::random(Config::parse(config), options);
}

std::vector<Group> sample_groups(const std::shared_ptr<Model>& model) {
  std::vector<Group> groups =
      Rollout(model, {{1, 2, 3, 4, 5, 6, 7}, {9}},
              {.n = 2, .max_tokens = 4, .temperature = 0.8, .top_k = 20, .top_p = 0.9})
          .finish();
  for (Group& group : groups) {
    group.completions[0].advantage = 1;
    group.completions[1].advantage = -0.5;
  }
  return groups;
}

void expect_same_step(const std::shared_ptr<Model>& ours, const std::shared_ptr<Model>& theirs,
                      const std::vector<Group>& groups, double tolerance) {
  Trainer trainer(ours), other(theirs);
  GrpoLoss loss;
  loss.temperature = 0.8;
  trainer.forward_backward(groups, loss);
  other.forward_backward(groups, loss);
  const TensorMap gradients = trainer.gradients();
  for (const auto& [name, expected] : other.gradients()) {
    EXPECT_LE((gradients.at(name) - expected).norm().item<double>(),
              tolerance * expected.norm().item<double>() + 1e-6)
        << name;
  }
  const StepStats stats = trainer.optim_step(1e-2), expected = other.optim_step(1e-2);
  EXPECT_NEAR(stats.grad_norm, expected.grad_norm, tolerance * expected.grad_norm);
  EXPECT_LE(stats.logprob_gap.value().max, tolerance);
}

TEST_F(CudaOps, ModelsSampleAndTrainAsTheReferenceDoes) {
  for (const char* config : {kQwen, kGpt2, kGlm}) {
    SCOPED_TRACE(config);
    const auto ours = tiny(config, "cuda"), reference = tiny(config, "reference");
    const std::vector<Group> groups = sample_groups(ours), expected = sample_groups(reference);
    for (size_t i = 0; i < 4; ++i) {
      EXPECT_EQ(groups[i / 2].completions[i % 2].ids, expected[i / 2].completions[i % 2].ids);
    }
    expect_same_step(ours, reference, groups, 5e-5);
  }
}

TEST_F(CudaOps, AModelInBf16TrainsAsOnATen) {
  const auto ours = tiny(kQwen, "cuda", DType::bf16);
  expect_same_step(ours, tiny(kQwen, "aten", DType::bf16), sample_groups(ours), 0.1);
}

TEST(CudaKernelsOnACpu, AreRefusedByName) {
  EXPECT_THAT([] { Backend::for_device(at::kCPU, "cuda"); },
              testing::ThrowsMessage<InputError>(testing::HasSubstr("needs a GPU")));
}

}  // namespace
}  // namespace treadle
