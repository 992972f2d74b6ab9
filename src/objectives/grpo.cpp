#include "objectives/grpo.h"

#include "base/settings.h"
#include "models/heads.h"
#include "objectives/auxiliary.h"
#include "ops/losses.h"

namespace treadle {

Objective grpo_objective(const ModelDefinition& model, const GrpoLoss& loss) {
  ops::PolicyLoss policy;
  policy.low = loss.epsilon;
  policy.high = loss.epsilon_high.value_or(loss.epsilon);
  policy.beta = loss.beta;
  policy.per_sequence = loss.sequence_ratios;
  require_positive("temperature", loss.temperature);
  require_not_negative("epsilon", policy.low);
  require_not_negative("epsilon_high", policy.high);
  require_not_negative("beta", loss.beta);
  require_positive("max_completion_length", loss.max_completion_length);

  Graph graph = scoring_graph(model, loss.temperature);
  Values inputs = {graph.results().at("logprobs")};
  for (const char* name : {"weights", "old", "ref", "advantages"}) {
    inputs.push_back(add_target_input(graph, name));
  }
  inputs.push_back(add_target_input(graph, "sequences", DType::i32));
  const Values outputs = graph.add_all(policy, inputs);
  graph.results()["kl"] = outputs[2];
  graph.results()["clipped"] = outputs[3];
  return with_losses(std::move(graph), model, outputs[0]);
}

}  // namespace treadle
