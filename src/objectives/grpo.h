// GRPO's clipped policy loss, as a graph.
#pragma once

#include "compiler/compile.h"

namespace treadle {

// What the summed token losses of a step are divided by.
enum class LossType {
  dapo,     // The step's completion tokens.
  grpo,     // Its sequences, after each has been divided by its own length.
  dr_grpo,  // Its sequences times max_completion_length.
};

// Names and meanings are TRL's.
struct GrpoLoss {
  LossType loss_type = LossType::dapo;
  double temperature = 1;
  double beta = 0;
  double epsilon = 0.2;
  std::optional<double> epsilon_high;
  bool sequence_ratios = false;
  int64_t max_completion_length = 256;
  bool mask_truncated_completions = false;

  static constexpr std::string_view kName = "GrpoLoss";
  static constexpr std::tuple kFields{&GrpoLoss::loss_type,
                                      &GrpoLoss::temperature,
                                      &GrpoLoss::beta,
                                      &GrpoLoss::epsilon,
                                      &GrpoLoss::epsilon_high,
                                      &GrpoLoss::sequence_ratios,
                                      &GrpoLoss::max_completion_length,
                                      &GrpoLoss::mask_truncated_completions};

  bool operator==(const GrpoLoss&) const = default;
};

// Takes the per-target inputs "weights", "old", "ref", "advantages" and "sequences". Gives the
// results "loss", a sum, "logprobs", "kl" and "clipped".
Objective grpo_objective(const ModelDefinition& model, const GrpoLoss& loss);

}  // namespace treadle
