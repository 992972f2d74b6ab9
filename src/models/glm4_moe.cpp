// GLM-4.5 to 4.7: grouped attention with rope on half of each head, and DeepSeek-V3's experts.

#include "models/families.h"
#include "models/grouped_attention.h"
#include "models/moe.h"

namespace treadle {

void build_glm4_moe(ModelBuilder& b) {
  const Config& config = b.config;
  Decoder decoder(b,
                  {.vocab_size = 151552, .hidden_size = 4096, .num_layers = 46, .norm_eps = 1e-5});
  const Block attention = grouped_attention(
      decoder, {.defaults = {.heads = 96, .kv_heads = 8},
                .rope = {.max_positions = 131072, .share = 0.5},
                .qkv_bias = config.flag("attention_bias", false),
                .qk_norm = config.flag("use_qk_norm", false) ? QkNorm::each_head : QkNorm::none});
  const Block dense = decoder.dense_mlp(10944);
  const int64_t dense_layers =
      std::min(config.integer("first_k_dense_replace", 1, 0, INT32_MAX), decoder.num_layers);
  const MoeOptions moe = read_sigmoid_routing(
      config, {.experts = 128, .per_token = 8, .width = 1408, .normalized = true});
  const Block mlp = [&](const std::string& name, int layer, Value x) {
    return layer < dense_layers ? dense(name, layer, x)
                                : routed_and_shared_experts(decoder, name, x, moe);
  };
  decoder.build(attention, mlp);
  decoder.build_prediction_layer(attention, mlp);
}

}  // namespace treadle
