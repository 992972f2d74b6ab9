#include "plan/plan.h"

#include <cmath>

#include "ops/elementwise.h"
#include "passes/differentiate.h"
#include "passes/remove_dead_nodes.h"
#include "passes/shard.h"

namespace treadle {
namespace {

// `role` runs on the actor's ranks, in turn with it.
void share_ranks(RolePlan& actor, const RolePlan& role, bool has_own_weights) {
  for (size_t place = 0; place < actor.ranks.size(); ++place) {
    RankPlan& rank = actor.ranks[place];
    const RankPlan& more = role.ranks[place];
    rank.cost.add(more.cost);
    if (has_own_weights) rank.memory.weights += more.memory.weights;
    rank.memory.activations = std::max(rank.memory.activations, more.memory.activations);
    rank.memory.kv_cache = std::max(rank.memory.kv_cache, more.memory.kv_cache);
  }
}

// The weights that change go from one leader to the other.
double sync_seconds(const Job& job) {
  double bytes = 0;
  for (const ParameterSpec& p : job.model.parameters) {
    if (p.is_trainable()) bytes += 1.0 * element_count(p.shape) * dtype_bytes(p.dtype);
  }
  return transfer_seconds(bytes, Mesh{.dp = job.world_size()}, job.hardware);
}

double busy_seconds(const RolePlan& role) {
  double busy = 0;
  for (const RankPlan& rank : role.ranks) busy += rank.cost.seconds();
  return busy * role.mesh.size() / role.mesh.pp;
}

Parallel for_workload(Parallel parallel, const Workload& workload) {
  const double sampled = 1.0 * workload.completions * workload.completion_length;
  parallel.typical_length = std::llround(workload.weighted_length) + workload.completion_length;
  parallel.target_share =
      sampled > 0 ? sampled / (workload.weighted_length + sampled) : workload.target_share;
  return parallel;
}

// The last stage holds it.
void add_teacher_head(RolePlan& actor, const ModelDefinition& student, const DistillLoss& loss) {
  const ParameterSpec head = teacher_head_spec(student, loss.teacher_width);
  actor.ranks[actor.pipeline.rank_of(actor.pipeline.stages() - 1)].memory.weights +=
      1.0 * element_count(head.shape) * dtype_bytes(head.dtype) / actor.mesh.tp;
}

}  // namespace

Objective Job::objective() const { return objective_of(training_graph(model, loss)); }

Workload Job::update_workload() const {
  Workload update = workload;
  if (sampling) update.trees /= sampling->mini_batches;
  return update;
}

Partition Job::partition(Parallel parallel) const {
  return Partition(model, for_workload(std::move(parallel), workload));
}

RolePlan Job::plan_reference(Parallel parallel) const {
  const bool has_teacher = sampling && sampling->teacher;
  if (has_teacher) parallel.layout.clear();  // That is of the student's layers.
  const ModelDefinition& scorer = has_teacher ? *sampling->teacher : model;
  return plan_scoring(scorer, Partition(scorer, for_workload(std::move(parallel), workload)),
                      workload, hardware);
}

int Job::world_size() const {
  const auto size = [](const std::optional<Parallel>& own) { return own ? own->mesh.size() : 0; };
  return parallel.mesh.size() +
         (sampling ? size(sampling->rollout) + size(sampling->reference) : 0);
}

Plan make_plan(const Job& job) {
  const Partition partition = job.partition(job.parallel);
  RolePlan update = plan_training(job.model, partition,
                                  derive_training(job.objective(), partition, 0, job.recompute),
                                  job.update_workload(), job.hardware);
  std::optional<RolePlan> rollout, reference;
  if (const std::optional<SamplingJob>& sampling = job.sampling) {
    rollout =
        plan_sampling(job.model, sampling->rollout ? job.partition(*sampling->rollout) : partition,
                      job.workload, sampling->waves, job.hardware);
    if (sampling->has_reference)
      reference = job.plan_reference(sampling->reference.value_or(job.parallel));
  }
  return join_roles(job, std::move(update), std::move(rollout), std::move(reference));
}

Plan join_roles(const Job& job, RolePlan update, std::optional<RolePlan> rollout,
                std::optional<RolePlan> reference) {
  static const SamplingJob kNone;
  const SamplingJob& sampling = job.sampling ? *job.sampling : kNone;
  Plan plan{std::move(update), std::move(rollout), std::move(reference)};
  const double updates = 1.0 * sampling.mini_batches * sampling.iterations;
  plan.actor.seconds *= updates;
  for (RankPlan& rank : plan.actor.ranks) rank.cost.add(Cost(rank.cost), updates - 1);
  if (const auto* loss = std::get_if<DistillLoss>(&job.loss))
    add_teacher_head(plan.actor, job.model, *loss);

  std::vector<RolePlan*> teams = {&plan.actor};
  std::vector<double> seconds = {plan.actor.seconds};
  const auto place = [&](std::optional<RolePlan>& role, bool is_apart, bool has_own_weights) {
    if (role && is_apart) {
      teams.push_back(&*role);
      seconds.push_back(role->seconds);
    } else if (role) {
      share_ranks(plan.actor, *role, has_own_weights);
      seconds[0] += role->seconds;
    }
  };
  place(plan.rollout, sampling.rollout.has_value(), false);
  place(plan.reference, sampling.reference.has_value(),
        sampling.teacher || job.model.adapters.empty());

  // The slowest team sets the pace, and the others add the time that they take over one part.
  const double slowest = std::ranges::max(seconds);
  double others = -slowest, busy = 0;
  for (size_t i = 0; i < teams.size(); ++i) {
    others += seconds[i];
    busy += busy_seconds(*teams[i]);
  }
  plan.sync_seconds = sampling.rollout ? sync_seconds(job) : 0;
  plan.step_seconds =
      std::max(slowest + (sampling.samples_ahead ? 0 : others / sampling.streamed_parts),
               shared_seconds(busy, job.hardware)) +
      plan.sync_seconds;
  for (RolePlan* team : teams) {
    plan.peak_bytes = std::max(plan.peak_bytes, team->peak_bytes(job.hardware));
    for (RankPlan& rank : team->ranks) {
      rank.idle_seconds = std::max(0.0, plan.step_seconds - rank.cost.seconds());
    }
  }
  plan.fits = plan.peak_bytes <= job.hardware.memory_bytes;
  return plan;
}

double model_flops(const ModelDefinition& model, const Workload& workload) {
  Objective objective = objective_of(training_graph(model, SftLoss()));
  remove_dead_nodes(objective.graph);
  Graph graph = shard(objective.graph, Mesh(), 0);
  objective.scaled_losses.emplace_back("loss");
  std::vector<Seed> seeds;
  for (const std::string& name : objective.scaled_losses) {
    const Value loss = graph.results().at(name);
    seeds.push_back({loss, graph.add(ops::Fill(graph.type(loss), 1))});
  }
  differentiate(graph, seeds);
  remove_dead_nodes(graph);

  Workload whole = workload;
  whole.micro_batch_tokens = INT64_MAX;
  const Sizes sizes = estimate_micro_batches(whole, 1, 1).mean.sizes(1);
  double flops = 0;
  for (const Node& node : graph.nodes()) flops += node.op->flops(graph.types(node.inputs), sizes);
  return flops;
}

}  // namespace treadle
