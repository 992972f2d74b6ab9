#include "objectives/distill.h"

#include "base/settings.h"
#include "batch/symbols.h"
#include "models/heads.h"
#include "models/saved_tensors.h"
#include "objectives/samples.h"
#include "ops/divergence.h"
#include "ops/losses.h"
#include "ops/sources.h"

namespace treadle {

ParameterSpec teacher_head_spec(const ModelDefinition& student, int64_t teacher_width) {
  const ParameterSpec& own = head_parameter(student);
  return {kTeacherHead, {own.shape[0], teacher_width}, own.dtype, {}, Role::frozen, own.shard_spec};
}

LossGraph DistillLoss::graph(const ModelDefinition& model) const {
  require_positive("temperature", temperature);
  require_setting(beta >= 0 && beta <= 1, "beta", beta, "from 0 to 1");
  ops::Divergence op(temperature, beta);
  fit_head(op, model);
  op.teacher_soft_cap = teacher_logit_cap;

  Graph graph = model.graph;
  const ParameterSpec head = teacher_head_spec(model, teacher_width);
  const Type states(DType::f32, {Dim::symbol(symbols::kTargets), teacher_width});
  const Value divergence = graph.add(
      op, {add_target_states(graph, model, graph.type(model.hidden).dtype()),
           add_head(graph, model), graph.add(ops::Input("teacher_states", states)),
           graph.add(ops::Parameter(head.name, Type(head.dtype, {head.shape[0], teacher_width}),
                                    /*trainable=*/false, head.shard_spec))});
  // With weights of -1, a cross-entropy is a plain sum.
  graph.results()[kLoss] = graph.add(
      ops::CrossEntropy(), {divergence, graph.add(ops::Fill(graph.type(divergence), -1))});
  return {.graph = std::move(graph), .sampled_at = temperature};
}

LossInputs DistillLoss::inputs(std::span<const Group> groups) const {
  require_positive("teacher_width", teacher_width);
  double targets = 0;
  const auto describe = [&](const Group&, const Completion& completion, Sequence& own) {
    if (std::ssize(completion.teacher_states) != std::ssize(completion.ids) * teacher_width)
      throw InputError("{} lacks this teacher's states", own.name);
    own.inputs["teacher_states"] = own.at_targets(completion.teacher_states, teacher_width);
    targets += static_cast<double>(own.targets());
  };
  LossInputs in = sample_inputs(groups, /*masks_truncated=*/false, describe);
  in.counts[kLoss] = targets;
  return in;
}

}  // namespace treadle
