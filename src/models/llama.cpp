// Llama 2 and 3, and SmolLM2.

#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {

void build_llama(ModelBuilder& b) {
  b.config.allow_only("sliding_window", {});
  const bool bias = b.config.flag("attention_bias", false);
  Decoder decoder(b, {.vocab_size = 32000, .hidden_size = 4096, .num_layers = 32});
  const Block attention = grouped_attention(
      decoder, {.rope = {.max_positions = 2048}, .qkv_bias = bias, .output_bias = bias});
  decoder.build(attention, decoder.dense_mlp(11008, b.config.flag("mlp_bias", false)));
}

}  // namespace treadle
