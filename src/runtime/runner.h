// Takes micro-batches through a rank's stages, in the order of its schedule.
#pragma once

#include "distributed/pipeline_link.h"
#include "distributed/rank_placement.h"
#include "passes/split_stages.h"
#include "runtime/device_clock.h"
#include "runtime/executor.h"

namespace treadle {

struct PassSpan {
  enum class Kind { forward, backward, weights, wait };

  Kind kind = Kind::forward;
  int rank = 0;
  int stage = 0;
  int micro_batch = 0;
  double begin = 0;
  double end = 0;
};

struct RunHooks {
  // Gets the results that one of the rank's stages makes, on the host. A GPU's wait there until
  // all the micro-batches have been sent off.
  std::function<void(size_t micro_batch, const TensorMap& results)> on_results;
  // Called at each of the last micro-batch's additions to a parameter's gradient.
  std::function<void(const std::string& parameter)> on_last_gradient;
  std::vector<PassSpan>* spans = nullptr;
};

// What a runner needs of a model, which must outlive it.
struct RunContext {
  const RankPlacement* placement;
  const Backend* backend;
  const TensorMap* weights;  // Read only as the runner is made.
  const std::atomic<bool>* cancel;
  std::function<void()> before_run;  // Throws if the weights cannot be used.
};

class Runner {
 public:
  // With `gradients` it trains.
  Runner(std::vector<Stage> stages, RunContext context, const TensorMap* gradients = nullptr);

  // Every rank of a pipeline passes the same feeds, and every replica equally many.
  void run(std::span<const Feed* const> feeds, const RunHooks& hooks);
  void run(std::span<const RankBatch> batches, const RunHooks& hooks);

  // The executor of the whole model, if a batch needs nothing from another rank. Else null.
  const Executor* lone_executor() const;

 private:
  class Run;
  struct OwnStage {
    Executor executor;
    std::array<size_t, 3> ends;
    std::array<Types, 2> received, sent;  // By pass.
  };

  const Actions& actions(int micro_batches);

  RunContext context_;
  bool trains_;
  Ranks pipeline_;
  std::map<int, OwnStage> stages_;
  std::pair<int, Actions> last_actions_;
};

// One replica's micro-batches, as far as they fall to this rank.
std::vector<RankBatch> pack_batches(const RankPlacement& placement,
                                    std::span<const Sequence> sequences,
                                    const PackOptions& options);

}  // namespace treadle
