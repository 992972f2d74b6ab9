#include "plan/roles.h"

#include <cmath>

#include "batch/bins.h"
#include "batch/symbols.h"
#include "models/heads.h"
#include "ops/collectives.h"
#include "ops/sources.h"
#include "sampler/cache_slots.h"
#include "schedule/simulator.h"

namespace treadle {
namespace {

constexpr std::array kPasses = {Pass::forward, Pass::backward, Pass::weights};

// Of one micro-batch in one pass of a stage.
struct PassPrice {
  Cost cost;
  double sent_bytes = 0;
  // From here on for the fullest micro-batch, beyond what it held before the pass.
  double peak_bytes = 0;
  double kept_bytes = 0;
  double boundary_bytes = 0;  // The larger of what it receives and what it sends.
};
using StagePrice = std::array<PassPrice, kPasses.size()>;

StagePrice price_stage(const Stage& stage, const Sizes& mean, const Sizes& fullest,
                       const Hardware& hardware) {
  const PricedGraph timed(stage.graph, mean, hardware);
  std::optional<PricedGraph> other;
  const PricedGraph& sized =
      mean == fullest ? timed : other.emplace(stage.graph, fullest, hardware);
  StagePrice price;
  size_t begin = 0;
  for (Pass pass : kPasses) {
    const size_t end = stage.end(pass);
    PassPrice& own = price[static_cast<size_t>(pass)];
    own.cost = timed.cost(begin, end);
    own.peak_bytes = sized.peak_bytes(begin, end) - sized.held_bytes(begin);
    own.kept_bytes = sized.held_bytes(end) - sized.held_bytes(begin);
    if (pass != Pass::weights) {
      own.sent_bytes = timed.bytes(stage.sent(pass));
      own.boundary_bytes =
          std::max(sized.bytes(stage.sent(pass)), sized.bytes(stage.received(pass)));
    }
    begin = end;
  }
  return price;
}

int first_rank(const Mesh& mesh, int place) { return mesh.moved(0, Axis::pp, place); }

// With what each rank holds whatever it does.
RolePlan empty_plan(const ModelDefinition& model, const Partition& partition, bool trains) {
  const StageLayout& layout = partition.layout();
  RolePlan plan{partition.mesh(), partition.pipeline(), layout.str()};
  plan.ranks.resize(plan.mesh.pp);
  std::vector<int> stages = layout.stage_of_layer;
  if (layout.prediction_stage >= 0) stages.push_back(layout.prediction_stage);
  for (int layer = 0; layer < std::ssize(stages); ++layer) {
    plan.ranks[plan.pipeline.rank_of(stages[layer])].layers.push_back(layer);
  }
  for (int place = 0; place < plan.mesh.pp; ++place) {
    plan.ranks[place].stages = partition.stages_of(first_rank(plan.mesh, place));
  }
  for (const ParameterSpec& parameter : model.parameters) {
    for (int place : partition.holders(parameter.name)) {
      const int rank = first_rank(plan.mesh, place);
      const Memory more = parameter_memory(parameter, partition, rank, trains);
      RankPlan& own = plan.ranks[place];
      own.parameters += element_count(partition.part(parameter, rank).shape());
      own.memory.weights += more.weights;
      own.memory.gradients += more.gradients;
      own.memory.optimizer += more.optimizer;
    }
  }
  return plan;
}

// Takes the micro-batches through the schedule.
void run_schedule(RolePlan& plan, const std::vector<StagePrice>& prices, StepKind kind,
                  const Hardware& hardware) {
  const Pipeline& pipeline = plan.pipeline;
  const auto price = [&](Pass pass, int stage) -> const PassPrice& {
    return prices[stage][static_cast<size_t>(pass)];
  };
  const auto transfer = [&](Pass pass, int stage, int) {
    return transfer_seconds(price(pass, stage).sent_bytes, plan.mesh, hardware);
  };
  const std::vector<Actions> lists = kind == StepKind::training
                                         ? training_actions(pipeline, plan.micro_batches)
                                         : forward_actions(pipeline, plan.micro_batches);
  const SimulatedStep step = simulate_step(
      pipeline, lists, plan.micro_batches,
      {.time = [&](Pass pass, int stage, int) { return price(pass, stage).cost.seconds(); },
       .transfer_time = transfer},
      kind);
  plan.seconds = step.time;

  for (int place = 0; place < pipeline.ranks(); ++place) {
    RankPlan& rank = plan.ranks[place];
    double held = 0, boundary = 0;
    for (const Action& action : lists[place]) {
      const PassPrice& own = price(action.pass, action.stage);
      if (action.kind == ActionKind::compute) {
        rank.cost.add(own.cost);
        rank.memory.activations = std::max(rank.memory.activations, held + own.peak_bytes);
        held += own.kept_bytes;
        continue;
      }
      boundary = std::max(boundary, own.boundary_bytes);
      // It runs beside the passes, so what it delays counts as idle time.
      if (action.kind == ActionKind::send) rank.cost.traffic["pp"].bytes += own.sent_bytes;
    }
    rank.memory.buffers = boundary * (step.ranks[place].peak_receives + 1);
  }
}

// Adds the reduction of the gradients, the optimizer and the gathering of the weights.
double add_update(RankPlan& rank, const Update& update, const Hardware& hardware) {
  Memory& memory = rank.memory;
  Cost cost;
  for (const Graph* graph : {&update.scatter_gradients, &update.sum_over_tp,
                             &update.sum_over_stages, &update.gather_weights}) {
    const PricedGraph priced(*graph, {}, hardware);
    const size_t end = graph->nodes().size();
    const Cost own = priced.cost(0, end);
    cost.add({.traffic = own.traffic});
    if (graph == &update.scatter_gradients) {
      memory.buffers += priced.peak_bytes(0, end);
    } else {
      memory.activations = std::max(memory.activations, priced.peak_bytes(0, end));
    }
  }
  // The state is read and written, and its gradient read twice; all gradients are zeroed.
  cost.compute_seconds = (3 * memory.optimizer + memory.gradients) / hardware.memory_rate;
  rank.cost.add(cost);
  return cost.seconds();
}

using Slots = std::map<std::string, double>;  // By pool.

// What a completion of `length` tokens holds, with its share of a prompt that `sharers` have.
Slots slots_of(const SlotBytes& pools, double prompt, double length, double sharers) {
  Slots slots = {{symbols::kStates, 1 + 1 / sharers}};
  for (const auto& [window, bytes] : pools.keys) {
    const double most = window == 0 ? INFINITY : window + PagePool::kPageSlots;
    slots[for_window(symbols::kKeys, window)] =
        std::min(length, most) + std::min(prompt, most) / sharers;
  }
  return slots;
}

double cache_bytes(const Program& program, const Slots& slots) {
  double bytes = 0;
  for (const CacheInput& cache : program.caches)
    bytes += cache.slot_bytes() * slots.at(cache.pool());
  return bytes;
}

// Under FSDP, a sampler gathers the rank's parts once, and holds them beside its cache.
PricedGraph price_gathers(const ModelDefinition& model, const Partition& partition, int rank,
                          const Hardware& hardware) {
  Graph graph;
  for (const ParameterSpec& p : model.parameters) {
    if (!partition.holds(p.name, rank) || !partition.holds_only_share(p)) continue;
    const Value share = graph.add(ops::Parameter(p.name, partition.held_type(p, rank)));
    graph.results()[p.name] =
        graph.add(ops::AllGather(partition.mesh().groups(p.shard_spec.replicas())), {share});
  }
  return {graph, {}, hardware};
}

void finish(RolePlan& plan, const Hardware& hardware) {
  double busy = 0;
  for (const RankPlan& rank : plan.ranks) busy += rank.cost.seconds();
  busy *= plan.mesh.size(Axis::replicas) * plan.mesh.tp;
  plan.seconds = std::max(plan.seconds, shared_seconds(busy, hardware));
  for (RankPlan& rank : plan.ranks) {
    rank.idle_seconds = std::max(0.0, plan.seconds - rank.cost.seconds());
  }
}

}  // namespace

double RolePlan::peak_bytes(const Hardware& hardware) const {
  double peak = 0;
  for (const RankPlan& rank : ranks) peak = std::max(peak, rank.memory.total(hardware));
  return peak;
}

Memory parameter_memory(const ParameterSpec& parameter, const Partition& partition, int rank,
                        bool trains) {
  const Type held = partition.held_type(parameter, rank);
  const int64_t count = element_count(held.shape({}));
  Memory memory{.weights = 1.0 * byte_size(held.dtype(), count)};
  if (trains && parameter.is_trainable()) {
    const double copies = parameter.dtype == DType::f32 ? 2 : 3;  // Two moments, and a master.
    memory.gradients = 1.0 * count * sizeof(float);
    memory.optimizer = copies * sizeof(float) * partition.share(parameter, rank).size();
  }
  return memory;
}

MicroBatches micro_batches_of(const Workload& workload, const Mesh& mesh) {
  return estimate_micro_batches(workload, mesh.dp, least_micro_batches(mesh.pp));
}

double transfer_seconds(double bytes, const Mesh& mesh, const Hardware& hardware) {
  const Interconnect& link = mesh.size() <= hardware.domain ? hardware.near : hardware.far;
  return link.latency + bytes / link.bytes_per_second;
}

double shared_seconds(double busy_of_all_ranks, const Hardware& hardware) {
  return hardware.concurrent_ranks > 0 ? busy_of_all_ranks / hardware.concurrent_ranks : 0;
}

RolePlan plan_training(const ModelDefinition& model, const Partition& partition,
                       const UncutTraining& training, const Workload& workload,
                       const Hardware& hardware) {
  RolePlan plan = empty_plan(model, partition, true);
  const MicroBatches batches = micro_batches_of(workload, plan.mesh);
  const Sizes mean = batches.mean.sizes(plan.mesh.cp),
              fullest = batches.fullest.sizes(plan.mesh.cp);
  plan.micro_batches = batches.count;

  std::vector<StagePrice> prices(plan.pipeline.stages());
  std::vector<Update> updates;
  for (int place = 0; place < plan.mesh.pp; ++place) {
    Program program = cut_training(training, model, partition, first_rank(plan.mesh, place));
    for (const Stage& stage : program.stages) {
      prices[stage.index] = price_stage(stage, mean, fullest, hardware);
    }
    updates.push_back(std::move(program.update).value_or(Update()));
  }
  run_schedule(plan, prices, StepKind::training, hardware);
  double longest_update = 0;
  for (int place = 0; place < plan.mesh.pp; ++place) {
    longest_update =
        std::max(longest_update, add_update(plan.ranks[place], updates[place], hardware));
  }
  plan.seconds += longest_update;
  finish(plan, hardware);
  return plan;
}

RolePlan plan_scoring(const ModelDefinition& model, const Partition& partition,
                      const Workload& workload, const Hardware& hardware) {
  RolePlan plan = empty_plan(model, partition, false);
  const MicroBatches batches = micro_batches_of(workload, plan.mesh);
  const Sizes mean = batches.mean.sizes(plan.mesh.cp),
              fullest = batches.fullest.sizes(plan.mesh.cp);
  plan.micro_batches = batches.count;

  const Graph graph = scoring_graph(model, 1, /*with_adapters=*/false);
  std::vector<StagePrice> prices(plan.pipeline.stages());
  for (int place = 0; place < plan.mesh.pp; ++place) {
    for (const Stage& stage :
         compile_scoring(graph, model, partition, first_rank(plan.mesh, place)).stages) {
      prices[stage.index] = price_stage(stage, mean, fullest, hardware);
    }
  }
  run_schedule(plan, prices, StepKind::forward_only, hardware);
  finish(plan, hardware);
  return plan;
}

RolePlan plan_sampling(const ModelDefinition& model, const Partition& partition,
                       const Workload& workload, const Waves& limits, const Hardware& hardware) {
  RolePlan plan = empty_plan(model, partition, false);
  const Graph graph = sampling_graph(model);
  std::vector<Program> programs;
  programs.reserve(plan.mesh.pp);
  for (int place = 0; place < plan.mesh.pp; ++place) {
    programs.push_back(compile_decoding(graph, partition, first_rank(plan.mesh, place)));
  }

  // One replica's prompts go through in waves, each as large as its cache and its limit allow.
  const double prompt = workload.mean_length, length = workload.completion_length;
  const double prompts = std::ceil(1.0 * workload.trees / plan.mesh.size(Axis::replicas));
  const double sequences = prompts * workload.completions;
  const SlotBytes pools = SlotBytes::of(model.graph);
  const Slots each = slots_of(pools, prompt, length, workload.completions);
  double dearest = 1;
  for (const Program& program : programs) dearest = std::max(dearest, cache_bytes(program, each));
  const double most =
      std::clamp(std::floor(limits.cache_bytes / dearest), 1.0, 1.0 * limits.max_sequences);
  const double waves =
      std::max(std::ceil(sequences / most), std::min(prompts, 1.0 * limits.at_least));
  const double at_once = std::ceil(sequences / waves);
  Slots slots = slots_of(pools, prompt, length, 1);
  for (auto& [pool, count] : slots) count = std::max(count, at_once * each.at(pool));

  const double prefills =
      std::max(waves, std::ceil(prompts * prompt / workload.micro_batch_tokens));
  const ForestSize one_prompt{prompt, prompt * (workload.weighted_length + 1) / 2, 1};
  Sizes prefill = one_prompt.times(prompts / prefills).sizes(1);
  Sizes decode = ForestSize{1, prompt + length / 2, 1}.times(at_once).sizes(1);
  for (const auto& [pool, count] : slots_of(pools, prompt, length / 2, workload.completions)) {
    const bool holds_keys = pool != symbols::kStates;
    prefill[pool] = holds_keys ? prefill.at(symbols::kKeys) : std::llround(prompts / prefills);
    decode[pool] = std::llround(holds_keys ? at_once * count : at_once);
  }

  // A pass visits the stages in turn, and the next waits for its tokens.
  for (int place = 0; place < plan.mesh.pp; ++place) {
    RankPlan& rank = plan.ranks[place];
    const PricedGraph gathers =
        price_gathers(model, partition, first_rank(plan.mesh, place), hardware);
    const Cost gathering = gathers.cost(0, gathers.size());
    const double held = cache_bytes(programs[place], slots) + gathers.held_bytes(gathers.size());
    rank.cost.add(gathering);
    plan.seconds += gathering.seconds();
    for (const Stage& stage : programs[place].stages) {
      for (const auto& [sizes, passes] :
           {std::pair(prefill, prefills), std::pair(decode, waves * (length - 1))}) {
        const PassPrice price = price_stage(stage, sizes, sizes, hardware)[0];
        rank.cost.add(price.cost, passes);
        plan.seconds += passes * price.cost.seconds();
        rank.memory.kv_cache = std::max(rank.memory.kv_cache, held + price.peak_bytes);
        if (plan.mesh.pp == 1) continue;
        rank.cost.traffic["pp"].bytes += passes * price.sent_bytes;
        plan.seconds += passes * transfer_seconds(price.sent_bytes, plan.mesh, hardware);
      }
    }
  }
  finish(plan, hardware);
  return plan;
}

}  // namespace treadle
