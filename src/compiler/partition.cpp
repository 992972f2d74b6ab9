#include "compiler/partition.h"

#include <numeric>
#include <set>

#include "base/settings.h"
#include "compiler/costs.h"
#include "models/heads.h"
#include "models/saved_tensors.h"
#include "ops/sources.h"
#include "passes/split_stages.h"

namespace treadle {
namespace {

constexpr int64_t kMaxTypicalLength = int64_t{1} << 30;

// The divisors of `number` up to `limit`.
std::string divisors_of(int64_t number, int64_t limit) {
  std::string text = "1";
  for (int64_t size = 2; size <= std::min(number, limit); ++size) {
    if (number % size == 0) text += ", " + std::to_string(size);
  }
  return text;
}

void check_sizes(const Parallel& parallel) {
  const Mesh& mesh = parallel.mesh;
  require_positive("parallel.dp", mesh.dp);
  require_positive("parallel.tp", mesh.tp);
  require_positive("parallel.pp", mesh.pp);
  require_positive("parallel.cp", mesh.cp);
  require_positive("parallel.ep", mesh.ep);
  require_positive("parallel.vpp", parallel.vpp);
  if (const double ranks = 1.0 * mesh.dp * mesh.tp * mesh.pp * mesh.cp;
      ranks > Partition::kMaxRanks) {
    throw InputError("parallel.dp x tp x pp x cp makes {:g} ranks, above the limit of {}", ranks,
                     Partition::kMaxRanks);
  }
  require_setting(parallel.typical_length >= 1 && parallel.typical_length <= kMaxTypicalLength,
                  "typical_length", parallel.typical_length,
                  fmt::format("from 1 to {}", kMaxTypicalLength));
  require_setting(parallel.target_share >= 0 && parallel.target_share <= 1, "target_share",
                  parallel.target_share, "from 0 to 1");
}

void check_tp(const ModelDefinition& model, int tp) {
  int64_t heads = 0, narrowest = Partition::kMaxRanks;
  std::string fault;
  for (const ParameterSpec& p : model.parameters) {
    const ShardSpec& shard_spec = p.shard_spec;
    if (shard_spec.side == ShardSpec::Side::none) continue;
    const int64_t size = p.shape[shard_spec.dim(p.shape.size())] / shard_spec.blocks;
    heads = std::gcd(heads, shard_spec.heads);
    narrowest = std::min(narrowest, size);
    if (!fault.empty()) continue;
    if (shard_spec.heads % tp != 0) {
      fault = fmt::format("does not divide the {} heads of {}", shard_spec.heads, p.name);
    } else if (size < tp) {
      fault = fmt::format("exceeds the {} channels of {}", size, p.name);
    }
  }
  if (fault.empty()) return;
  throw InputError("parallel.tp={} {}; use one of {}", tp, fault, divisors_of(heads, narrowest));
}

void check_cp(const ModelDefinition& model, int cp) {
  for (const Node& node : model.graph.nodes()) {
    if (cp == 1 || !node.op->layer_state(model.graph.types(node.inputs)).needs_whole_path) continue;
    throw InputError(
        "parallel.cp={}, but layer {} of this {} model is recurrent, so a sequence cannot be "
        "divided "
        "among ranks; use 1",
        cp, node.scope.layer, model.model_type);
  }
}

// 0 if the model has none.
int64_t count_experts(const ModelDefinition& model) {
  int64_t experts = 0;
  for (const ParameterSpec& p : model.parameters) {
    if (p.shard_spec.by_expert) experts = std::gcd(experts, p.shape[0]);
  }
  return experts;
}

void check_ep(const ModelDefinition& model, const Mesh& mesh) {
  const int64_t experts = count_experts(model), replicas = mesh.size(Axis::replicas);
  if (experts == 0 && mesh.ep > 1) {
    throw InputError("parallel.ep={}, but this {} model has no experts; use 1", mesh.ep,
                     model.model_type);
  }
  if (experts % mesh.ep == 0 && replicas % mesh.ep == 0) return;
  throw InputError(
      "parallel.ep={} must divide both the model's {} experts and parallel.dp x cp = {}; use one "
      "of {}",
      mesh.ep, experts, replicas, divisors_of(std::gcd(experts, replicas), replicas));
}

}  // namespace

Partition::Partition(const ModelDefinition& model, const Parallel& parallel)
    : parallel_(parallel), has_experts_(count_experts(model) > 0) {
  check_sizes(parallel);
  check_tp(model, mesh().tp);
  check_cp(model, mesh().cp);
  check_ep(model, mesh());
  if (parallel.layout.empty()) {
    pipeline_ = Pipeline(parallel.schedule, mesh().pp, parallel.vpp);
    layout_ = balance_stages(
        estimate_stage_costs(model, parallel.typical_length, parallel.target_share), pipeline_);
  } else {
    layout_ = parse_stage_layout(parallel.layout, model.num_layers,
                                 static_cast<bool>(model.second_hidden));
    pipeline_ = pipeline_for(layout_, parallel.schedule, mesh().pp, parallel.vpp);
  }
  token_costs_ = estimate_token_costs(model, parallel.typical_length);
  find_holders(model);
}

void Partition::find_holders(const ModelDefinition& model) {
  std::vector<std::set<int>> readers(model.graph.num_values());
  const int last = pipeline_.rank_of(layout_.stages - 1);
  readers[model.head.id].insert(last);
  for (const Node& node : model.graph.nodes()) {
    for (Value input : node.inputs) {
      readers[input.id].insert(pipeline_.rank_of(stage_of(node.scope, layout_)));
    }
  }
  const std::string saved_head = saved_name(head_parameter(model).name);
  for (const Node& node : model.graph.nodes()) {
    const auto* parameter = node.as<ops::Parameter>();
    if (!parameter) continue;
    std::set<int>& places = readers[node.outputs[0].id];
    if (parameter->key == saved_head) places.insert(last);
    if (places.empty()) throw GraphError("nothing reads the parameter {}", parameter->key);
    holders_[parameter->key].assign(places.begin(), places.end());
  }
  // Only the graph without adapters reads a weight that has a whole copy.
  for (const SavedTensor& saved : model.saved) {
    for (const Piece& piece : saved.stored.pieces)
      holders_.try_emplace(piece.parameter, holders_.at(saved_name(piece.parameter)));
  }
}

std::vector<int> Partition::stages_of(int rank) const {
  std::vector<int> stages;
  stages.reserve(pipeline_.chunks());
  for (int chunk = 0; chunk < pipeline_.chunks(); ++chunk) {
    stages.push_back(pipeline_.stage_of(mesh().index(Axis::pp, rank), chunk));
  }
  return stages;
}

const std::vector<int>& Partition::holders(const std::string& parameter) const {
  return holders_.at(parameter);
}

bool Partition::holds(const std::string& parameter, int rank) const {
  return std::ranges::binary_search(holders(parameter), mesh().index(Axis::pp, rank));
}

Shard Partition::part(const ParameterSpec& parameter, int rank) const {
  return {parameter.shape, parameter.shard_spec, mesh(), rank};
}

int64_t Partition::share_length(const ParameterSpec& parameter, int rank) const {
  const DType dtype = parameter.shard_spec.held_dtype(parameter.dtype, parameter.shape, mesh());
  return replica_length(element_count(part(parameter, rank).shape()),
                        mesh().size(parameter.shard_spec.replicas()), block_size(dtype));
}

Interval Partition::share(const ParameterSpec& parameter, int rank) const {
  const int64_t count = element_count(part(parameter, rank).shape());
  const int64_t length = share_length(parameter, rank);
  const int64_t index = mesh().index(parameter.shard_spec.replicas(), rank);
  return {std::min(count, index * length), std::min(count, (index + 1) * length)};
}

bool Partition::holds_only_share(const ParameterSpec& parameter) const {
  return parallel_.fsdp && parameter.shape.size() > 1 &&
         mesh().size(parameter.shard_spec.replicas()) > 1;
}

Type Partition::held_type(const ParameterSpec& parameter, int rank) const {
  const DType dtype = parameter.shard_spec.held_dtype(parameter.dtype, parameter.shape, mesh());
  if (holds_only_share(parameter)) return {dtype, {share_length(parameter, rank)}};
  const Shape shape = part(parameter, rank).shape();
  return {dtype, {shape.begin(), shape.end()}};
}

Interval Partition::held(const ParameterSpec& parameter, int rank) const {
  return holds_only_share(parameter) ? share(parameter, rank)
                                     : Interval{0, element_count(part(parameter, rank).shape())};
}

bool Partition::answers_for(const ParameterSpec& parameter, int rank) const {
  return (parameter.shard_spec.side != ShardSpec::Side::none ||
          mesh().index(Axis::tp, rank) == 0) &&
         holders(parameter.name)[0] == mesh().index(Axis::pp, rank);
}

SharedGroups Partition::copies(const std::string& parameter) const {
  DeviceGroups result{.label = "pp"};
  const SharedGroups pipelines = mesh().groups(Axis::pp);
  for (const Ranks& pipeline : pipelines->groups) {
    Ranks joined;
    for (int rank : pipeline) {
      if (holds(parameter, rank)) {
        joined.push_back(rank);
      } else {
        result.groups.push_back({rank});
      }
    }
    result.groups.push_back(std::move(joined));
  }
  return std::make_shared<const DeviceGroups>(std::move(result));
}

std::vector<Ranks> Partition::process_groups() const {
  std::set<Ranks> needed;
  const auto add = [&](const DeviceGroups& all) {
    for (const Ranks& group : all.groups) {
      if (group.size() > 1 || !simplifies()) needed.insert(group);
    }
  };
  add({{mesh().ranks()}});
  for (Axis axis : {Axis::tp, Axis::cp, Axis::pp, Axis::replicas}) add(*mesh().groups(axis));
  if (has_experts_) {
    for (Axis axis : {Axis::ep, Axis::expert_replicas}) add(*mesh().groups(axis));
  }
  for (const auto& [name, places] : holders_) {
    if (places.size() > 1) add(*copies(name));
  }
  return {needed.begin(), needed.end()};
}

}  // namespace treadle
