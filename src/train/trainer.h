// The methods of a training step: forward_backward, any number of times, then optim_step.
#pragma once

#include "engine/kept_activations.h"
#include "engine/score.h"
#include "objectives/auxiliary.h"
#include "objectives/grpo.h"
#include "objectives/sft.h"
#include "passes/replay_routing.h"
#include "train/auxiliary.h"
#include "train/stage_times.h"
#include "train/updater.h"

namespace treadle {

struct TrainerOptions {
  OptimizerOptions optimizer;
  int64_t micro_batch_tokens = 4096;
  Recompute recompute = Recompute::none;
  // After the first GRPO call, the model's sampling keeps up to this much of its activations, so
  // that training on its samples runs only the backward pass. It changes no gradient, and applies
  // to one rank on the tuned CPU kernels, without `recompute` or auxiliary losses.
  int64_t keep_bytes = int64_t{2} << 30;
};

// Why a step left the weights as they were.
enum class Skipped { no_targets, non_finite };

struct StepStats {
  double loss = 0;                                 // With the auxiliary losses, weighted.
  std::map<std::string, double> auxiliary_losses;  // Without their weights.
  double grad_norm = 0;                            // Before clipping.
  std::optional<Skipped> skipped;
  int64_t tokens = 0;  // In the rows, or in every completion with its prompt.
  int64_t target_tokens = 0;
  int64_t computed_tokens = 0;  // Those that went through the model.

  // Of GRPO, as means over the target tokens.
  std::optional<double> entropy;
  std::optional<double> kl;
  std::optional<double> clip_ratio;
  // Trainer against sampler, over the completions that the current weights sampled and whose
  // forward pass training computed.
  std::optional<double> logprob_gap_max;
  std::optional<double> logprob_gap_mean;

  PipelineTimes pipeline;
};

// Losses and gradients are summed, and divided only in optim_step, by a count over the whole step.
// So no result depends on how a step is split into calls or micro-batches. A call that is refused
// changes nothing; one that is cancelled drops the whole pending step.
//
// Auxiliary losses have counts of their own, which must be known before the first backward pass.
// With them, forward_backward only checks and keeps its rows, and optim_step does the work.
class Trainer {
 public:
  explicit Trainer(std::shared_ptr<Model> model, const TrainerOptions& options = {});

  // `last` promises that optim_step comes next, so that the gradients' sums over the replicas can
  // set out during the last backward pass.
  void forward_backward(std::span<const Example> examples, bool last = false);
  // With beta 0, completions without advantage are not computed. `measure_gap` scores the groups
  // even if that leaves none, and uses no kept activations. A group's routing is replayed.
  void forward_backward(std::span<const Group> groups, const GrpoLoss& loss,
                        bool measure_gap = false, bool last = false);
  StepStats optim_step(double lr);

  // A folder that Model::load opens, with the optimizer's state beside the exact weights.
  void save_state(const Path& folder) const;
  void load_state(const Path& folder);

  int64_t optimizer_bytes() const { return optimizer_.state_bytes(); }
  // The pending step's gradient, divided as optim_step would, by checkpoint tensor. On several
  // ranks only rank 0 gets it, and optim_step must come next.
  TensorMap gradients();

 private:
  struct Mean {
    double sum = 0;
    double count = 0;

    void add(std::span<const float> values);
    std::optional<double> value() const;
  };

  // What the graphs have given on this rank, until optim_step sums it over all.
  struct Tally {
    double loss = 0;
    double computed_tokens = 0;
    Mean kl, clipped, gap;
    double largest_gap = 0;

    void sum_over_ranks(const RankPlacement& placement);
  };

  // The step so far.
  struct Pending {
    bool started = false;
    bool closed = false;  // To further rows.
    bool summed = false;  // Its gradients, over the ranks.
    std::optional<GrpoLoss> grpo;
    StepStats stats;
    double divisor = 0;
    Mean entropy;
    Tally tally;
    AuxiliaryStep auxiliary;
    StageTimes times;
    bool measure_gap = false;
    bool has_gap = false;  // On some rank.
    // What waits for optim_step.
    std::vector<Example> examples;
    std::vector<Group> groups;
  };

  struct Compiled {
    Compiled(Program program, const Model& model, const Optimizer& optimizer);

    Updater updater;
    Runner runner;
    std::optional<Runner> from_kept;  // The same gradients, with no forward pass.
    std::optional<GrpoLoss> loss;
    bool replays = false;
  };

  // Compiles the loss unless it is the last one used.
  void begin(const std::optional<GrpoLoss>& loss, bool replays);
  Coverage coverage() const;
  // The groups' trees, with no labels on masked completions.
  std::vector<Tree> masked_trees(std::span<const Group> groups, const GrpoLoss& loss) const;
  void compute(std::span<const Example> examples, bool last);
  void compute(std::span<const Group> groups, const GrpoLoss& loss, bool last);
  bool can_keep_activations() const;
  // Whether the micro-batches have been given the sampler's activations.
  bool feed_kept(std::span<RankBatch> batches, const GrpoLoss& loss);
  // The log-prob gap is measured against `groups`, if there are any.
  void run(Runner& runner, std::vector<RankBatch>& batches, bool last,
           std::span<const Group> groups = {});
  void record(const RankBatch& batch, const TensorMap& results, std::span<const Group> groups);
  bool shows_gap(const Group& group, int64_t member) const;
  void record_gap(const Group& group, int64_t member, int64_t offset, float logprob);
  // Computes the rows that wait, and sums the gradients over the ranks.
  void finish_gradients();

  std::shared_ptr<Model> model_;
  TrainerOptions options_;
  Optimizer optimizer_;
  Routers routers_;
  bool is_invariant_;
  std::shared_ptr<KeptActivations> kept_;
  std::unique_ptr<Compiled> compiled_;
  Pending pending_;
};

}  // namespace treadle
