// Rows for SFT, and groups of sampled completions for GRPO. `kFields` lists what travels to other
// processes; see channel/codec.h.
#pragma once

#include <optional>
#include <string_view>
#include <tuple>
#include <vector>

#include "batch/forest.h"

namespace treadle {

// `labels` are as in transformers: one for each id, unshifted, with -100 for no target.
struct Example {
  Tokens ids;
  Tokens labels;

  static constexpr std::string_view kName = "Example";
  static constexpr std::tuple kFields{&Example::ids, &Example::labels};
};

enum class FinishReason { stop, length };

struct Completion {
  Tokens ids;  // A stop token is included.
  // The sampler's, of softmax(logits / temperature) before top-k and top-p. A completion without
  // them counts as drawn from the weights that train on it.
  std::vector<float> logprobs;
  std::vector<float> entropy;
  FinishReason finish_reason = FinishReason::stop;
  double advantage = 0;
  std::vector<float> ref_logprobs;

  static constexpr std::string_view kName = "Completion";
  static constexpr std::tuple kFields{&Completion::ids,       &Completion::logprobs,
                                      &Completion::entropy,   &Completion::finish_reason,
                                      &Completion::advantage, &Completion::ref_logprobs};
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
