#include "models/grouped_attention.h"

#include <cmath>

namespace treadle {
namespace {

// q, k, v and any gate.
Values project(ModelBuilder& b, const std::string& name, Value x, const AttentionHeads& shape,
               const AttentionOptions& options) {
  const auto [heads, kv_heads, head_dim] = shape;
  const ModelBuilder::Output q{heads * head_dim * (options.gated ? 2 : 1),
                               ShardSpec::outputs(heads)};
  const ModelBuilder::Output kv{kv_heads * head_dim, ShardSpec::outputs(kv_heads)};
  if (options.fused_qkv)
    return b.fused_linear(name + ".qkv_proj", x, {q, kv, kv}, options.qkv_bias);
  Values parts;
  for (const auto& [module, out] : {std::pair(".q_proj", q), {".k_proj", kv}, {".v_proj", kv}}) {
    parts.push_back(b.linear(name + module, x, out.width, options.qkv_bias, out.shard_spec));
  }
  if (!options.gated) return parts;
  const Values halves = b.graph.add_all(ops::Split(heads, {head_dim, head_dim}), {parts[0]});
  return {halves[0], parts[1], parts[2], halves[1]};
}

}  // namespace

AttentionHeads read_heads(const Decoder& decoder, const Config& config,
                          const AttentionHeads& defaults) {
  const int64_t heads = config.dimension("num_attention_heads", defaults.heads);
  const char* kv_key = "num_key_value_heads";
  const bool follows_heads = config.is_null(kv_key) || defaults.kv_heads == 0;
  const int64_t kv_heads = config.dimension(kv_key, follows_heads ? heads : defaults.kv_heads);
  if (heads % kv_heads != 0) {
    config.refuse(kv_key, "it must divide the " + std::to_string(heads) + " attention heads");
  }
  return {heads, kv_heads,
          config.dimension("head_dim",
                           defaults.head_dim ? defaults.head_dim : decoder.hidden_size / heads)};
}

std::function<RopeTables(int)> tables_by_layer_type(Decoder& decoder,
                                                    const AttentionOptions& options,
                                                    double sliding_theta) {
  ModelBuilder& b = decoder.b;
  const int64_t head_dim = read_heads(decoder, b.config, options.defaults).head_dim;
  const auto table = [&](const char* kind, double theta) {
    const RopeDefaults defaults{options.rope.max_positions, theta};
    return b.graph.add(b.rope_op(rope_section_of(b.config, kind), head_dim, defaults),
                       {b.positions});
  };
  const Value full = table(kFullAttention, b.config.positive("rope_theta", options.rope.theta));
  const Value sliding = table(kSlidingAttention, sliding_theta);
  return [=, windows = options.windows](int layer) {
    return windows[layer] > 0 ? RopeTables{sliding, sliding} : RopeTables{full, full};
  };
}

Block grouped_attention(Decoder& decoder, AttentionOptions options) {
  ModelBuilder& b = decoder.b;
  const AttentionHeads shape = read_heads(decoder, b.config, options.defaults);
  if (options.windows.empty()) decoder.layers_of_type(nullptr, [](int) { return false; });
  options.windows.resize(decoder.num_layers + 1);  // The last is any prediction layer's.
  if (!options.tables) {
    const Value table = b.rope_table(shape.head_dim, options.rope);
    options.tables = [=](int) { return RopeTables{table, table}; };
  }

  return [=, &decoder, &b](const std::string& name, int layer, Value x) {
    const auto [heads, kv_heads, head_dim] = shape;
    const Values parts = project(b, name, x, shape, options);
    Value q = parts[0], k = parts[1];
    if (options.qk_norm != QkNorm::none) {
      const int64_t width = options.qk_norm == QkNorm::each_head ? head_dim : 0;
      q = decoder.norm(name + options.q_norm, q, width);
      k = decoder.norm(name + options.k_norm, k, width);
    }
    if (const RopeTables tables = options.tables(layer); tables.queries) {
      q = b.graph.add(ops::Rope(head_dim), {q, tables.queries});
      k = b.graph.add(ops::Rope(head_dim), {k, tables.keys});
    }
    const Value sinks = options.sinks
                            ? b.parameter(name + ".sinks", {heads}, {.stddev = b.init_stddev()},
                                          ShardSpec::outputs(heads))
                            : Value();
    const ops::Attention op(head_dim, options.scale.value_or(1 / std::sqrt(head_dim)),
                            options.windows[layer]);
    Value y = b.attention(op, q, k, parts[2], sinks);
    if (options.gated) y = b.activate(ops::Nonlinearity::sigmoid, parts[3], y);
    return b.linear(name + options.output, y, decoder.hidden_size, options.output_bias,
                    ShardSpec::inputs(heads));
  };
}

}  // namespace treadle
