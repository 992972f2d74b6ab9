// What callers give the engine: examples, pairs of them, and groups of sampled completions.
// `kFields` lists what travels to other processes; see channel/codec.h.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "batch/forest.h"

namespace treadle {

// A label that makes its token no target, as in transformers.
inline constexpr int32_t kMasked = -100;

// `labels` are as in transformers: one for each id, unshifted.
struct Example {
  Tokens ids;
  Tokens labels;
  std::vector<float> weights;  // If there are any, one for each id scales its target's loss.

  static constexpr std::string_view kName = "Example";
  static constexpr std::tuple kFields{&Example::ids, &Example::labels, &Example::weights};
};

struct Pair {
  Example chosen, rejected;
  // The reference's log-probabilities, summed over the targets.
  float ref_chosen = 0, ref_rejected = 0;

  static constexpr std::string_view kName = "Pair";
  static constexpr std::tuple kFields{&Pair::chosen, &Pair::rejected, &Pair::ref_chosen,
                                      &Pair::ref_rejected};
};

enum class FinishReason { stop, length };

// Each list but `ids` is empty, or has an entry for each id.
struct Completion {
  Tokens ids;  // A stop token is included.
  // The sampler's, of softmax(logits / temperature) before top-k and top-p. A completion without
  // them counts as drawn from the weights that train on it.
  std::vector<float> logprobs;
  std::vector<float> entropy;
  FinishReason finish_reason = FinishReason::stop;
  double advantage = 0;
  std::vector<float> ref_logprobs;
  std::vector<int32_t> mask;      // 0 for a token that was not sampled, and so is no target.
  std::vector<float> advantages;  // In place of `advantage`.
  // The hidden state from which a teacher predicts each token, one after another.
  std::vector<float> teacher_states;
  // If it is one of an episode's several paths: the sampled tokens of all of them.
  int64_t episode_tokens = 0;

  bool is_sampled(size_t index) const { return mask.empty() || mask[index] != 0; }

  static constexpr std::string_view kName = "Completion";
  static constexpr std::tuple kFields{
      &Completion::ids,           &Completion::logprobs,   &Completion::entropy,
      &Completion::finish_reason, &Completion::advantage,  &Completion::ref_logprobs,
      &Completion::mask,          &Completion::advantages, &Completion::teacher_states,
      &Completion::episode_tokens};
};

struct Group {
  Tokens prompt;
  std::vector<Completion> completions;
  int64_t index = 0;
  // How many updates lay behind the weights that sampled it.
  std::optional<int64_t> weight_version;
  // The sampler's choices of experts, if it recorded them: those of every router for each token of
  // the prompt, and then for each completion's tokens but its last.
  std::vector<int16_t> routing;

  static constexpr std::string_view kName = "Group";
  static constexpr std::tuple kFields{&Group::prompt, &Group::completions, &Group::index,
                                      &Group::weight_version, &Group::routing};
};

}  // namespace treadle
