#include "models/definition.h"

#include <algorithm>

#include "base/settings.h"
#include "models/families.h"

namespace treadle {
namespace {

struct Family {
  std::string_view model_type;
  std::string_view class_prefix;
  void (*build)(ModelBuilder&);
  std::string_view class_suffix = "ForCausalLM";
};

constexpr Family kFamilies[] = {
    {"deepseek_v3", "DeepseekV3", build_deepseek_v3},
    {"gemma3_text", "Gemma3", build_gemma3},
    {"gemma4_text", "Gemma4", build_gemma4},
    {"gemma4_unified_text", "Gemma4Unified", build_gemma4_unified},
    {"glm4_moe", "Glm4Moe", build_glm4_moe},
    {"glm_moe_dsa", "GlmMoeDsa", build_glm_moe_dsa},
    {"gpt2", "GPT2", build_gpt2, "LMHeadModel"},
    {"gpt_oss", "GptOss", build_gpt_oss},
    {"lfm2", "Lfm2", build_lfm2},
    {"llama", "Llama", build_llama},
    {"ministral", "Ministral", build_mistral},
    {"ministral3", "Ministral3", build_ministral3},
    {"mistral", "Mistral", build_mistral},
    {"olmo3", "Olmo3", build_olmo3},
    {"phi3", "Phi3", build_phi3},
    {"qwen2", "Qwen2", build_qwen2},
    {"qwen3", "Qwen3", build_qwen3},
    {"qwen3_5_moe_text", "Qwen3_5Moe", build_qwen3_5_moe},
    {"qwen3_5_text", "Qwen3_5", build_qwen3_5},
    {"qwen3_moe", "Qwen3Moe", build_qwen3_moe},
    {"smollm3", "SmolLM3", build_smollm3},
};

// A multimodal model, whose text model is in text_config.
struct Wrapper {
  std::string_view model_type;
  std::string_view class_prefix;
  std::string_view default_text_type;
};

constexpr Wrapper kWrappers[] = {
    {"gemma3", "Gemma3", "gemma3_text"},
    {"gemma4", "Gemma4", "gemma4_text"},
    {"gemma4_unified", "Gemma4Unified", "gemma4_unified_text"},
    {"mistral3", "Mistral3", "mistral"},
    {"qwen3_5", "Qwen3_5", "qwen3_5_text"},
    {"qwen3_5_moe", "Qwen3_5Moe", "qwen3_5_moe_text"},
};

const Family& find_family(const Config& config, std::string_view fallback) {
  const std::string model_type = config.text("model_type", std::string(fallback));
  const auto* found = std::ranges::find(kFamilies, model_type, &Family::model_type);
  if (found != std::end(kFamilies)) return *found;
  std::set<std::string_view> types;
  for (const Family& family : kFamilies) types.insert(family.model_type);
  for (const Wrapper& wrapper : kWrappers) types.insert(wrapper.model_type);
  std::string known;
  for (std::string_view type : types) known += (known.empty() ? "" : ", ") + std::string(type);
  config.refuse("model_type", "the supported architectures are " + known);
}

// The class that transformers loads it into. The config may also name the one without a head.
std::string architecture_of(const Config& config, std::string_view prefix,
                            std::string_view suffix) {
  std::string architecture = fmt::format("{}{}", prefix, suffix);
  for (const std::string& name : config.texts("architectures")) {
    if (name != architecture && name != fmt::format("{}Model", prefix) &&
        name != fmt::format("{}TextModel", prefix)) {
      config.refuse("architectures", "only " + architecture + " is supported");
    }
  }
  return architecture;
}

// Keys by which architectures depart from each other. A config that sets one that its family has
// not read describes a model that we would compute wrongly, whatever its model_type says.
void refuse_foreign_keys(const Config& config) {
  const auto allow_only = [&](std::initializer_list<const char*> keys,
                              std::initializer_list<std::string_view> supported) {
    for (const char* key : keys) {
      if (!config.consulted().contains(key)) config.allow_only(key, supported);
    }
  };
  allow_only({"attn_logit_softcapping", "final_logit_softcapping", "clip_qkv",
              "attention_chunk_size", "query_pre_attn_scalar", "attention_multiplier",
              "dual_chunk_attention_config", "no_rope_layers"},
             {});
  allow_only({"embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale",
              "partial_rotary_factor"},
             {"1"});
  allow_only({"add_cross_attention", "is_encoder_decoder", "rope_interleaved", "alibi",
              "use_bidirectional_attention"},
             {"false"});
  allow_only({"pruned_heads", "per_layer_config"}, {"{}"});
  allow_only({"is_causal"}, {"true"});
}

void check_auxiliary(const ModelDefinition& model) {
  const auto require_part = [&](const char* key, double value, bool present, const char* part) {
    require_not_negative(key, value);
    if (value > 0 && !present) {
      throw InputError("{}={:g}, but this {} model has no {}", key, value, model.model_type, part);
    }
  };
  const AuxiliaryOptions& options = model.auxiliary;
  require_part("model.mtp_loss_weight", options.mtp_loss_weight,
               static_cast<bool>(model.second_hidden), "multi-token prediction layer");
  require_part("model.indexer_loss_weight", options.indexer_loss_weight,
               !model.indexer_losses.empty(), "indexer");
  require_part("model.balance_loss_weight", options.balance_loss_weight,
               !model.balance_losses.empty(), "experts");
  require_part("model.router_bias_rate", options.router_bias_rate, !model.expert_counts.empty(),
               "router bias");
}

}  // namespace

int64_t ModelDefinition::num_parameters() const {
  int64_t count = 0;
  for (const ParameterSpec& p : parameters) {
    if (p.role == Role::trained || p.role == Role::frozen) count += element_count(p.shape);
  }
  return count;
}

int64_t ModelDefinition::num_trainable() const {
  int64_t count = 0;
  for (const ParameterSpec& p : parameters) count += p.is_trainable() ? element_count(p.shape) : 0;
  return count;
}

const ParameterSpec& ModelDefinition::parameter(const std::string& name) const {
  const auto found = std::ranges::find(parameters, name, &ParameterSpec::name);
  if (found == parameters.end()) throw GraphError("the model has no parameter {}", name);
  return *found;
}

int64_t ModelDefinition::outputs_of(const Module& module) const {
  int64_t outputs = 0;
  for (const std::string& weight : module.weights) outputs += parameter(weight).shape.end()[-2];
  return outputs;
}

bool ModelDefinition::has_packed_weights() const {
  return std::ranges::any_of(parameters, is_packed, &ParameterSpec::dtype);
}

bool ModelDefinition::has_saved_rows() const {
  return std::ranges::any_of(saved, [](const SavedTensor& each) { return !each.rows.empty(); });
}

bool ModelDefinition::has_auxiliary_parts() const {
  return auxiliary.mtp_loss_weight > 0 || !indexer_losses.empty() || !balance_losses.empty() ||
         !expert_counts.empty();
}

std::string stored_dtype(const Config& config) {
  const Config text = config.section("text_config");
  return config.text("dtype",
                     config.text("torch_dtype", text.text("dtype", text.text("torch_dtype", ""))));
}

Shape fp8_block(const Config& config) {
  const Config quantization = config.section("quantization_config");
  const std::string method = quantization.text("quant_method", "");
  if (quantization.keys().empty() || method == "mxfp4") return {128, 128};
  if (quantization.flag("load_in_4bit", false)) return {128, 128};
  if (method != "fp8")
    quantization.refuse("quant_method", "only fp8, mxfp4 and bitsandbytes' 4 bits are supported");
  quantization.allow_only("fmt", {R"("e4m3")"});
  const char* key = "weight_block_size";
  if (quantization.is_null(key)) return {};
  Shape block = quantization.has(key) ? quantization.integers(key) : Shape{128, 128};
  if (block.size() != 2 || std::ranges::min(block) < 1 || std::ranges::max(block) > 65536) {
    quantization.refuse(key, "it must give a block's rows and columns, from 1 to 65536");
  }
  return block;
}

ModelDefinition define_model(const Config& config, const ModelOptions& options) {
  ModelDefinition model{.config = config, .model_type = config.text("model_type", "")};
  const Wrapper* wrapper = std::ranges::find(kWrappers, model.model_type, &Wrapper::model_type);
  model.is_multimodal = wrapper != std::end(kWrappers);
  if (model.is_multimodal && !config.has("text_config")) {
    config.refuse("text_config", fmt::format("for a model of text alone, use model_type={}",
                                             wrapper->default_text_type));
  }
  const Config text = model.is_multimodal ? config.inner("text_config") : config;
  const Family& family = find_family(text, model.is_multimodal ? wrapper->default_text_type : "");
  model.architecture =
      model.is_multimodal
          ? architecture_of(config, wrapper->class_prefix, "ForConditionalGeneration")
          : architecture_of(config, family.class_prefix, family.class_suffix);
  fp8_block(config);

  model.auxiliary = options.auxiliary;
  ModelBuilder builder(model, text, options);
  family.build(builder);
  refuse_foreign_keys(text);
  if (options.train_per_layer_embeddings && !model.has_per_layer_embeddings) {
    throw InputError("model.train_per_layer_embeddings=true, but this {} model has none",
                     model.model_type);
  }
  check_auxiliary(model);
  model.graph.verify();
  return model;
}

}  // namespace treadle
