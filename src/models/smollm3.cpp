// SmolLM3: Llama, with some layers that have no rope.

#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {

void build_smollm3(ModelBuilder& b) {
  const Config& config = b.config;
  Decoder decoder(b, {.vocab_size = 128256,
                      .hidden_size = 2048,
                      .num_layers = 36,
                      .pad_token_id = 128004,
                      .tied = true});
  // For all its name, the list has 1 where a layer has rope.
  const std::vector<int64_t> listed = config.integers("no_rope_layers");
  const int64_t period = config.dimension("no_rope_layer_interval", 4);
  if (config.has("no_rope_layers") && std::ssize(listed) < decoder.num_layers) {
    config.refuse("no_rope_layers",
                  "it must list " + std::to_string(decoder.num_layers) + " layers");
  }
  const auto turns = [&](int layer) {
    return listed.empty() ? (layer + 1) % period != 0 : listed[layer] != 0;
  };
  const bool slides = config.flag("use_sliding_window", false) && decoder.window_size(0) > 0;

  const bool bias = config.flag("attention_bias", false);
  AttentionOptions options{
      .defaults = {.heads = 16, .kv_heads = 4},
      .qkv_bias = bias,
      .output_bias = bias,
      .windows = decoder.windows(0, [&](int layer) { return slides && !turns(layer); })};
  const Value table =
      b.rope_table(read_heads(decoder, config, options.defaults).head_dim, {32768, 2e6});
  options.tables = [&](int layer) {
    return turns(layer) ? RopeTables{table, table} : RopeTables();
  };
  const Block attention = grouped_attention(decoder, options);
  decoder.build(attention, decoder.dense_mlp(11008, config.flag("mlp_bias", false)));
}

}  // namespace treadle
