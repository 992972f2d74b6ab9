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
                      int64_t in, ShardSpec::Side side) {
  const std::string name = module + "." + whole;
  StoredTensor fused{name, {experts, std::ssize(parts) * out, in}, {}};
  const Value value =
      b.unmapped_parameter(name, fused.shape, {.stddev = b.init_stddev()},
                           {.side = side, .blocks = std::ssize(parts), .by_expert = true});
  for (int64_t e = 0; e < experts; ++e) {
    for (const std::string& part : parts) {
      fused.pieces.push_back({name, std::ssize(fused.pieces) * out * in, out * in});
      b.model.tensors.push_back(
          {fmt::format("{}.{}.{}.weight", module, e, part), {out, in}, {fused.pieces.back()}});
    }
  }
  b.model.alternatives.push_back(std::move(fused));
  b.model.modules.push_back({.name = name, .weights = {name}, .kind = ModuleKind::experts});
  return value;
}

}  // namespace

MoeOptions read_moe_options(const Config& config, const std::string& experts_key,
                            const MoeOptions& defaults) {
  constexpr int64_t kMaxExperts = 4096;
  constexpr int64_t kMaxInAllLayers = 262144;  // Each has tensors of its own to list.
  config.allow_only("output_router_logits", {"false"});
  MoeOptions options = defaults;
  options.experts = config.integer(
      experts_key, config.integer("num_local_experts", defaults.experts, 1, kMaxExperts), 1,
      kMaxExperts);
  if (options.experts * config.dimension("num_hidden_layers", 1) > kMaxInAllLayers) {
    config.refuse("num_hidden_layers",
                  fmt::format("with {} experts in each, they exceed the limit of {} experts",
                              options.experts, kMaxInAllLayers));
  }
  options.per_token = config.dimension("num_experts_per_tok", defaults.per_token);
  options.width = config.dimension("moe_intermediate_size", defaults.width);
  options.normalized = config.flag("norm_topk_prob", defaults.normalized);
  if (options.per_token > options.experts) {
    config.refuse("num_experts_per_tok", fmt::format("there are {} experts", options.experts));
  }
  return options;
}

Value routed_experts(ModelBuilder& b, const std::string& name, Value x, const MoeOptions& options) {
  Graph& graph = b.graph;
  const int64_t experts = options.experts, width = options.width, hidden = b.width(x);

  const Value logits =
      graph.add(ops::Linear(/*widens=*/true), {x, b.matrix(name + ".gate", experts, hidden)});
  b.model.modules.back().kind = ModuleKind::router;
  const std::string bias = name + ".gate." + std::string(kRouterBias);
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

  const Values sorted = graph.add_all(ops::SortByExpert(experts), {chosen});
  const Value tokens = sorted[0], places = sorted[1];
  const std::string module = name + ".experts";
  const Value gate_up = expert_matrices(b, module, "gate_up_proj", {"gate_proj", "up_proj"},
                                        experts, width, hidden, ShardSpec::Side::outputs);
  const Value down = expert_matrices(b, module, "down_proj", {"down_proj"}, experts, hidden, width,
                                     ShardSpec::Side::inputs);

  const Values routed = graph.add_all(
      ops::Dispatch(), {graph.add(ops::Gather(b.activation_dtype), {x, tokens}), sorted[2]});
  const Value offsets = routed[1];
  Value y = graph.add(ops::GroupedLinear(), {routed[0], gate_up, offsets});
  y = graph.add(ops::Activation(b.nonlinearity("hidden_act", "silu")),
                graph.add_all(ops::Split(1, {width, width}), {y}));
  y = graph.add(ops::GroupedLinear(), {y, down, offsets});
  y = graph.add(ops::Collect(), {y, offsets});
  return graph.add(ops::Combine(), {y, weights, places});
}

}  // namespace treadle
