// A group of completions for each of some prompts.
#pragma once

#include "sampler/sampler.h"

namespace treadle {

// It refuses to go on once the weights have changed, so a sample never mixes two versions.
class Rollout {
 public:
  // Prompt i gets the index first_index + i. The replicas take the prompts in turn.
  Rollout(std::shared_ptr<Model> model, std::vector<Tokens> prompts,
          const SamplingSettings& settings, const SamplerOptions& options = {},
          int64_t first_index = 0);

  // Runs the model until another group is complete. None when all have been returned.
  std::optional<Group> next();
  // All remaining groups, in the order of their prompts.
  std::vector<Group> finish();

  // The time spent in passes that held no prompt token.
  double decode_seconds() const { return decode_seconds_; }
  // The passes that were replayed from a recording.
  int64_t replayed_steps() const { return replayed_steps_; }

 private:
  struct Open {
    Group group;
    int64_t unfinished = 0;
    std::map<int64_t, std::vector<int16_t>> routing;  // By member, from the prompt's start.
  };

  void take(Draw draw);

  std::shared_ptr<Model> model_;
  std::shared_ptr<Sampler> sampler_;
  int64_t revision_;
  std::map<int64_t, Open> open_;
  std::deque<Group> finished_;
  double decode_seconds_ = 0;
  int64_t replayed_steps_ = 0;
};

}  // namespace treadle
