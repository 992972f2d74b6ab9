#include "objectives/grpo.h"

#include <algorithm>

#include "base/settings.h"
#include "models/heads.h"
#include "objectives/samples.h"
#include "ops/losses.h"

namespace treadle {
namespace {

constexpr double kCispoCap = 5;

}  // namespace

LossGraph GrpoLoss::graph(const ModelDefinition& model) const {
  ops::PolicyLoss policy;
  policy.low = epsilon;
  policy.high = epsilon_high.value_or(epsilon);
  policy.beta = beta;
  policy.per_sequence = sequence_ratios;
  if (loss_type == LossType::cispo) policy.cispo_cap = epsilon_high.value_or(kCispoCap);
  policy.off_policy_threshold = off_policy_mask_threshold;
  require_positive("temperature", temperature);
  require_not_negative("epsilon", policy.low);
  require_not_negative("epsilon_high", policy.high);
  require_not_negative("beta", beta);
  require_positive("max_completion_length", max_completion_length);
  require_not_negative("off_policy_mask_threshold", off_policy_mask_threshold.value_or(0));

  Graph graph = scoring_graph(model, temperature);
  Values in = {graph.results().at("logprobs")};
  for (const char* name : {"weights", "old", "ref", "advantages"})
    in.push_back(add_target_input(graph, name));
  in.push_back(add_target_input(graph, kSequenceNumbers, DType::i32));
  const Values out = graph.add_all(policy, in);
  graph.results().insert({{kLoss, out[0]}, {"kl", out[2]}, {"clip_ratio", out[3]}});
  return {.graph = std::move(graph), .sampled_at = temperature};
}

LossInputs GrpoLoss::inputs(std::span<const Group> groups) const {
  double targets = 0, completions = 0;
  const auto describe = [&](const Group& group, const Completion& completion, Sequence& own) {
    const auto feed = [&](const char* input, const char* list, const std::vector<float>& values) {
      require_one_each(values, completion.ids.size(), list, own);
      return own.inputs[input] = own.at_targets(values);
    };
    const auto all = [&](double value) {
      return std::vector(completion.ids.size(), static_cast<float>(value));
    };
    const auto count = static_cast<double>(own.targets());
    // The paths of an episode count as one completion.
    const auto whole = static_cast<double>(completion.episode_tokens);
    const double masked = static_cast<double>(std::ranges::count(completion.mask, 0));
    const double sampled = static_cast<double>(completion.ids.size()) - masked;
    completions += whole > 0 ? sampled / whole : 1;
    feed("weights", "weights",
         all(loss_type == LossType::grpo ? 1 / std::max({count, whole, 1.0}) : 1));
    feed("old", "logprobs", completion.logprobs.empty() ? all(NAN) : completion.logprobs);
    feed("ref", "ref_logprobs", beta == 0 ? all(0) : completion.ref_logprobs);
    const std::vector<float> advantages =
        feed("advantages", "advantages",
             completion.advantages.empty() ? all(completion.advantage) : completion.advantages);
    own.has_gradient = beta != 0 || std::ranges::count(advantages, 0) < std::ssize(advantages);
    if (!completion.logprobs.empty()) own.weight_version = group.weight_version;
    targets += count;
  };
  LossInputs in = sample_inputs(groups, mask_truncated_completions, describe);
  in.counts[kLoss] = loss_type == LossType::grpo      ? completions
                     : loss_type == LossType::dr_grpo ? completions * max_completion_length
                                                      : targets;
  in.counts["clip_ratio"] = targets;
  if (beta != 0) in.counts["kl"] = targets;
  return in;
}

}  // namespace treadle
