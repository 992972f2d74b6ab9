// Mistral: Llama with a window. Ministral 3 has YaRN, and scales its queries up with their
// position.

#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {

void build_mistral(ModelBuilder& b) {
  Decoder decoder(b, {.vocab_size = 32000, .hidden_size = 4096, .num_layers = 32});
  const bool slides = decoder.window_size(4096) > 0;
  const Block attention =
      grouped_attention(decoder, {.defaults = {.kv_heads = 8},
                                  .rope = {.max_positions = 131072},
                                  .windows = decoder.windows(4096, [&](int) { return slides; })});
  decoder.build(attention, decoder.dense_mlp(14336));
}

void build_ministral3(ModelBuilder& b) {
  Decoder decoder(b, {.vocab_size = 131072,
                      .hidden_size = 4096,
                      .num_layers = 34,
                      .norm_eps = 1e-5,
                      .pad_token_id = 11});
  AttentionOptions options{.defaults = {.kv_heads = 8, .head_dim = 128},
                           .windows = decoder.uniform_windows(0)};
  const Config rope = rope_section(b.config, R"({"type": "yarn", "rope_theta": 1e6, "factor": 16,
      "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
      "llama_4_scaling_beta": 0.1})");
  const double boost = rope.number("llama_4_scaling_beta", 0);
  rope.has("max_position_embeddings");  // A copy, which transformers does not read either.

  const RopeDefaults defaults{262144, b.config.positive("rope_theta", 10000)};
  ops::RopeTable op =
      b.rope_op(rope, read_heads(decoder, b.config, options.defaults).head_dim, defaults);
  const Value keys = b.graph.add(op, {b.positions});
  op.boost = boost;
  op.boost_period = rope.integer(
      "original_max_position_embeddings",
      b.config.dimension("max_position_embeddings", defaults.max_positions), 1, INT32_MAX);
  const Value queries = b.graph.add(op, {b.positions});
  options.tables = [=](int) { return RopeTables{queries, keys}; };
  const Block attention = grouped_attention(decoder, options);
  decoder.build(attention, decoder.dense_mlp(14336));
}

}  // namespace treadle
