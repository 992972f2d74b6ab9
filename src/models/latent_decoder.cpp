#include "models/latent_decoder.h"

#include <cmath>

#include "base/error.h"
#include "models/rope.h"
#include "ops/attention.h"
#include "ops/latent_attention.h"

namespace treadle {
namespace {

// Under rope scaling these models sharpen every score, not only the rotated part.
double scale_for_rope(const Config& config) {
  const Config rope = rope_section(config);
  const double factor = rope.number("factor", 1), all = rope.number("mscale_all_dim", 0);
  if (rope.text("rope_type", rope.text("type", "default")) == "default" || factor <= 1) return 1;
  return std::pow(0.1 * all * std::log(factor) + 1, 2);
}

// The absorbed form: queries move into the latent space, so that the cache holds one short row for
// each token, and on the CPU training computes exactly what decoding does.
Block latent_attention(ModelBuilder& b, const LatentDefaults& defaults,
                       const LatentOptions& options) {
  const Config& config = b.config;
  const int64_t heads = config.dimension("num_attention_heads", defaults.heads);
  if (config.dimension("num_key_value_heads", heads) != heads) {
    config.refuse("num_key_value_heads", "it must equal num_attention_heads");
  }
  const int64_t q_rank =
      config.is_null("q_lora_rank") ? 0 : config.dimension("q_lora_rank", defaults.q_rank);
  const int64_t kv_rank = config.dimension("kv_lora_rank", 512);
  const int64_t nope = config.dimension("qk_nope_head_dim", defaults.nope_dim);
  const int64_t turning = config.dimension("qk_rope_head_dim", 64);
  const int64_t value = config.dimension("v_head_dim", defaults.value_dim);
  if (turning % 2 != 0) config.refuse("qk_rope_head_dim", "it must be even");
  const bool bias = config.flag("attention_bias", false);
  // transformers fixes it at 1e-6; Megatron and vLLM use rms_norm_eps.
  const double eps = config.number("latent_norm_eps", 1e-6);
  const double scale = scale_for_rope(config) / std::sqrt(nope + turning);
  const ops::Rope rope(turning, 0, config.flag("rope_interleave", true));
  const Value table = b.rope_table(turning, {defaults.max_positions});

  return [=, &b](const std::string& name, int layer, Value x) {
    Graph& graph = b.graph;
    Value q_latent = x;
    if (q_rank) {
      q_latent = b.linear(name + ".q_a_proj", x, q_rank, bias);
      q_latent = b.rms_norm(name + ".q_a_layernorm", q_latent, eps);
    }
    const Values q_parts = graph.add_all(
        ops::Split(heads, {nope, turning}),
        {b.linear(name + (q_rank ? ".q_b_proj" : ".q_proj"), q_latent, heads * (nope + turning),
                  /*bias=*/false, ShardSpec::outputs(heads))});
    const Values kv_parts =
        graph.add_all(ops::Split(1, {kv_rank, turning}),
                      {b.linear(name + ".kv_a_proj_with_mqa", x, kv_rank + turning, bias)});
    const Value up =
        b.matrix(name + ".kv_b_proj", heads * (nope + value), kv_rank, ShardSpec::outputs(heads));

    const Value q = graph.add(ops::Concat(heads),
                              {graph.add(ops::HeadLinear(heads, 0, nope, true), {q_parts[0], up}),
                               graph.add(rope, {q_parts[1], table})});
    Value kv = graph.add(ops::Concat(1), {b.rms_norm(name + ".kv_a_layernorm", kv_parts[0], eps),
                                          graph.add(rope, {kv_parts[1], table})});
    kv = graph.add(ops::Keys(), {kv});

    Values in = {q, kv};
    if (options.select)
      in.push_back(options.select({name, layer, x, q_latent, table, q, kv, scale}));
    Value y = graph.add(ops::LatentAttention(kv_rank, scale), in);
    y = graph.add(ops::HeadLinear(heads, nope, value, false), {y, up});
    return b.linear(name + ".o_proj", y, b.width(x), bias, ShardSpec::inputs(heads));
  };
}

}  // namespace

void build_latent_decoder(ModelBuilder& b, const LatentDefaults& defaults,
                          const LatentOptions& options) {
  Decoder decoder(b, defaults.decoder);
  const Block attention = latent_attention(b, defaults, options);
  const Block dense = decoder.dense_mlp(defaults.dense_width);
  const MoeOptions moe = read_sigmoid_routing(b.config, {.experts = 256,
                                                         .per_token = 8,
                                                         .width = 2048,
                                                         .normalized = true,
                                                         .scale = 2.5,
                                                         .groups = defaults.groups,
                                                         .top_groups = defaults.top_groups});

  const Block mlp = [&](const std::string& name, int layer, Value x) {
    if (layer < decoder.num_layers && options.is_dense(layer)) return dense(name, layer, x);
    return routed_and_shared_experts(decoder, name, x, moe);
  };
  decoder.build(attention, mlp);
  decoder.build_prediction_layer(attention, mlp);
}

}  // namespace treadle
