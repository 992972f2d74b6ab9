// Samples completions from a model.
#pragma once

#include "engine/kept_activations.h"
#include "engine/model.h"
#include "passes/replay_routing.h"
#include "sampler/fixed_steps.h"

namespace treadle {

// A cache lives as long as its rollout, which refuses to go on once the weights have changed. So a
// sample never mixes two versions of the model.
//
// The replicas take the prompts in turn. They move in step, since they may share experts, and every
// rank follows all of them, so that each knows every group.
class Rollout {
 public:
  Rollout(std::shared_ptr<Model> model, std::vector<Tokens> prompts,
          const SamplingOptions& options);

  // Runs the model until another group is complete. None when all have been returned.
  std::optional<Group> next();
  // All remaining groups, in the order of their prompts.
  std::vector<Group> finish();

  // The time spent in passes that held no prompt token.
  double decode_seconds() const { return decode_seconds_; }
  // The passes that were replayed from a recording.
  int64_t replayed_steps() const { return replayed_steps_; }

 private:
  bool has_work() const;
  std::optional<Group> pop_finished();
  void run_batch();

  std::shared_ptr<Model> model_;
  int64_t version_;
  int64_t revision_;
  Routers routers_;               // Those that are recorded.
  std::deque<Batcher> batchers_;  // By replica.
  std::unique_ptr<Runner> runner_;
  Feed feed_;  // Holds the cache.
  bool has_states_ = false;
  bool spoiled_ = false;  // Whether a pass has changed some recurrent states, and not ended.
  std::unique_ptr<FixedSteps> fixed_steps_;
  Recorder recorder_;
  double decode_seconds_ = 0;
  int64_t replayed_steps_ = 0;
};

}  // namespace treadle
