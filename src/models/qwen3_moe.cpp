// Qwen3's attention, with experts chosen by softmax.

#include <algorithm>

#include "models/families.h"
#include "models/grouped_attention.h"
#include "models/moe.h"

namespace treadle {

void build_qwen3_moe(ModelBuilder& b) {
  const Config& config = b.config;
  const bool bias = config.flag("attention_bias", false);
  const MoeOptions moe =
      read_moe_options(config, {}, {.experts = 128, .per_token = 8, .width = 768});
  const int64_t period = config.dimension("decoder_sparse_step", 1);
  const std::vector<int64_t> dense_layers = config.integers("mlp_only_layers");

  Decoder decoder(b, {.vocab_size = 151936, .hidden_size = 2048, .num_layers = 24});
  AttentionOptions options{.defaults = {.kv_heads = 4},
                           .rope = {.max_positions = 32768},
                           .qkv_bias = bias,
                           .output_bias = bias,
                           .qk_norm = QkNorm::each_head};
  if (config.flag("use_sliding_window", false)) options.windows = decoder.uniform_windows(4096);
  const Block attention = grouped_attention(decoder, options);
  const Block dense = decoder.dense_mlp(6144);
  decoder.build(attention, [&](const std::string& name, int layer, Value x) {
    const bool is_dense = (layer + 1) % period != 0 || std::ranges::count(dense_layers, layer) > 0;
    return is_dense ? dense(name, layer, x) : routed_experts(decoder, name, x, moe);
  });
}

}  // namespace treadle
