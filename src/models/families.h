// One function for each model_type, from its config to its graph. definition.cpp lists them.
#pragma once

#include "models/builder.h"

namespace treadle {

void build_deepseek_v3(ModelBuilder& b);
void build_gemma3(ModelBuilder& b);
void build_gemma4(ModelBuilder& b);
void build_gemma4_unified(ModelBuilder& b);
void build_glm4_moe(ModelBuilder& b);
void build_glm_moe_dsa(ModelBuilder& b);
void build_gpt2(ModelBuilder& b);
void build_gpt_oss(ModelBuilder& b);
void build_lfm2(ModelBuilder& b);
void build_llama(ModelBuilder& b);
void build_ministral3(ModelBuilder& b);
void build_mistral(ModelBuilder& b);
void build_olmo3(ModelBuilder& b);
void build_phi3(ModelBuilder& b);
void build_qwen2(ModelBuilder& b);
void build_qwen3(ModelBuilder& b);
void build_qwen3_5(ModelBuilder& b);
void build_qwen3_5_moe(ModelBuilder& b);
void build_qwen3_moe(ModelBuilder& b);
void build_smollm3(ModelBuilder& b);

}  // namespace treadle
