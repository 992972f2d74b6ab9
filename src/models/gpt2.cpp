// GPT-2: learned positions, layer norm, and matrices stored transposed with q, k and v side by
// side.

#include <cmath>

#include "models/families.h"
#include "ops/movement.h"

namespace treadle {
namespace {

// The module `name`, stored as [in, parts * out], as `parts` products of width `out`.
Values project(ModelBuilder& b, const std::string& name, Value x, int64_t out, double stddev,
               ShardSpec shard_spec, int64_t parts = 1) {
  return b.fused_linear(name, x, std::vector<ModelBuilder::Output>(parts, {out, shard_spec}),
                        /*bias=*/true, ModuleKind::transposed, stddev);
}

// transformers takes the usual name of a size in place of GPT-2's own.
std::string size_key(const Config& config, const char* usual, const char* own) {
  const bool has_own = config.has(own);
  return config.has(usual) || !has_own ? usual : own;
}

}  // namespace

void build_gpt2(ModelBuilder& b) {
  const Config& config = b.config;
  const int64_t hidden = config.dimension(size_key(config, "hidden_size", "n_embd"), 768);
  const std::string heads_key = size_key(config, "num_attention_heads", "n_head");
  const int64_t heads = config.dimension(heads_key, 12);
  const int64_t layers = b.num_layers(size_key(config, "num_hidden_layers", "n_layer"), 12);
  const int64_t limit =
      config.dimension(size_key(config, "max_position_embeddings", "n_positions"), 1024);
  const int64_t inner = config.dimension("n_inner", 4 * hidden);
  const double eps = config.number("layer_norm_epsilon", 1e-5);
  const ops::Activation activation(b.nonlinearity("activation_function", "gelu_new"));
  if (hidden % heads != 0) {
    config.refuse(heads_key, "it must divide the hidden size, " + std::to_string(hidden));
  }
  const int64_t head_dim = hidden / heads;
  const double scale = config.flag("scale_attn_weights", true) ? 1 / std::sqrt(head_dim) : 1;
  const bool scale_by_layer = config.flag("scale_attn_by_inverse_layer_idx", false);

  // Every published GPT-2 sets dropout, so it is noted rather than refused.
  std::string dropouts;
  for (const std::string key : {"attn_pdrop", "embd_pdrop", "resid_pdrop"}) {
    if (config.number(key, 0.1) > 0) dropouts += (dropouts.empty() ? "" : ", ") + key;
  }
  if (!dropouts.empty()) {
    b.model.training_notes.push_back("training uses no dropout: " + dropouts + " count as 0");
  }
  b.model.position_limit = limit;
  b.model.renamings = {{"transformer.", ""}};

  const double stddev = b.init_stddev(), residual_stddev = stddev / std::sqrt(2 * layers);
  Value h = b.embed("transformer.wte", config.dimension("vocab_size", 50257), hidden);
  const Value places = b.parameter("transformer.wpe.weight", {limit, hidden}, {.stddev = stddev});
  h = b.add(h, b.graph.add(ops::Gather::embedding(b.activation_dtype), {places, b.positions}));
  for (int layer = 0; layer < layers; ++layer) {
    b.graph.scope.layer = layer;
    const std::string name = "transformer.h." + std::to_string(layer) + ".";
    Value x = b.layer_norm(name + "ln_1", h, eps);
    const Values qkv =
        project(b, name + "attn.c_attn", x, hidden, stddev, ShardSpec::outputs(heads), 3);
    x = b.attention({head_dim, scale / (scale_by_layer ? layer + 1 : 1)}, qkv[0], qkv[1], qkv[2]);
    h = b.add(h, project(b, name + "attn.c_proj", x, hidden, residual_stddev,
                         ShardSpec::inputs(heads))[0]);
    x = b.layer_norm(name + "ln_2", h, eps);
    x = b.graph.add(activation,
                    project(b, name + "mlp.c_fc", x, inner, stddev, ShardSpec::outputs()));
    h = b.add(h,
              project(b, name + "mlp.c_proj", x, hidden, residual_stddev, ShardSpec::inputs())[0]);
  }
  b.end_layers();
  b.finish(b.layer_norm("transformer.ln_f", h, eps), config.flag("tie_word_embeddings", true));
}

}  // namespace treadle
