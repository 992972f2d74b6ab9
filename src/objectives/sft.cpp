#include "objectives/sft.h"

#include <cmath>

#include "base/error.h"
#include "models/heads.h"
#include "ops/losses.h"

namespace treadle {

constexpr const char* kAccuracy = "mean_token_accuracy";

LossGraph SftLoss::graph(const ModelDefinition& model) const {
  Graph graph = scoring_graph(model, 1);
  graph.results()[kLoss] = graph.add(
      ops::CrossEntropy(), {graph.results().at("logprobs"), add_target_input(graph, "weights")});
  graph.results()[kAccuracy] = add_hits(graph, model, graph.results().at("logprobs"));
  return {std::move(graph)};
}

LossInputs SftLoss::inputs(std::span<const Example> examples) const {
  LossInputs in{sequences_of(examples), {{kLoss, 0}}};
  for (size_t i = 0; i < examples.size(); ++i) {
    Sequence& own = in.sequences[i];
    std::vector<float> weights = examples[i].weights;
    if (weights.empty()) weights.assign(own.ids.size(), 1);
    require_one_each(weights, own.ids.size(), "weights", own, /*is_finite=*/true);
    own.inputs["weights"] = own.at_targets(weights);
    in.counts[kLoss] += static_cast<double>(own.targets());
  }
  in.counts[kAccuracy] = in.counts[kLoss];
  return in;
}

LossInputs CustomLoss::inputs(Sequences sequences, double value,
                              std::vector<std::vector<float>> slopes) {
  if (!std::isfinite(value)) throw InputError("the loss returned {}", value);
  for (size_t i = 0; i < sequences.size(); ++i) {
    Sequence& own = sequences[i];
    require_one_each(slopes.at(i), own.targets(), "gradients of the loss", own, /*is_finite=*/true);
    for (float& slope : slopes[i]) slope = -slope;
    own.inputs["weights"] = std::move(slopes[i]);
  }
  return {std::move(sequences), {{kLoss, 0}}, {{kLoss, value}}};
}

}  // namespace treadle
