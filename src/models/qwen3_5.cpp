// Qwen3.5 and 3.6: Gated DeltaNet, with gated attention in every fourth layer.

#include <cmath>

#include "models/families.h"
#include "models/grouped_attention.h"
#include "models/moe.h"
#include "ops/norm.h"
#include "ops/recurrent.h"

namespace treadle {
namespace {

Value gated_delta_net(Decoder& decoder, const std::string& name, Value x) {
  ModelBuilder& b = decoder.b;
  const Config& config = b.config;
  const int64_t key_heads = config.dimension("linear_num_key_heads", 16),
                heads = config.dimension("linear_num_value_heads", 32);
  const int64_t key_dim = config.dimension("linear_key_head_dim", 128),
                value_dim = config.dimension("linear_value_head_dim", 128);
  if (heads % key_heads != 0) {
    config.refuse("linear_num_key_heads",
                  "it must divide the " + std::to_string(heads) + " value heads");
  }
  const ShardSpec by_head = ShardSpec::outputs(heads);
  const ModelBuilder::Output keys{key_heads * key_dim, ShardSpec::outputs(key_heads)},
      values{heads * value_dim, by_head};

  Values qkv = b.fused_linear(name + ".in_proj_qkv", x, {keys, keys, values});
  qkv = b.short_conv(name + ".conv1d", qkv, {keys, keys, values},
                     config.integer("linear_conv_kernel_dim", 4, 2, 64));
  for (Value& part : qkv) part = b.activate(decoder.activation(), part);
  // k gets the length 1, and q 1 / sqrt(key_dim).
  const double eps = 1e-6 / key_dim;
  const Value q = b.plain_rms_norm(qkv[0], eps, key_dim, 1.0 / key_dim);
  const Value k = b.plain_rms_norm(qkv[1], eps, key_dim, 1 / std::sqrt(key_dim));

  const auto for_each_head = [&](const char* module) {
    return b.graph.add(ops::Linear(/*widens=*/true),
                       {x, b.matrix(name + module, heads, b.width(x), by_head)});
  };
  const Value beta = b.activate(ops::Nonlinearity::sigmoid, for_each_head(".in_proj_b"));
  const Value g =
      b.graph.add(ops::LogDecay(),
                  {for_each_head(".in_proj_a"),
                   b.parameter(name + ".A_log", {heads}, {.mean = 1.8, .stddev = 0.9}, by_head),
                   b.parameter(name + ".dt_bias", {heads}, {.mean = 1}, by_head)});
  Value y = b.graph.add(ops::DeltaRule(key_dim), {q, k, qkv[2], g, beta});

  // This one norm has no `1 +`.
  y = b.graph.add(ops::Norm(decoder.norm_eps, false),
                  {y, b.parameter(name + ".norm.weight", {value_dim}, {.mean = 1})});
  y = b.activate(ops::Nonlinearity::silu,
                 b.linear(name + ".in_proj_z", x, values.width, false, by_head), y);
  return b.linear(name + ".out_proj", y, decoder.hidden_size, false, ShardSpec::inputs(heads));
}

void build(Decoder& decoder, int64_t default_kv_heads, const Block& mlp) {
  ModelBuilder& b = decoder.b;
  const Config& config = b.config;
  b.norms_add_one = true;
  config.allow_only("attn_output_gate", {"true"});
  config.allow_only("mlp_only_layers", {"[]"});
  const int64_t period = config.dimension("full_attention_interval", 4);
  const std::vector<bool> is_recurrent = decoder.layers_of_type(
      "linear_attention", [&](int layer) { return (layer + 1) % period != 0; });

  const bool bias = config.flag("attention_bias", false);
  AttentionOptions options{.defaults = {16, default_kv_heads, 256},
                           .qkv_bias = bias,
                           .output_bias = bias,
                           .qk_norm = QkNorm::each_head,
                           .windows = {0},
                           .gated = true};
  const Config rope = rope_section(config);
  for (const char* key : {"mrope_section", "mrope_interleaved"})
    rope.has(key);  // Only images need them.
  const RopeDefaults defaults{32768, config.positive("rope_theta", 10000), /*share=*/0.25};
  const Value table =
      b.graph.add(b.rope_op(rope, read_heads(decoder, config, options.defaults).head_dim, defaults),
                  {b.positions});
  options.tables = [=](int) { return RopeTables{table, table}; };
  const Block attention = grouped_attention(decoder, options);

  decoder.build(decoder.embed(), [&](const std::string& name, int layer, Value h) {
    const Value x = decoder.norm(name + ".input_layernorm", h);
    h = b.add(h, is_recurrent[layer] ? gated_delta_net(decoder, name + ".linear_attn", x)
                                     : attention(name + ".self_attn", layer, x));
    return b.add(h, mlp(name + ".mlp", layer, decoder.norm(name + ".post_attention_layernorm", h)));
  });
}

}  // namespace

void build_qwen3_5(ModelBuilder& b) {
  Decoder decoder(b, {.vocab_size = 248320, .hidden_size = 4096, .num_layers = 32});
  build(decoder, /*default_kv_heads=*/4, decoder.dense_mlp(12288));
}

void build_qwen3_5_moe(ModelBuilder& b) {
  Decoder decoder(b, {.vocab_size = 248320, .hidden_size = 2048, .num_layers = 40});
  const MoeOptions moe =
      read_moe_options(b.config, {.normalized = nullptr},
                       {.experts = 256, .per_token = 8, .width = 512, .normalized = true});
  const int64_t shared_width = b.config.dimension("shared_expert_intermediate_size", 512);
  build(decoder, /*default_kv_heads=*/2, [&](const std::string& name, int, Value x) {
    const Value routed = routed_experts(decoder, name, x, moe);
    const Value shared = decoder.gated_mlp(name + ".shared_expert", x, shared_width);
    const Value gate =
        b.activate(ops::Nonlinearity::sigmoid, b.linear(name + ".shared_expert_gate", x, 1));
    return b.add(routed, b.multiply(shared, gate));
  });
}

}  // namespace treadle
