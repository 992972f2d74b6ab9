#include "models/decoder.h"

#include <cmath>

#include "ops/movement.h"
#include "ops/rope.h"

namespace treadle {

Decoder::Decoder(ModelBuilder& b, const DecoderDefaults& defaults)
    : hidden_size(b.config.dimension("hidden_size", defaults.hidden_size)),
      num_layers(b.num_layers("num_hidden_layers", defaults.num_layers)),
      norm_eps(b.config.number("rms_norm_eps", defaults.norm_eps)),
      b_(b),
      vocab_size_(b.config.dimension("vocab_size", defaults.vocab_size)) {
  b.config.allow_only("attention_dropout", {"0"});
  b.model.base_prefix = "model.";
}

Value Decoder::layer(int index, Value h, const Block& attention, const Block& mlp) {
  const std::string name = "model.layers." + std::to_string(index) + ".";
  Value x = b_.rms_norm(name + "input_layernorm", h, norm_eps);
  h = b_.add(h, attention(name + "self_attn", index, x));
  x = b_.rms_norm(name + "post_attention_layernorm", h, norm_eps);
  return b_.add(h, mlp(name + "mlp", index, x));
}

void Decoder::build(const Block& attention, const Block& mlp) {
  // A negative id counts from the end, as it does in torch.
  const bool padded = b_.config.has("pad_token_id");
  const int64_t pad = b_.config.integer("pad_token_id", 0, -vocab_size_, vocab_size_ - 1);
  Value h = b_.embed("model.embed_tokens", vocab_size_, hidden_size,
                     padded ? (pad + vocab_size_) % vocab_size_ : -1);
  for (int index = 0; index < num_layers; ++index) {
    b_.graph.scope.layer = index;
    h = layer(index, h, attention, mlp);
  }
  b_.end_layers();
  b_.finish(b_.rms_norm("model.norm", h, norm_eps), b_.config.flag("tie_word_embeddings", false));
}

void Decoder::build_prediction_layer(const Block& attention, const Block& mlp) {
  const char* key = "num_nextn_predict_layers";
  const int64_t stored = b_.config.integer(key, 1, 0, INT32_MAX);
  if (!b_.wants_prediction_layer) return;
  if (stored != 1) b_.config.refuse(key, "multi-token prediction needs exactly one such layer");

  const std::string name = "model.layers." + std::to_string(num_layers) + ".";
  b_.graph.scope.layer = static_cast<int>(num_layers);
  const Value next = b_.rms_norm(name + "enorm", b_.embed_again(b_.next_tokens), norm_eps);
  const Value past = b_.rms_norm(name + "hnorm", b_.model.hidden, norm_eps);
  Value h = b_.linear(name + "eh_proj", b_.graph.add(ops::Concat(1), {next, past}), hidden_size);
  h = layer(b_.graph.scope.layer, h, attention, mlp);
  b_.graph.scope.layer = Scope::kHead;
  b_.model.second_hidden = b_.rms_norm(name + "shared_head.norm", h, norm_eps);
  b_.allow_copy(name + "embed_tokens.weight", /*of_head=*/false);
  b_.allow_copy(name + "shared_head.head.weight", /*of_head=*/true);
}

Value Decoder::gated_mlp(const std::string& name, Value x, int64_t width, bool bias) {
  const Value gate = b_.linear(name + ".gate_proj", x, width, bias, ShardSpec::outputs());
  const Value up = b_.linear(name + ".up_proj", x, width, bias, ShardSpec::outputs());
  const Value y = b_.graph.add(ops::Activation(b_.nonlinearity("hidden_act", "silu")), {gate, up});
  return b_.linear(name + ".down_proj", y, hidden_size, bias, ShardSpec::inputs());
}

Block Decoder::dense_mlp(int64_t default_width, bool bias) {
  const int64_t width = b_.config.dimension("intermediate_size", default_width);
  return
      [=, this](const std::string& name, int, Value x) { return gated_mlp(name, x, width, bias); };
}

Block Decoder::grouped_attention(const AttentionOptions& options) {
  const Config& config = b_.config;
  const int64_t heads = config.dimension("num_attention_heads", 32);
  const char* kv_key = "num_key_value_heads";
  const bool follows_heads = config.is_null(kv_key) || options.default_kv_heads == 0;
  const int64_t kv_heads =
      config.dimension(kv_key, follows_heads ? heads : options.default_kv_heads);
  if (heads % kv_heads != 0) {
    config.refuse(kv_key, "it must divide the " + std::to_string(heads) + " attention heads");
  }
  const int64_t head_dim = config.dimension(
      "head_dim", options.default_head_dim ? options.default_head_dim : hidden_size / heads);
  if (head_dim == 0 || head_dim % 2 != 0) {
    config.refuse(config.has("head_dim") ? "head_dim" : "num_attention_heads",
                  "rope needs heads of even width, and these have " + std::to_string(head_dim));
  }
  for (const std::string& kind : config.texts("layer_types")) {
    if (kind != "full_attention") config.refuse("layer_types", "only full_attention is supported");
  }

  const Value table = b_.rope_table(head_dim, options.default_max_positions);
  return [=, this](const std::string& name, int, Value x) {
    Value q = b_.linear(name + ".q_proj", x, heads * head_dim, options.qkv_bias,
                        ShardSpec::outputs(heads));
    Value k = b_.linear(name + ".k_proj", x, kv_heads * head_dim, options.qkv_bias,
                        ShardSpec::outputs(kv_heads));
    const Value v = b_.linear(name + ".v_proj", x, kv_heads * head_dim, options.qkv_bias,
                              ShardSpec::outputs(kv_heads));
    if (options.head_norms) {
      q = b_.rms_norm(name + ".q_norm", q, norm_eps, head_dim);
      k = b_.rms_norm(name + ".k_norm", k, norm_eps, head_dim);
    }
    q = b_.graph.add(ops::Rope(head_dim), {q, table});
    k = b_.graph.add(ops::Rope(head_dim), {k, table});
    const Value y = b_.attention(q, k, v, head_dim, 1 / std::sqrt(head_dim));
    return b_.linear(name + ".o_proj", y, hidden_size, options.output_bias,
                     ShardSpec::inputs(heads));
  };
}

}  // namespace treadle
