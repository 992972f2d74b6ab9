#include "compiler/update.h"

#include "base/error.h"
#include "ops/collectives.h"
#include "ops/shares.h"
#include "ops/sources.h"
#include "passes/combine_collectives.h"
#include "passes/scatter_reductions.h"
#include "passes/simplify_collectives.h"

namespace treadle {
namespace {

// Reads `count` elements, and pads them to `padded`.
Value read_flat(Graph& graph, const std::string& name, DType dtype, int64_t count, int64_t padded) {
  const Value flat = graph.add(ops::Parameter(name, Type(dtype, {count})));
  return padded == count ? flat : graph.add(ops::Resize(0, padded), {flat});
}

void sum_share(Graph& graph, const std::string& name, int64_t count, const SharedGroups& groups) {
  const Value share = read_flat(graph, name, DType::f32, count, count);
  graph.add_all(ops::Store(name), {graph.add(ops::AllReduce(groups), {share})});
}

}  // namespace

Update plan_update(const ModelDefinition& model, const Partition& partition, int rank,
                   const std::vector<DeferredSums>& sums) {
  std::map<std::string, const DeferredSums*> deferred;
  for (const DeferredSums& entry : sums) {
    if (entry.groups.empty())
      throw GraphError("the sum of {} stayed in its micro-batch", entry.parameter);
    deferred[entry.parameter] = &entry;
  }
  const auto sums_of = [&](const ParameterSpec* p) { return deferred[p->name]; };
  std::vector<const ParameterSpec*> trained;
  for (const ParameterSpec& p : model.parameters) {
    if (p.is_trainable() && partition.holds(p.name, rank)) trained.push_back(&p);
  }
  std::ranges::stable_sort(trained, {}, sums_of);

  const Mesh& mesh = partition.mesh();
  std::map<Axis, SharedGroups> groups;
  for (Axis axis : {Axis::replicas, Axis::expert_replicas}) groups[axis] = mesh.groups(axis);
  Update update;
  for (const ParameterSpec* p : trained) {
    const int64_t own = partition.share(*p, rank).size();
    // The sum over the replicas is the last of a gradient's.
    if (const DeferredSums* entry = sums_of(p); entry && entry->groups.size() > 1) {
      sum_share(update.sum_over_tp, p->name, own, entry->groups[0]);
    }
    if (partition.holders(p->name).size() > 1) {
      sum_share(update.sum_over_stages, p->name, own, partition.copies(p->name));
    }
    if (partition.holds_only_share(*p)) continue;  // Each micro-batch does the rest.

    const Axis axis = p->shard_spec.replicas();
    const int64_t count = element_count(partition.part(*p, rank).shape());
    const int64_t length = partition.share_length(*p, rank);
    Graph& scatter = update.scatter_gradients;
    Value x = read_flat(scatter, p->name, DType::f32, count, length * mesh.size(axis));
    x = scatter.add(ops::AllReduce(groups[axis]), {x});
    scatter.add_all(ops::Store(p->name), {scatter.add(ops::OwnRun(groups[axis]), {x})});

    Graph& gather = update.gather_weights;
    x = read_flat(gather, p->name, p->dtype, own, length);
    gather.add_all(ops::Store(p->name), {gather.add(ops::AllGather(groups[axis]), {x})});
  }

  for (Graph* graph : {&update.scatter_gradients, &update.sum_over_tp, &update.sum_over_stages,
                       &update.gather_weights}) {
    scatter_reductions(*graph);
    if (partition.simplifies()) simplify_collectives(*graph);
    combine_collectives(*graph, Update::kBucketBytes);
  }
  return update;
}

}  // namespace treadle
