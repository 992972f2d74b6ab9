// gpt-oss: windows, sinks, and experts with biases whose matrices are stored as [in, out].

#include "models/families.h"
#include "models/grouped_attention.h"
#include "models/moe.h"

namespace treadle {
namespace {

// The matrices `name` and their biases, as a product of routed rows.
Experts expert_product(ModelBuilder& b, const std::string& name, int64_t experts, int64_t out,
                       int64_t in, ShardSpec shard_spec) {
  shard_spec.by_expert = true;
  const Value w =
      b.unmapped_parameter(name, {experts, out, in}, {.stddev = b.init_stddev()}, shard_spec);
  StoredTensor stored{.name = name, .shape = {experts, in, out}, .swaps_last_dims = true};
  for (int64_t e = 0; e < experts; ++e) stored.pieces.push_back({name, e * out * in, out * in});
  b.model.tensors.push_back(std::move(stored));
  b.model.modules.push_back({.name = name, .weights = {name}, .kind = ModuleKind::experts});

  // The outputs are a bias's last dimension.
  ShardSpec bias_spec = shard_spec.only(ShardSpec::Side::outputs);
  if (bias_spec.side == ShardSpec::Side::outputs) bias_spec.side = ShardSpec::Side::inputs;
  const Value bias = b.parameter(name + "_bias", {experts, out}, {}, bias_spec);
  return [=, &graph = b.graph](Value rows, Value offsets) {
    return graph.add(ops::GroupedBias(),
                     {graph.add(ops::GroupedLinear(), {rows, w, offsets}), bias, offsets});
  };
}

}  // namespace

void build_gpt_oss(ModelBuilder& b) {
  const Config& config = b.config;
  config.allow_only("hidden_act", {R"("silu")"});
  Decoder decoder(b,
                  {.vocab_size = 201088, .hidden_size = 2880, .num_layers = 36, .norm_eps = 1e-5});
  const bool bias = config.flag("attention_bias", true);
  const char* yarn = R"({"rope_type": "yarn", "factor": 32, "truncate": false,
                         "original_max_position_embeddings": 4096})";
  const Block attention = grouped_attention(
      decoder, {.defaults = {64, 8, 64},
                .rope = {.max_positions = 131072, .theta = 150000, .section = yarn},
                .qkv_bias = bias,
                .output_bias = bias,
                .windows = decoder.windows(128, [](int layer) { return layer % 2 == 0; }),
                .sinks = true});
  const MoeOptions moe =
      read_moe_options(config, {.width = "intermediate_size", .normalized = nullptr},
                       {.experts = 128, .per_token = 4, .width = 2880, .normalized = true});
  const ops::ClampedSwiglu swiglu(config.number("swiglu_alpha", 1.702),
                                  config.positive("swiglu_limit", 7));

  decoder.build(attention, [&](const std::string& name, int, Value x) {
    const Routing routing = route(b, name + ".router", x, moe, /*has_bias=*/true);
    // A gate and its factor are neighbours, which tp must keep together as it does a head.
    const Experts gate_up =
        expert_product(b, name + ".experts.gate_up_proj", moe.experts, 2 * moe.width,
                       decoder.hidden_size, ShardSpec::outputs(moe.width));
    const Experts down = expert_product(b, name + ".experts.down_proj", moe.experts,
                                        decoder.hidden_size, moe.width, ShardSpec::inputs());
    return run_experts(b, x, routing, moe, [&](Value rows, Value offsets) {
      return down(b.graph.add(swiglu, {gate_up(rows, offsets)}), offsets);
    });
  });
}

}  // namespace treadle
