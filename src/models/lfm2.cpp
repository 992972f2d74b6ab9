// LFM2 and 2.5: gated short convolutions, with Qwen3's attention in some layers.

#include <algorithm>

#include "base/round_up.h"
#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {
namespace {

int64_t mlp_width(const Config& config) {
  const int64_t stated =
      config.dimension("block_ff_dim", config.dimension("intermediate_size", 12288));
  if (!config.flag("block_auto_adjust_ff_dim", true)) return stated;
  const int64_t width = std::max<int64_t>(2 * stated / 3, 1);
  const char* key = "block_ffn_dim_multiplier";
  if (config.is_null(key)) return width;
  const double scaled = config.positive(key, 1) * width;
  if (scaled < 1 || scaled > Config::kMaxDimension)
    config.refuse(key, "it gives no possible width");
  return round_up(static_cast<int64_t>(scaled), config.dimension("block_multiple_of", 256));
}

Value gated_conv(ModelBuilder& b, const std::string& name, Value x) {
  const bool bias = b.config.flag("conv_bias", false);
  const ModelBuilder::Output part{b.width(x)};
  const Values parts = b.fused_linear(name + ".in_proj", x, {part, part, part}, bias);
  const Value y = b.short_conv(name + ".conv", {b.multiply(parts[0], parts[2])}, {part},
                               b.config.integer("conv_L_cache", 3, 2, 64), bias)[0];
  return b.linear(name + ".out_proj", b.multiply(parts[1], y), part.width, bias,
                  ShardSpec::inputs());
}

}  // namespace

void build_lfm2(ModelBuilder& b) {
  const Config& config = b.config;
  Decoder decoder(b, {.vocab_size = 65536,
                      .hidden_size = 2560,
                      .num_layers = 32,
                      .norm_eps = 1e-5,
                      .pad_token_id = 0,
                      .tied = true,
                      .norm_eps_key = "norm_eps",
                      .final_norm = "embedding_norm"});
  decoder.tied = config.flag("tie_embedding", decoder.tied);
  const std::vector<int64_t> attending = config.integers("full_attn_idxs");
  const std::vector<bool> convolves = decoder.layers_of_type("conv", [&](int layer) {
    return config.has("full_attn_idxs") && std::ranges::count(attending, layer) == 0;
  });
  const Block attention = grouped_attention(decoder, {.defaults = {.kv_heads = 8},
                                                      .rope = {128000, 1e6},
                                                      .qk_norm = QkNorm::each_head,
                                                      .windows = {0},
                                                      .q_norm = ".q_layernorm",
                                                      .k_norm = ".k_layernorm",
                                                      .output = ".out_proj"});
  const int64_t width = mlp_width(config);

  decoder.build(decoder.embed(), [&](const std::string& name, int layer, Value h) {
    Value x = decoder.norm(name + ".operator_norm", h);
    h = b.add(h, convolves[layer] ? gated_conv(b, name + ".conv", x)
                                  : attention(name + ".self_attn", layer, x));
    x = decoder.norm(name + ".ffn_norm", h);
    const Value gate = b.linear(name + ".feed_forward.w1", x, width, false, ShardSpec::outputs());
    const Value up = b.linear(name + ".feed_forward.w3", x, width, false, ShardSpec::outputs());
    x = b.activate(ops::Nonlinearity::silu, gate, up);
    return b.add(
        h, b.linear(name + ".feed_forward.w2", x, decoder.hidden_size, false, ShardSpec::inputs()));
  });
}

}  // namespace treadle
