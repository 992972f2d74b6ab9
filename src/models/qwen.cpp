// Qwen2 and 2.5, with biases on q, k and v; Qwen3, with a norm on each head of q and k.

#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {
namespace {

void build_dense(ModelBuilder& b, AttentionOptions options) {
  Decoder decoder(b, {.vocab_size = 151936, .hidden_size = 4096, .num_layers = 32});
  if (b.config.flag("use_sliding_window", false) && decoder.window_size(4096) > 0) {
    const int64_t first = b.config.integer("max_window_layers", 28, 0, INT32_MAX);
    options.windows = decoder.windows(4096, [&](int layer) { return layer >= first; });
  }
  options.defaults.kv_heads = 32;
  options.rope.max_positions = 32768;
  const Block attention = grouped_attention(decoder, options);
  decoder.build(attention, decoder.dense_mlp(22016));
}

}  // namespace

void build_qwen2(ModelBuilder& b) { build_dense(b, {.qkv_bias = true}); }

void build_qwen3(ModelBuilder& b) {
  const bool bias = b.config.flag("attention_bias", false);
  build_dense(b, {.defaults = {.head_dim = 128},
                  .qkv_bias = bias,
                  .output_bias = bias,
                  .qk_norm = QkNorm::each_head});
}

}  // namespace treadle
