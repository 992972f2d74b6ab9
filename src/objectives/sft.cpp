#include "objectives/sft.h"

#include "models/heads.h"
#include "objectives/auxiliary.h"
#include "ops/losses.h"

namespace treadle {

Objective sft_objective(const ModelDefinition& model) {
  Graph graph = scoring_graph(model, 1);
  const Value loss = graph.add(
      ops::CrossEntropy(), {graph.results().at("logprobs"), add_target_input(graph, "weights")});
  return with_losses(std::move(graph), model, loss);
}

}  // namespace treadle
