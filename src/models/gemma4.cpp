// Gemma 4: wide heads in the full layers, later layers that read earlier ones' keys, an embedding
// for each layer, and experts beside the MLP.

#include <cmath>

#include "models/families.h"
#include "models/gemma.h"
#include "models/grouped_attention.h"
#include "models/moe.h"
#include "ops/norm.h"

namespace treadle {
namespace {

constexpr const char* kRope = R"({
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}})";

class Gemma4 {
 public:
  Gemma4(ModelBuilder& b, int64_t default_window, int64_t default_layer_input)
      : b_(b),
        config_(b.config),
        decoder_(b, gemma_defaults(262144, 30)),
        windows_(decoder_.windows(default_window, [](int layer) { return (layer + 1) % 6 != 0; })),
        first_reader_(decoder_.num_layers -
                      config_.integer("num_kv_shared_layers", 0, 0, decoder_.num_layers - 1)),
        layer_input_(config_.integer("hidden_size_per_layer_input", default_layer_input, 0,
                                     Config::kMaxDimension)) {
    config_.allow_only("use_bidirectional_attention", {R"("vision")", "false"});
    config_.allow_only("rope_scaling", {});
    b.model.logit_cap = config_.number("final_logit_softcapping", 0);
    windows_.back() = 0;  // As transformers has it, whatever layer_types says.
  }

  void build() {
    const Value embedded = scale_embedding(b_, decoder_.embed(), decoder_.hidden_size);
    const Values inputs = layer_input_ ? per_layer_inputs(embedded) : Values();
    const Block sandwich = sandwich_layer(decoder_, std::bind_front(&Gemma4::attention, this),
                                          std::bind_front(&Gemma4::mlp, this));
    decoder_.build(embedded, [&](const std::string& name, int layer, Value h) {
      h = sandwich(name, layer, h);
      if (layer_input_) {
        Value y =
            b_.activate(decoder_.activation(),
                        b_.linear(name + ".per_layer_input_gate", h, layer_input_), inputs[layer]);
        y = b_.linear(name + ".per_layer_projection", y, decoder_.hidden_size);
        h = b_.add(h, decoder_.norm(name + ".post_per_layer_input_norm", y));
      }
      return b_.multiply(h, b_.buffer(name + ".layer_scalar", 1, {.mean = 1}));
    });
  }

 private:
  AttentionHeads heads_of(int layer) const {
    AttentionHeads shape = read_heads(decoder_, config_, {8, 4, 256});
    if (config_.has("per_layer_config") || config_.is_null("per_layer_config")) {
      const Config all = config_.section("per_layer_config");
      for (const std::string& key : all.keys()) {
        if (key.substr(std::min(key.find_first_not_of('0'), key.size() - 1)) !=
            std::to_string(layer))
          continue;
        const Config own = all.section(key);
        shape = read_heads(decoder_, own, shape);
        own.refuse_unconsulted();
      }
    } else if (windows_[layer] == 0) {
      shape.head_dim = config_.dimension("global_head_dim", 512);
      const char* key = "num_global_key_value_heads";
      if (values_are_keys(layer)) shape.kv_heads = config_.dimension(key, shape.kv_heads);
      if (shape.heads % shape.kv_heads != 0)
        config_.refuse(key, "it must divide the attention heads");
    }
    return shape;
  }

  bool values_are_keys(int layer) const {
    return config_.flag("attention_k_eq_v", false) && windows_[layer] == 0;
  }

  Value attention(const std::string& name, int layer, Value x) {
    const AttentionHeads shape = heads_of(layer);
    const bool bias = config_.flag("attention_bias", false);
    Kind& kind = kinds_[{windows_[layer], shape.head_dim}];
    if (!kind.table) {
      const Config rope =
          rope_section_of(config_, windows_[layer] ? kSlidingAttention : kFullAttention, kRope);
      kind.table = b_.graph.add(b_.rope_op(rope, shape.head_dim, {131072}), {b_.positions});
    }
    const auto project = [&](const char* module, int64_t heads) {
      return b_.linear(name + module, x, heads * shape.head_dim, bias, ShardSpec::outputs(heads));
    };
    const auto turn = [&](const char* norm, Value y) {
      return b_.graph.add(ops::Rope(shape.head_dim),
                          {decoder_.norm(name + norm, y, shape.head_dim), kind.table});
    };
    const Value q = turn(".q_norm", project(".q_proj", shape.heads));
    if (layer < first_reader_) {
      const Value k = project(".k_proj", shape.kv_heads);
      kind.k = turn(".k_norm", k);
      kind.v = b_.plain_rms_norm(values_are_keys(layer) ? k : project(".v_proj", shape.kv_heads),
                                 decoder_.norm_eps, shape.head_dim);
    } else if (!kind.k || b_.width(q) % b_.width(kind.k) != 0) {
      config_.refuse("num_kv_shared_layers",
                     "no earlier layer has keys for layer " + std::to_string(layer));
    }
    const Value y = b_.attention({shape.head_dim, 1, windows_[layer]}, q, kind.k, kind.v);
    return b_.linear(name + ".o_proj", y, decoder_.hidden_size, bias,
                     ShardSpec::inputs(shape.heads));
  }

  Value mlp(const std::string& name, int layer, Value h) {
    const bool is_double = config_.flag("use_double_wide_mlp", false) && layer >= first_reader_;
    const int64_t width = config_.dimension("intermediate_size", 9216) * (is_double ? 2 : 1);
    const Value dense = decoder_.gated_mlp(
        name + ".mlp", decoder_.norm(name + ".pre_feedforward_layernorm", h), width);
    if (!config_.flag("enable_moe_block", false)) return dense;
    const Value first = decoder_.norm(name + ".post_feedforward_layernorm_1", dense);
    return b_.add(first, decoder_.norm(name + ".post_feedforward_layernorm_2", experts(name, h)));
  }

  Value experts(const std::string& name, Value h) {
    const MoeKeys keys{.per_token = "top_k_experts", .normalized = nullptr};
    for (const char* key : {keys.experts, keys.per_token, keys.width}) {
      if (!config_.has(key)) config_.refuse(key, "enable_moe_block needs it");
    }
    const MoeOptions moe = read_moe_options(config_, keys, {.normalized = true});
    Graph& graph = b_.graph;
    const Value weight = b_.parameter(name + ".router.scale", {decoder_.hidden_size}, {.mean = 1});
    const Value x = graph.add(ops::Norm(decoder_.norm_eps, false),
                              {h, b_.scale(weight, 1 / std::sqrt(decoder_.hidden_size))});
    Routing routing = route(b_, name + ".router.proj", x, moe);

    const Type by_choice = graph.type(routing.weights);
    const Value scales =
        graph.add(ops::View(Type(DType::f32, {moe.experts, 1})),
                  {b_.parameter(name + ".router.per_expert_scale", {moe.experts}, {.mean = 1})});
    const Value chosen = graph.add(
        ops::View(Type(DType::i32, {by_choice.dim(0).times(moe.per_token)})), {routing.chosen});
    routing.weights = b_.multiply(
        routing.weights,
        graph.add(ops::View(by_choice), {graph.add(ops::Gather(DType::f32), {scales, chosen})}));
    const Value rows = decoder_.norm(name + ".pre_feedforward_layernorm_2", h);
    return run_experts(b_, rows, routing, moe,
                       gated_experts(decoder_, name + ".experts", moe, ExpertTensors::fused));
  }

  // The table is most of the model, so unless it is to train it stays as small as it is stored.
  Value per_layer_table(int64_t width) {
    const char* key = "vocab_size_per_layer_input";
    const int64_t rows = config_.dimension(key, 262144);
    if (rows < decoder_.vocab_size) config_.refuse(key, "it must be at least vocab_size");
    b_.model.has_per_layer_embeddings = true;
    b_.trainable = b_.options.train_per_layer_embeddings;
    if (!b_.trainable) {
      if (stored_dtype(b_.model.config) == "bfloat16") b_.matrix_dtype = DType::bf16;
      b_.model.training_notes.emplace_back(
          "the per-layer embeddings stay frozen; model.train_per_layer_embeddings trains them");
    }
    const Value table = b_.parameter(
        decoder_.prefix + "embed_tokens_per_layer.weight", {rows, width},
        {.stddev = b_.init_stddev(), .zero_row = decoder_.padding_id}, ShardSpec::outputs());
    b_.trainable = true;
    b_.matrix_dtype = b_.options.matrix_dtype;
    return table;
  }

  Values per_layer_inputs(Value embedded) {
    const int64_t width = decoder_.num_layers * layer_input_;
    const Value own = b_.graph.add(ops::Gather::embedding(b_.activation_dtype, decoder_.padding_id),
                                   {per_layer_table(width), b_.tokens});
    Value y = b_.scale(b_.linear(decoder_.prefix + "per_layer_model_projection", embedded, width),
                       1 / std::sqrt(decoder_.hidden_size));
    y = decoder_.norm(decoder_.prefix + "per_layer_projection_norm", y, layer_input_);
    y = b_.scale(b_.add(y, scale_embedding(b_, own, layer_input_)), std::sqrt(0.5));
    if (decoder_.num_layers == 1) return {y};
    return b_.graph.add_all(ops::Split(1, std::vector<int64_t>(decoder_.num_layers, layer_input_)),
                            {y});
  }

  // What the layers with one window and width of head share: the last one's keys and values.
  struct Kind {
    Value table, k, v;
  };

  ModelBuilder& b_;
  const Config& config_;
  Decoder decoder_;
  std::vector<int64_t> windows_;
  int64_t first_reader_;  // From this layer on, none has keys of its own.
  int64_t layer_input_;   // The width of each layer's embedding, or 0.
  std::map<std::pair<int64_t, int64_t>, Kind> kinds_;
};

}  // namespace

void build_gemma4(ModelBuilder& b) {
  Gemma4(b, /*default_window=*/512, /*default_layer_input=*/256).build();
}

void build_gemma4_unified(ModelBuilder& b) {
  b.config.allow_only("hidden_size_per_layer_input", {"0"});
  b.config.allow_only("enable_moe_block", {"false"});
  Gemma4(b, /*default_window=*/1024, /*default_layer_input=*/0).build();
}

}  // namespace treadle
