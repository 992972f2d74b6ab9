// The decoder that Llama and its descendants share.
#pragma once

#include <functional>

#include "models/builder.h"

namespace treadle {

// What a family assumes for the keys that a config leaves out, and how it spells some.
struct DecoderDefaults {
  int64_t vocab_size = 0;
  int64_t hidden_size = 0;
  int64_t num_layers = 0;
  double norm_eps = 1e-6;
  int64_t pad_token_id = -1;
  bool tied = false;
  const char* norm_eps_key = "rms_norm_eps";
  const char* activation_key = "hidden_act";
  const char* activation = "silu";
  const char* final_norm = "norm";
};

// A layer, or a part of one: takes the module's name, the layer's index and the input.
using Block = std::function<Value(const std::string& name, int layer, Value x)>;

inline constexpr const char *kFullAttention = "full_attention",
                            *kSlidingAttention = "sliding_attention";

class Decoder {
 public:
  Decoder(ModelBuilder& b, const DecoderDefaults& defaults);

  ModelBuilder& b;
  const int64_t hidden_size;
  const int64_t num_layers;
  const double norm_eps;
  const int64_t vocab_size;
  const int64_t padding_id;  // -1 for none.
  const std::string prefix;  // Of the modules' names.
  bool tied;

  // The whole model, with pre-norm layers.
  void build(const Block& attention, const Block& mlp) { build(embed(), pre_norm(attention, mlp)); }
  // The same in steps. `build` adds the layers, the final norm and the head.
  Value embed();
  Block pre_norm(const Block& attention, const Block& mlp);
  void build(Value embedded, const Block& layer);

  // After `build`, and only if it is wanted: one more layer, which predicts the token after next
  // from the final hidden state and the next token.
  void build_prediction_layer(const Block& attention, const Block& mlp);

  Value norm(const std::string& name, Value x, int64_t head_dim = 0) {
    return b.rms_norm(name, x, norm_eps, head_dim);
  }
  ops::Nonlinearity activation() const;
  // down_proj(act(gate_proj(x)) * up_proj(x))
  Value gated_mlp(const std::string& name, Value x, int64_t width, bool bias = false);
  Block dense_mlp(int64_t default_width, bool bias = false);

  // For each layer, whether the config's layer_types gives it the kind `special` and not full
  // attention. Without that key, `fallback` says.
  std::vector<bool> layers_of_type(const char* special,
                                   const std::function<bool(int layer)>& fallback) const;
  // For each layer, its sliding window, or 0. `fallback_size` is 0 where the family assumes none.
  std::vector<int64_t> windows(int64_t fallback_size,
                               const std::function<bool(int layer)>& fallback_slides) const;
  // The same for a family whose layers all have the window, if there is one.
  std::vector<int64_t> uniform_windows(int64_t fallback_size) const;
  // 0 if the config has none.
  int64_t window_size(int64_t fallback) const;

 private:
  DecoderDefaults defaults_;
};

}  // namespace treadle
