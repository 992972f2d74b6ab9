// GLM-5, 5.1 and 5.2: latent attention over the keys that an indexer selects. In 5.2 most layers
// have no indexer, and share the selection of the nearest one below.

#include <algorithm>

#include "base/error.h"
#include "models/families.h"
#include "models/latent_decoder.h"
#include "models/rope.h"
#include "ops/attention.h"
#include "ops/latent_attention.h"

namespace treadle {
namespace {

// A selection has this many places for every token, however short its sequence. No weight grows
// with it, so the limits on weights do not bound it.
constexpr int64_t kMaxSelected = 65536;

constexpr LatentDefaults kDefaults = {
    .decoder = {.vocab_size = 154880, .hidden_size = 6144, .num_layers = 78, .norm_eps = 1e-5},
    .heads = 64,
    .q_rank = 2048,
    .nope_dim = 192,
    .value_dim = 256,
    .max_positions = 202752,
    .dense_width = 12288};

// A key with one entry for each layer: true for `yes` and false for `no`.
std::vector<bool> per_layer(const Config& config, const std::string& key,
                            const std::vector<std::string>& entries, int64_t layers,
                            const std::string& yes, const std::string& no) {
  std::vector<bool> flags;
  for (const std::string& entry : entries) {
    if (entry != yes && entry != no)
      config.refuse(key, fmt::format("each must be {} or {}", yes, no));
    flags.push_back(entry == yes);
  }
  if (std::ssize(flags) != layers) {
    config.refuse(key, fmt::format("it has {} entries for {} layers", flags.size(), layers));
  }
  return flags;
}

// The first of the three spellings that is present decides.
std::vector<bool> layers_with_indexer(const Config& config, int64_t layers) {
  const int64_t period = std::max<int64_t>(1, config.integer("index_topk_freq", 1, 0, INT32_MAX));
  const int64_t offset = config.integer("index_skip_topk_offset", 2, 0, INT32_MAX);
  std::string key = "index_skip_topk_offset";
  if (config.has("index_topk_pattern")) key = "index_topk_pattern";
  if (config.has("indexer_types")) key = "indexer_types";

  std::vector<bool> full;
  if (key == "index_skip_topk_offset") {
    for (int64_t i = 0; i < layers; ++i) {
      full.push_back(std::max<int64_t>(i - offset + 1, 0) % period == 0);
    }
  } else if (key == "index_topk_pattern" && config.is_text(key)) {
    std::vector<std::string> letters;
    for (char letter : config.text(key, "")) letters.emplace_back(1, letter);
    full = per_layer(config, key, letters, layers, "F", "S");
  } else {
    full = per_layer(config, key, config.texts(key), layers, "full", "shared");
  }
  if (!full[0]) config.refuse(key, "layer 0 has no layer below to share an indexer with");
  return full;
}

// Its inputs are detached: only its own loss trains it, and that loss trains nothing else.
Value index_keys(ModelBuilder& b, const IndexerInputs& in) {
  Graph& graph = b.graph;
  const int64_t heads = b.config.dimension("index_n_heads", 32);
  const int64_t head_dim = b.config.dimension("index_head_dim", 128);
  if (head_dim < b.width(in.rope_table)) {
    b.config.refuse("index_head_dim", "it must be at least qk_rope_head_dim");
  }
  const std::string name = in.name + ".indexer.";
  const ops::Rope rope(head_dim, 0, /*interleaved=*/true);
  const Value x = graph.add(ops::StopGradient(), {in.x});
  const Value q_latent = graph.add(ops::StopGradient(), {in.q_latent});

  b.trainable = b.auxiliary.indexer_loss_weight > 0;
  const Value q =
      graph.add(rope, {b.linear(name + "wq_b", q_latent, heads * head_dim), in.rope_table});
  Value k = b.layer_norm(name + "k_norm", b.linear(name + "wk", x, head_dim), 1e-6);
  k = graph.add(ops::Keys(), {graph.add(rope, {k, in.rope_table})});
  const Value w = b.linear(name + "weights_proj", x, heads);
  b.trainable = true;

  const int64_t selected = b.config.integer("index_topk", 2048, 1, kMaxSelected);
  const Value selection = graph.add(ops::IndexTopK(selected), {q, k, w});
  if (b.auxiliary.indexer_loss_weight > 0) {
    Values inputs = {q, k, w, b.multiplicity, in.q, in.kv};
    if (!b.auxiliary.dense_indexer_loss) inputs.push_back(selection);
    b.model.indexer_losses.push_back(graph.add(ops::IndexerLoss(in.scale), inputs));
  }
  return selection;
}

}  // namespace

void build_glm_moe_dsa(ModelBuilder& b) {
  const Config& config = b.config;
  config.allow_only("rope_interleave", {"true"});
  config.allow_only("indexer_rope_interleave", {"true"});
  config.allow_only("mlp_bias", {"false"});
  for (const char* key : {"rope_type", "type"})
    rope_section(config).allow_only(key, {R"("default")"});
  if (config.is_null("q_lora_rank")) config.refuse("q_lora_rank", "the indexer needs it");

  const int64_t layers = b.num_layers("num_hidden_layers", kDefaults.decoder.num_layers);
  const std::vector<bool> full = layers_with_indexer(config, layers);
  const int64_t dense_layers = config.integer("first_k_dense_replace", 3, 0, INT32_MAX);
  std::vector<bool> dense(layers);
  std::fill_n(dense.begin(), std::min(dense_layers, layers), true);
  if (const char* key = "mlp_layer_types"; config.has(key)) {
    dense = per_layer(config, key, config.texts(key), layers, "dense", "sparse");
  }

  Value selection;
  build_latent_decoder(b, kDefaults,
                       {.is_dense = [&](int layer) -> bool { return dense[layer]; },
                        .select =
                            [&](const IndexerInputs& in) {
                              if (in.layer == layers || full[in.layer])
                                selection = index_keys(b, in);
                              return selection;
                            }});
}

}  // namespace treadle
