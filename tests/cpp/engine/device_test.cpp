// The GPU's path, on the CPU and on a pretend device.

#include <gmock/gmock.h>

#include <random>

#include "backends/gpu.h"
#include "batch/context_share.h"
#include "ops/attention.h"
#include "pretend/pretend_device.h"
#include "sampler/rollout.h"
#include "selftest/kernel_check.h"
#include "selftest/op_samples.h"

namespace treadle {
namespace {

const Device kPretend(at::kPrivateUse1, 0);

constexpr const char* kDense = R"({
  "model_type": "qwen3", "vocab_size": 61, "hidden_size": 32, "intermediate_size": 48,
  "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12,
  "initializer_range": 0.3
})";
constexpr const char* kSparse = R"({
  "model_type": "glm_moe_dsa", "vocab_size": 61, "hidden_size": 32, "intermediate_size": 48,
  "num_hidden_layers": 2, "first_k_dense_replace": 1, "num_attention_heads": 2, "q_lora_rank": 16,
  "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8,
  "index_n_heads": 4, "index_head_dim": 8, "index_topk": 9, "n_routed_experts": 4,
  "num_experts_per_tok": 2, "moe_intermediate_size": 20, "initializer_range": 0.3
})";

void expect_all_passed(const DeviceChecks& found) {
  EXPECT_GE(found.checks.size(), 12);
  for (const KernelCheck& check : found.checks)
    EXPECT_TRUE(check.passed()) << check.op << " is off by " << check.error << check.failure;
}

TEST(Lowerings, MatchTheReferenceOnTheCpu) {
  for (DType dtype : {DType::f32, DType::bf16})
    expect_all_passed(check_device_kernels(at::kCPU, "aten", dtype, /*seed=*/1));
}

TEST(Lowerings, MatchTheReferenceOnADevice) {
  expect_all_passed(check_device_kernels(kPretend, "cudnn", DType::bf16, /*seed=*/2));
}

TEST(Lowerings, CudnnGivesWayToFlashAttentionInEitherPass) {
  for (const char* op : {"aten::_cudnn_attention_forward", "aten::_cudnn_attention_backward"}) {
    pretend_break(op, /*throws=*/false);
    EXPECT_THAT(check_device_kernels(kPretend, "cudnn", DType::bf16).rejected,
                testing::ElementsAre(testing::Pair("cudnn", "attention"),
                                     testing::Pair("cudnn", "attention_grad")));
  }
  pretend_break(nullptr, false);
}

TEST(Lowerings, AddToAGradientWhereTorchCannotInPlace) {
  pretend_break("aten::addmm.dtype_out", /*throws=*/true);
  const Backend aten = Backend::for_device(kPretend, "aten");
  for (const OpSample& sample : op_samples(DType::bf16, 0)) {
    if (sample.label != "linear") continue;
    const Tensor expected = sample.run(Backend::for_device(at::kCPU, "aten")).at("gradient.1");
    EXPECT_TRUE(sample.run(aten).at("gradient.1").allclose(expected, 1e-5, 1e-5));
  }
  pretend_break(nullptr, false);
}

TEST(Lowerings, AttendOverAnyForestOnAnyRankOfAContext) {
  const Backend aten = Backend::for_device(at::kCPU, "aten");
  for (uint32_t seed = 0; seed < 40; ++seed) {
    std::mt19937 random(seed);
    Forest forest;
    for (uint32_t i = 0, count = 1 + random() % 9; i < count; ++i)
      forest.add_segment(Tokens(1 + random() % 12), static_cast<int32_t>(random() % (i + 1)) - 1);
    const auto ranks = static_cast<int>(1 + seed % 3);
    const ContextShare share = share_context(forest, ranks, static_cast<int>(random() % ranks));
    const auto normal = [](int64_t rows, int64_t width) {
      return at::empty({rows, width}, at::kDouble).normal_();
    };
    const int64_t keys = int64_t{share.longest} * ranks;
    const OpSample sample{"attention",
                          std::make_shared<ops::Attention>(5, 0.4),
                          {normal(std::ssize(share.rows), 20), normal(keys, 10), normal(keys, 10)},
                          {0, 1, 2},
                          share.layout};
    const TensorMap actual = sample.run(aten);
    for (const auto& [name, expected] : sample.run(Backend::named("reference")))
      EXPECT_TRUE(actual.at(name).allclose(expected, 1e-9, 1e-9)) << name << ", seed " << seed;
  }
}

TEST(EveryOp, StaysOnItsDeviceAndNeverWaitsForIt) {
  const Backend aten = Backend::for_device(kPretend, "aten");
  for (const OpSample& sample : op_samples(DType::bf16, 0)) {
    sample.run(aten);  // Constants are sent once.
    pretend_take_stalls();
    sample.run(aten);
    EXPECT_LE(pretend_take_stalls(), 1) << sample.label;  // For its results.
  }
}

TEST(EveryReference, CanServeOnADevice) {
  const Backend there = Backend::for_device(kPretend, "reference");
  const Backend here = Backend::for_device(at::kCPU, "reference");
  for (const OpSample& sample : op_samples(DType::bf16, 0)) {
    const TensorMap actual = sample.run(there);
    for (const auto& [name, expected] : sample.run(here))
      EXPECT_TRUE(actual.at(name).allclose(expected, 1e-2, 1e-4)) << sample.label << " " << name;
  }
}

TEST(PretendDevice, RefusesWhatAGpuWould) {
  const Tensor x = to_device(at::arange(3, at::kFloat), kPretend);
  EXPECT_THROW(x.add(at::zeros({3})), c10::Error);
  EXPECT_THROW(x.add(at::zeros({3}, Device(at::kPrivateUse1, 1))), c10::Error);
  EXPECT_THROW(pretend::record([&] { x.sum().item<float>(); }), c10::Error);
  pretend_take_stalls();
  EXPECT_EQ(x.sum().item<float>() + x.nonzero().size(0), 5);
  EXPECT_EQ(pretend_take_stalls(), 2);
  EXPECT_DEATH(std::printf("%f", elements<float>(x)[0]), "");
}

class PretendRecorder final : public CudaGraphRecorder {
 public:
  static inline int recordings = 0;

  Work record(const Work& rehearsal, const Work& work) override {
    rehearsal();
    Work replay = pretend::record(work);
    ++recordings;
    return replay;
  }
};

std::shared_ptr<Model> model_on(Device device, const char* config, DType dtype = DType::bf16) {
  LoadOptions options;
  options.device = device;
  options.kernels = "aten";
  options.matrix_dtype = dtype;
  return Model::random(Config::parse(config), options);
}

using Drawn = std::vector<std::pair<Tokens, std::vector<float>>>;

// Samples end at different times, one prompt has to wait, and one outgrows the first bound on keys.
Drawn draw(const std::shared_ptr<Model>& model) {
  const SamplingSettings options{.n = 3, .max_tokens = 20, .stop_tokens = {1, 2, 3, 4}};
  Drawn drawn;
  for (const Group& group :
       Rollout(model, {{5, 6, 7}, Tokens(252, 9), {8}, {20, 21}}, options, {.max_sequences = 7})
           .finish()) {
    for (const Completion& completion : group.completions)
      drawn.emplace_back(completion.ids, completion.logprobs);
  }
  return drawn;
}

// With a new sampler, which has a cache and a recorder of its own.
Drawn sample(const std::shared_ptr<Model>& model, bool records) {
  const CudaGraphRecorder::Maker some = [](Device) -> std::unique_ptr<CudaGraphRecorder> {
    return std::make_unique<PretendRecorder>();
  };
  CudaGraphRecorder::set_maker(
      at::kPrivateUse1,
      records ? some : [](Device) { return std::unique_ptr<CudaGraphRecorder>(); });
  model->sampler.reset();
  return draw(model);
}

TEST(Decoding, ReplaysRecordedStepsWithTheSameResults) {
  constexpr const char* kRecurrent = R"({"model_type": "qwen3_5_text", "vocab_size": 50,
      "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "head_dim": 8,
      "num_attention_heads": 2, "num_key_value_heads": 1, "full_attention_interval": 2,
      "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8,
      "linear_value_head_dim": 8, "initializer_range": 0.3})";
  constexpr const char* kWindowed = R"({"model_type": "gpt_oss", "vocab_size": 50,
      "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8,
      "num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4,
      "sliding_window": 5, "initializer_range": 0.3})";
  for (const char* config : {kDense, kSparse, kRecurrent, kWindowed}) {
    const auto model = model_on(kPretend, config);
    pretend_take_launches();
    const auto expected = sample(model, /*records=*/false);
    const int64_t launches = pretend_take_launches();
    PretendRecorder::recordings = 0;
    EXPECT_EQ(sample(model, /*records=*/true), expected);
    EXPECT_THAT(PretendRecorder::recordings, testing::AllOf(testing::Ge(2), testing::Le(4)));
    EXPECT_LT(pretend_take_launches(), launches * 2 / 3);
  }
}

TEST(Decoding, KeepsItsRecordingsOnceAnUpdateHasLeftRoom) {
  const auto model = model_on(kPretend, kDense), fresh = model_on(kPretend, kDense);
  sample(model, /*records=*/true);
  for (int step = 0; step < 3; ++step) {
    model->release_cache();
    for (const auto& each : {model, fresh}) {
      each->weights().at("model.norm.weight").mul_(1.5);
      ++each->revision;
    }
    PretendRecorder::recordings = 0;
    const auto drawn = draw(model);
    EXPECT_EQ(PretendRecorder::recordings > 1, step == 0);  // A rare shape may still be new.
    EXPECT_EQ(drawn, sample(fresh, /*records=*/true));
  }
}

TEST(Decoding, GoesOnWhenARecordingFails) {
  struct Failing final : CudaGraphRecorder {
    Work record(const Work& rehearsal, const Work&) override {
      rehearsal();
      throw std::runtime_error("cannot launch a CUDA kernel");
    }
  };
  const auto model = model_on(kPretend, kDense);
  const auto expected = sample(model, /*records=*/false);
  CudaGraphRecorder::set_maker(at::kPrivateUse1, [](Device) -> std::unique_ptr<CudaGraphRecorder> {
    return std::make_unique<Failing>();
  });
  model->sampler.reset();
  testing::internal::CaptureStderr();
  EXPECT_EQ(draw(model), expected);
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              testing::MatchesRegex("warning: decoding goes on without CUDA graphs[^\n]*\n"));
}

TEST(FirstUse, ReplacesAWrongKernelAndThenRecordsNothingThatNeedsTheHost) {
  pretend_break("aten::_flash_attention_forward", /*throws=*/false);
  testing::internal::CaptureStderr();
  const auto model = model_on(Device(at::kPrivateUse1, 1), kDense);
  const std::string warnings = testing::internal::GetCapturedStderr();
  EXPECT_THAT(warnings,
              testing::MatchesRegex("warning: [^\n]*aten kernel for attention is off[^\n]*\n"));
  const Backend reference = Backend::for_device(model->device(), "reference");
  EXPECT_EQ(model->backend().find("attention"), reference.find("attention"));
  EXPECT_NE(model->backend().find("linear"), reference.find("linear"));

  PretendRecorder::recordings = 0;
  EXPECT_EQ(sample(model, /*records=*/true), sample(model, /*records=*/false));
  EXPECT_EQ(PretendRecorder::recordings, 0);
  pretend_break(nullptr, false);
}

TEST(FirstUse, StopsAtTheKernelThatMakesTheDeviceFault) {
  pretend_fault_at("aten::_flash_attention_forward");
  const auto check = [] { check_device_kernels(kPretend, "aten", DType::bf16, /*seed=*/3); };
  EXPECT_THAT(check, testing::ThrowsMessage<InputError>(
                         testing::HasSubstr("the aten kernel for attention made")));
  EXPECT_THAT(check, testing::ThrowsMessage<InputError>(testing::HasSubstr("torch cannot run on")));
  pretend_break(nullptr, false);
}

TEST(GpuModel, ACardIsRefusedByNameOnlyForWhatItLacks) {
  const GpuModel turing{"Tesla T4", 75}, ampere{"A100", 80};
  const auto is_named = testing::ThrowsMessage<InputError>(testing::HasSubstr("Tesla T4 (sm_75)"));
  EXPECT_THAT([&] { turing.require("aten", DType::bf16); }, is_named);
  EXPECT_THAT([&] { turing.require("cuda", DType::f32); }, is_named);
  EXPECT_NO_THROW(turing.require("aten", DType::f32));
  EXPECT_NO_THROW(ampere.require("cuda", DType::bf16));
}

}  // namespace
}  // namespace treadle
