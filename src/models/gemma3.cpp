// Gemma 3: five layers with a window to one without, and norms before and after each block.

#include <bit>
#include <cmath>

#include "models/families.h"
#include "models/gemma.h"
#include "models/grouped_attention.h"

namespace treadle {

DecoderDefaults gemma_defaults(int64_t vocab_size, int64_t num_layers) {
  return {.vocab_size = vocab_size,
          .hidden_size = 2304,
          .num_layers = num_layers,
          .pad_token_id = 0,
          .tied = true,
          .activation_key = "hidden_activation",
          .activation = "gelu_pytorch_tanh"};
}

Value scale_embedding(ModelBuilder& b, Value embedded, int64_t width) {
  auto bits = std::bit_cast<uint32_t>(static_cast<float>(std::sqrt(width)));
  if (b.options.matrix_dtype == DType::bf16) bits = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000;
  return b.scale(embedded, std::bit_cast<float>(bits));
}

Block sandwich_layer(Decoder& decoder, const Block& attention, const Block& mlp) {
  return [=, &decoder, &b = decoder.b](const std::string& name, int layer, Value h) {
    const Value y =
        attention(name + ".self_attn", layer, decoder.norm(name + ".input_layernorm", h));
    h = b.add(h, decoder.norm(name + ".post_attention_layernorm", y));
    return b.add(h, decoder.norm(name + ".post_feedforward_layernorm", mlp(name, layer, h)));
  };
}

void build_gemma3(ModelBuilder& b) {
  const Config& config = b.config;
  Decoder decoder(b, gemma_defaults(262208, 26));
  b.norms_add_one = true;
  // The multimodal class of transformers would leave a cap out.
  if (!b.model.is_multimodal) b.model.logit_cap = config.number("final_logit_softcapping", 0);

  const bool bias = config.flag("attention_bias", false);
  const int64_t period = config.dimension("sliding_window_pattern", 6);
  AttentionOptions options{
      .defaults = {8, 4, 256},
      .rope = {131072, 1e6},
      .qkv_bias = bias,
      .output_bias = bias,
      .qk_norm = QkNorm::each_head,
      .windows = decoder.windows(4096, [&](int layer) { return (layer + 1) % period != 0; }),
      .scale = 1 / std::sqrt(config.positive("query_pre_attn_scalar", 256))};
  options.tables =
      tables_by_layer_type(decoder, options, config.positive("rope_local_base_freq", 1e4));
  const Block attention = grouped_attention(decoder, options), dense = decoder.dense_mlp(9216);
  const Block mlp = [&](const std::string& name, int layer, Value h) {
    return dense(name + ".mlp", layer, decoder.norm(name + ".pre_feedforward_layernorm", h));
  };
  decoder.build(scale_embedding(b, decoder.embed(), decoder.hidden_size),
                sandwich_layer(decoder, attention, mlp));
}

}  // namespace treadle
