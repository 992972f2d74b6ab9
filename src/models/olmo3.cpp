// OLMo 3: norms after the blocks, and q and k normed across their heads.

#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {

void build_olmo3(ModelBuilder& b) {
  constexpr double kTheta = 5e5;
  Decoder decoder(b, {.vocab_size = 50304,
                      .hidden_size = 4096,
                      .num_layers = 32,
                      .norm_eps = 1e-5,
                      .pad_token_id = 1});
  const bool bias = b.config.flag("attention_bias", false);
  AttentionOptions options{
      .rope = {2048, kTheta},
      .qkv_bias = bias,
      .output_bias = bias,
      .qk_norm = QkNorm::all_heads,
      .windows = decoder.windows(4096, [](int layer) { return (layer + 1) % 4 != 0; })};
  options.tables = tables_by_layer_type(decoder, options, kTheta);
  const Block attention = grouped_attention(decoder, options), mlp = decoder.dense_mlp(11008);
  decoder.build(decoder.embed(), [&](const std::string& name, int layer, Value h) {
    h = b.add(h, decoder.norm(name + ".post_attention_layernorm",
                              attention(name + ".self_attn", layer, h)));
    return b.add(h,
                 decoder.norm(name + ".post_feedforward_layernorm", mlp(name + ".mlp", layer, h)));
  });
}

}  // namespace treadle
