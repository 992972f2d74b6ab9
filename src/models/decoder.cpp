#include "models/decoder.h"

#include <algorithm>

#include "base/error.h"
#include "ops/movement.h"

namespace treadle {
namespace {

// A negative id counts from the end, as it does in torch.
int64_t read_padding_id(const Config& config, int64_t vocab_size, int64_t fallback) {
  const char* key = "pad_token_id";
  if (!config.has(key)) return config.is_null(key) || fallback >= vocab_size ? -1 : fallback;
  return (config.integer(key, 0, -vocab_size, vocab_size - 1) + vocab_size) % vocab_size;
}

}  // namespace

Decoder::Decoder(ModelBuilder& b, const DecoderDefaults& defaults)
    : b(b),
      hidden_size(b.config.dimension("hidden_size", defaults.hidden_size)),
      num_layers(b.num_layers("num_hidden_layers", defaults.num_layers)),
      norm_eps(b.config.number(defaults.norm_eps_key, defaults.norm_eps)),
      vocab_size(b.config.dimension("vocab_size", defaults.vocab_size)),
      padding_id(read_padding_id(b.config, vocab_size, defaults.pad_token_id)),
      prefix(b.model.is_multimodal ? "model.language_model." : "model."),
      tied(b.model.config.flag("tie_word_embeddings",
                               b.config.flag("tie_word_embeddings", defaults.tied))),
      defaults_(defaults) {
  b.config.allow_only("attention_dropout", {"0"});
  // The model without its head, and the text model as each generation of wrappers has stored it.
  for (const char* other :
       {"", "model.", "language_model.", "language_model.model.", "model.language_model."}) {
    if (other != prefix) b.model.renamings.push_back({prefix, other});
  }
  b.model.renamings.push_back({"lm_head.", "language_model.lm_head."});
}

Value Decoder::embed() {
  return b.embed(prefix + "embed_tokens", vocab_size, hidden_size, padding_id);
}

Block Decoder::pre_norm(const Block& attention, const Block& mlp) {
  return [=, this](const std::string& name, int layer, Value h) {
    h = b.add(h, attention(name + ".self_attn", layer, norm(name + ".input_layernorm", h)));
    return b.add(h, mlp(name + ".mlp", layer, norm(name + ".post_attention_layernorm", h)));
  };
}

void Decoder::build(Value embedded, const Block& layer) {
  Value h = embedded;
  for (int index = 0; index < num_layers; ++index) {
    b.graph.scope.layer = index;
    h = layer(prefix + "layers." + std::to_string(index), index, h);
  }
  b.end_layers();
  b.finish(norm(prefix + defaults_.final_norm, h), tied);
}

void Decoder::build_prediction_layer(const Block& attention, const Block& mlp) {
  const char* key = "num_nextn_predict_layers";
  const int64_t stored = b.config.integer(key, 1, 0, INT32_MAX);
  if (!b.wants_prediction_layer) return;
  if (stored != 1) b.config.refuse(key, "multi-token prediction needs exactly one such layer");

  const std::string name = prefix + "layers." + std::to_string(num_layers) + ".";
  b.graph.scope.layer = static_cast<int>(num_layers);
  const Value next = b.rms_norm(name + "enorm", b.embed_again(b.next_tokens), norm_eps);
  const Value past = b.rms_norm(name + "hnorm", b.model.hidden, norm_eps);
  Value h = b.linear(name + "eh_proj", b.graph.add(ops::Concat(1), {next, past}), hidden_size);
  h = pre_norm(attention, mlp)(name.substr(0, name.size() - 1), b.graph.scope.layer, h);
  b.graph.scope.layer = Scope::kHead;
  b.model.second_hidden = b.rms_norm(name + "shared_head.norm", h, norm_eps);
  b.allow_copy(name + "embed_tokens.weight", /*of_head=*/false);
  b.allow_copy(name + "shared_head.head.weight", /*of_head=*/true);
}

Value Decoder::gated_mlp(const std::string& name, Value x, int64_t width, bool bias) {
  const Value gate = b.linear(name + ".gate_proj", x, width, bias, ShardSpec::outputs());
  const Value up = b.linear(name + ".up_proj", x, width, bias, ShardSpec::outputs());
  const Value y = b.activate(activation(), gate, up);
  return b.linear(name + ".down_proj", y, hidden_size, bias, ShardSpec::inputs());
}

Block Decoder::dense_mlp(int64_t default_width, bool bias) {
  const int64_t width = b.config.dimension("intermediate_size", default_width);
  return
      [=, this](const std::string& name, int, Value x) { return gated_mlp(name, x, width, bias); };
}

ops::Nonlinearity Decoder::activation() const {
  return b.nonlinearity(defaults_.activation_key, defaults_.activation);
}

// A list that is too long is what a config has after its layers were cut down.
std::vector<bool> Decoder::layers_of_type(const char* special,
                                          const std::function<bool(int)>& fallback) const {
  const char* key = "layer_types";
  const std::vector<std::string> kinds = b.config.texts(key);
  const auto count = [&](const char* kind) { return kind ? std::ranges::count(kinds, kind) : 0; };
  if (count(kFullAttention) + count(special) < std::ssize(kinds)) {
    b.config.refuse(key, special
                             ? fmt::format("only {} and {} are supported", kFullAttention, special)
                             : "only full_attention is supported");
  }
  if (count(special) > 0 && std::ssize(kinds) < num_layers) {
    b.config.refuse(key, fmt::format("it must list {} layers", num_layers));
  }
  std::vector<bool> found(num_layers);
  for (int layer = 0; layer < num_layers; ++layer) {
    found[layer] = kinds.empty() ? fallback(layer) : count(special) > 0 && kinds[layer] == special;
  }
  return found;
}

int64_t Decoder::window_size(int64_t fallback) const {
  const char* key = "sliding_window";
  return b.config.is_null(key) ? 0 : b.config.integer(key, fallback, 1, INT32_MAX / 2);
}

std::vector<int64_t> Decoder::windows(int64_t fallback_size,
                                      const std::function<bool(int)>& fallback_slides) const {
  std::vector<int64_t> sizes;
  for (bool slides : layers_of_type(kSlidingAttention, fallback_slides)) {
    sizes.push_back(slides ? window_size(fallback_size) : 0);
    if (slides && sizes.back() == 0)
      b.config.refuse("sliding_window", "layers of sliding_attention need its size");
  }
  return sizes;
}

std::vector<int64_t> Decoder::uniform_windows(int64_t fallback_size) const {
  std::vector<int64_t> sizes(num_layers, window_size(fallback_size));
  if (windows(fallback_size, [&](int) { return sizes[0] > 0; }) != sizes) {
    b.config.refuse("layer_types", "in this family, sliding_window holds for every layer");
  }
  return sizes;
}

}  // namespace treadle
