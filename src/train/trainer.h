// The methods of a training step: forward_backward, any number of times, then optim_step.
#pragma once

#include "engine/kept_activations.h"
#include "objectives/loss.h"
#include "train/feeding.h"
#include "train/logprob_gap.h"
#include "train/router_biases.h"
#include "train/stage_times.h"
#include "train/tally.h"
#include "train/updater.h"

namespace treadle {

struct TrainerOptions {
  OptimizerOptions optimizer;
  int64_t micro_batch_tokens = 4096;
  Recompute recompute = Recompute::none;
  // After the first call on samples, the model's sampling keeps up to this much of its activations,
  // so that training on its samples runs only the backward pass. It changes no gradient, and
  // applies to one rank on the tuned CPU kernels, without `recompute` or auxiliary losses.
  int64_t keep_bytes = int64_t{2} << 30;
};

// Why a step left the weights as they were.
enum class Skipped { no_targets, non_finite };

struct StepStats : LossStats {
  double grad_norm = 0;  // Before clipping.
  std::optional<Skipped> skipped;
  // Over the sequences that the current weights sampled and whose forward pass training computed.
  std::optional<LogProbGap::Summary> logprob_gap;
  PipelineTimes pipeline;
};

struct CallOptions {
  // Scores the samples even if none has a gradient, and uses no kept activations.
  bool measure_gap = false;
  // Promises that optim_step comes next, so that the gradients' sums over the replicas can overlap
  // the last backward pass.
  bool last = false;
};

// Losses and gradients are summed, and divided only in optim_step, by a count over the whole step.
// So no result depends on how a step is split into calls or micro-batches. A call that is refused
// changes nothing; one that is cancelled drops the whole pending step.
//
// A loss's terms have counts of their own, which must be known before the first backward pass. With
// any, forward_backward only checks and keeps its sequences, and optim_step does the work.
class Trainer {
 public:
  explicit Trainer(std::shared_ptr<Model> model, const TrainerOptions& options = {});

  // A recorded routing is replayed.
  void forward_backward(LossInputs inputs, const Loss& loss, const CallOptions& call = {});
  template <typename OneLoss>
  void forward_backward(std::span<const typename OneLoss::Row> rows, const OneLoss& loss,
                        const CallOptions& call = {}) {
    forward_backward(loss.inputs(rows), Loss(loss), call);
  }
  StepStats optim_step(double lr);

  // A folder that Model::load opens, with the optimizer's state beside the exact weights.
  // Without their base, adapters are loaded onto it from its adapter/.
  void save_state(const Path& folder, bool with_base = true) const;
  void load_state(const Path& folder);

  const TrainerOptions& options() const { return options_; }
  int64_t optimizer_bytes() const { return optimizer_.state_bytes(); }
  // The pending step's gradient, divided as optim_step would, by checkpoint tensor. On several
  // ranks only rank 0 gets it, and optim_step must come next.
  TensorMap gradients();

 private:
  // The step so far.
  struct Pending {
    bool started = false;
    bool closed = false;  // To further sequences.
    bool summed = false;  // Its gradients, over the ranks.
    bool measure_gap = false;
    bool has_gap = false;  // On some rank.
    Tally tally;
    LogProbGap gap;
    RouterBiases biases;
    StageTimes times;
    Sequences waiting;  // For optim_step.
  };

  struct Compiled {
    Compiled(Loss loss, LossGraph graph, Program program, const Model& model,
             const Optimizer& optimizer);

    Loss loss;
    LossGraph graph;
    TargetInputs inputs;
    Updater updater;
    Runner runner;
    std::optional<Runner> from_kept;  // The same gradients, with no forward pass.
    bool replays = false;
  };

  Program compile(const LossGraph& graph, const KeptNodes* kept = nullptr) const;
  // Compiles the loss unless it is the last one used.
  void begin(const Loss& loss, bool replays);
  Coverage coverage() const;
  void compute(Sequences sequences, bool last);
  std::vector<RankBatch> batches_of(std::span<const Sequence> sequences) const;
  // Whether the micro-batches have been given the sampler's activations.
  bool feed_kept(std::span<RankBatch> batches);
  // The log-prob gap is measured against `sequences`, if there are any.
  void run(Runner& runner, std::span<const RankBatch> batches, bool last,
           std::span<const Sequence> sequences = {});
  void record(const RankBatch& batch, const TensorMap& results,
              std::span<const Sequence> sequences);
  bool shows_gap(const Sequence& sequence) const;
  // Measures the gap by a forward pass of its own.
  void score_for_gap(Sequences sequences, double temperature);
  // Computes the sequences that wait, and sums the gradients over the ranks.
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
