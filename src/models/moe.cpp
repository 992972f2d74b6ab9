#include "models/moe.h"

#include "base/error.h"
#include "ops/dispatch.h"
#include "ops/linear.h"

namespace treadle {
namespace {

// One parameter [E, parts * out, in], which checkpoints hold either whole, as transformers does in
// memory, or as a matrix for each expert and part.
Value expert_matrices(ModelBuilder& b, const std::string& module, const std::string& whole,
                      const std::vector<std::string>& parts, int64_t experts, int64_t out,
                      int64_t in, ShardSpec::Side side, ExpertTensors tensors) {
  const std::string name = module + "." + whole;
  StoredTensor fused{name, {experts, std::ssize(parts) * out, in}, {}};
  const Value value =
      b.unmapped_parameter(name, fused.shape, {.stddev = b.init_stddev()},
                           {.side = side, .blocks = std::ssize(parts), .by_expert = true});
  const bool is_fused = tensors == ExpertTensors::fused;
  for (int64_t e = 0; e < experts; ++e) {
    for (const std::string& part : parts) {
      fused.pieces.push_back({name, std::ssize(fused.pieces) * out * in, out * in});
      (is_fused ? b.model.alternatives : b.model.tensors)
          .push_back(
              {fmt::format("{}.{}.{}.weight", module, e, part), {out, in}, {fused.pieces.back()}});
    }
  }
  (is_fused ? b.model.tensors : b.model.alternatives).push_back(std::move(fused));
  b.model.modules.push_back({.name = name, .weights = {name}, .kind = ModuleKind::experts});
  return value;
}

}  // namespace

MoeOptions read_moe_options(const Config& config, const MoeKeys& keys, const MoeOptions& defaults) {
  constexpr int64_t kMaxExperts = 4096;
  constexpr int64_t kMaxInAllLayers = 262144;  // Each has tensors of its own to list.
  config.allow_only("output_router_logits", {"false"});
  MoeOptions options = defaults;
  options.experts = config.integer(
      keys.experts, config.integer("num_local_experts", defaults.experts, 1, kMaxExperts), 1,
      kMaxExperts);
  if (options.experts * config.dimension("num_hidden_layers", 1) > kMaxInAllLayers) {
    config.refuse("num_hidden_layers",
                  fmt::format("with {} experts in each, they exceed the limit of {} experts",
                              options.experts, kMaxInAllLayers));
  }
  options.per_token = config.dimension(keys.per_token, defaults.per_token);
  options.width = config.dimension(keys.width, defaults.width);
  if (keys.normalized) options.normalized = config.flag(keys.normalized, defaults.normalized);
  if (options.per_token > options.experts) {
    config.refuse(keys.per_token, fmt::format("there are {} experts", options.experts));
  }
  return options;
}

MoeOptions read_sigmoid_routing(const Config& config, const MoeOptions& defaults) {
  config.allow_only("scoring_func", {R"("sigmoid")"});
  config.allow_only("topk_method", {R"("noaux_tc")"});
  config.allow_only("moe_layer_freq", {"1"});
  config.allow_only("moe_router_dtype", {R"("float32")"});
  const bool has_usual_key = config.has("n_routed_experts");
  const bool renamed = config.has("num_experts") &&
                       (!has_usual_key || config.text("model_type", "") == "glm_moe_dsa");
  MoeOptions moe =
      read_moe_options(config, {.experts = renamed ? "num_experts" : "n_routed_experts"}, defaults);
  moe.scoring = ops::Scoring::sigmoid;
  moe.scale = config.number("routed_scaling_factor", defaults.scale);
  moe.groups = config.dimension("n_group", defaults.groups);
  moe.top_groups = config.dimension("topk_group", defaults.top_groups);
  if (moe.experts % moe.groups != 0 || (moe.groups > 1 && moe.experts < 2 * moe.groups)) {
    config.refuse("n_group",
                  fmt::format("{} groups must share the {} experts evenly, two or more each",
                              moe.groups, moe.experts));
  }
  if (moe.top_groups > moe.groups || moe.top_groups * moe.experts / moe.groups < moe.per_token) {
    config.refuse("topk_group", fmt::format("{} of {} groups must hold the {} experts of a token",
                                            moe.top_groups, moe.groups, moe.per_token));
  }
  return moe;
}

Routing route(ModelBuilder& b, const std::string& name, Value x, const MoeOptions& options,
              bool has_bias) {
  Graph& graph = b.graph;
  const int64_t experts = options.experts;
  Values product = {x, b.matrix(name, experts, b.width(x))};
  b.model.modules.back().kind = ModuleKind::router;
  if (has_bias) product.push_back(b.parameter(name + ".bias", {experts}, {}));
  const Value logits = graph.add(ops::Linear(/*widens=*/true), product);
  const std::string bias = name + "." + std::string(kRouterBias);
  Values routing = {logits};
  if (options.scoring == ops::Scoring::sigmoid) routing.push_back(b.buffer(bias, experts));
  const Value chosen = graph.add(
      ops::SelectExperts(options.scoring, options.per_token, options.groups, options.top_groups),
      routing);
  const Value weights = graph.add(
      ops::ExpertWeights(options.scoring, options.normalized, options.scale), {logits, chosen});

  if (b.auxiliary.router_bias_rate > 0 && options.scoring == ops::Scoring::sigmoid) {
    b.model.expert_counts[bias] = graph.add(ops::CountExperts(experts), {chosen, b.multiplicity});
  }
  if (b.auxiliary.balance_loss_weight > 0) {
    b.model.balance_losses.push_back(graph.add(ops::BalanceLoss(options.scoring, options.per_token),
                                               {logits, b.member_rows, b.member_sequences}));
  }
  return {chosen, weights};
}

Value run_experts(ModelBuilder& b, Value x, const Routing& routing, const MoeOptions& options,
                  const Experts& experts) {
  Graph& graph = b.graph;
  const Values sorted = graph.add_all(ops::SortByExpert(options.experts), {routing.chosen});
  const Value tokens = sorted[0], places = sorted[1];
  const Values routed = graph.add_all(
      ops::Dispatch(), {graph.add(ops::Gather(b.activation_dtype), {x, tokens}), sorted[2]});
  const Value y = graph.add(ops::Collect(), {experts(routed[0], routed[1]), routed[1]});
  return graph.add(ops::Combine(), {y, routing.weights, places});
}

Experts gated_experts(Decoder& decoder, const std::string& name, const MoeOptions& options,
                      ExpertTensors tensors) {
  ModelBuilder& b = decoder.b;
  const int64_t experts = options.experts, width = options.width, hidden = decoder.hidden_size;
  const Value gate_up = expert_matrices(b, name, "gate_up_proj", {"gate_proj", "up_proj"}, experts,
                                        width, hidden, ShardSpec::Side::outputs, tensors);
  const Value down = expert_matrices(b, name, "down_proj", {"down_proj"}, experts, hidden, width,
                                     ShardSpec::Side::inputs, tensors);
  return [=, &graph = b.graph, f = decoder.activation()](Value rows, Value offsets) {
    Value y = graph.add(ops::GroupedLinear(), {rows, gate_up, offsets});
    y = graph.add(ops::Activation(f), graph.add_all(ops::Split(1, {width, width}), {y}));
    return graph.add(ops::GroupedLinear(), {y, down, offsets});
  };
}

Value routed_experts(Decoder& decoder, const std::string& name, Value x,
                     const MoeOptions& options) {
  const Routing routing = route(decoder.b, name + ".gate", x, options);
  return run_experts(decoder.b, x, routing, options,
                     gated_experts(decoder, name + ".experts", options));
}

Value routed_and_shared_experts(Decoder& decoder, const std::string& name, Value x,
                                const MoeOptions& options) {
  const int64_t shared = decoder.b.config.integer("n_shared_experts", 1, 0, Config::kMaxDimension);
  const Value routed = routed_experts(decoder, name, x, options);
  if (shared == 0) return routed;
  return decoder.b.add(routed,
                       decoder.gated_mlp(name + ".shared_experts", x, shared * options.width));
}

}  // namespace treadle
