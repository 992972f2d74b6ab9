#include "objectives/dpo.h"

#include <algorithm>

#include "base/settings.h"
#include "models/heads.h"
#include "ops/losses.h"

namespace treadle {
namespace {

constexpr const char* kSftLoss = "sft_loss";

Sequence answer_of(const Example& example, size_t pair, bool is_chosen, float ref) {
  Sequence own = sequence_of(
      example, fmt::format("the {} answer of pair {}", is_chosen ? "chosen" : "rejected", pair));
  if (own.targets() == 0) throw InputError("{} has no target", own.name);
  if (!example.weights.empty()) throw InputError("{} has weights, which DPO has not", own.name);
  own.inputs["ref"].assign(own.targets(), ref);
  own.inputs["is_chosen"].assign(own.targets(), is_chosen ? 1 : 0);
  return own;
}

}  // namespace

LossGraph DpoLoss::graph(const ModelDefinition& model) const {
  require_positive("beta", beta);
  require_setting(label_smoothing >= 0 && label_smoothing < 0.5, "label_smoothing", label_smoothing,
                  "from 0 to below 0.5");
  if (!loss_weights.empty() && loss_weights.size() != loss_type.size())
    throw InputError("there are {} loss_weights for {} types", loss_weights.size(),
                     loss_type.size());
  ops::PreferenceLoss op;
  op.beta = beta;
  op.smoothing = label_smoothing;
  LossGraph loss{.graph = scoring_graph(model, 1), .together = 2};
  const std::map<std::string, double*> weights = {
      {"sigmoid", &op.sigmoid}, {"sigmoid_norm", &op.sigmoid_norm},
      {"ipo", &op.ipo},         {"hinge", &op.hinge},
      {"robust", &op.robust},   {"apo_zero", &op.apo_zero}};
  for (size_t i = 0; i < loss_type.size(); ++i) {
    const std::string& type = loss_type[i];
    if (type != "sft" && !weights.contains(type)) throw InputError("loss_type={} is unknown", type);
    (type == "sft" ? loss.terms[kSftLoss] : *weights.at(type)) +=
        loss_weights.empty() ? 1 : loss_weights[i];
  }

  Graph& graph = loss.graph;
  const Value logprobs = graph.results().at("logprobs");
  const Values out = graph.add_all(op, {logprobs, add_target_input(graph, "ref"),
                                        add_target_input(graph, kSequenceNumbers, DType::i32)});
  graph.results()[kLoss] = out[0];
  for (size_t i = 0; i < op.kMetrics.size(); ++i) graph.results()[op.kMetrics[i]] = out[2 + i];
  if (loss.terms.contains(kSftLoss)) {
    graph.results()[kSftLoss] =
        graph.add(ops::CrossEntropy(), {logprobs, add_target_input(graph, "is_chosen")});
  }
  return loss;
}

LossInputs DpoLoss::inputs(std::span<const Pair> pairs) const {
  LossInputs in;
  double chosen_targets = 0;
  for (size_t i = 0; i < pairs.size(); ++i) {
    in.sequences.push_back(answer_of(pairs[i].chosen, i, true, pairs[i].ref_chosen));
    chosen_targets += static_cast<double>(in.sequences.back().targets());
    in.sequences.push_back(answer_of(pairs[i].rejected, i, false, pairs[i].ref_rejected));
  }
  in.counts[kLoss] = static_cast<double>(pairs.size());
  for (const char* metric : ops::PreferenceLoss::kMetrics) in.counts[metric] = in.counts[kLoss];
  if (std::ranges::count(loss_type, "sft") > 0) in.counts[kSftLoss] = chosen_targets;
  return in;
}

}  // namespace treadle
