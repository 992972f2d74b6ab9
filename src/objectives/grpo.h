// GRPO's clipped policy loss.
#pragma once

#include "objectives/loss_parts.h"

namespace treadle {

// What the summed token losses of a step are divided by.
enum class LossType {
  dapo,     // The step's completion tokens.
  grpo,     // Its sequences, after each has been divided by its own length.
  dr_grpo,  // Its sequences times max_completion_length.
  cispo,    // As dapo. The ratio is capped at epsilon_high, and carries no gradient.
};

// Names and meanings are TRL's. Its metrics are "entropy", "clip_ratio", and with beta "kl".
struct GrpoLoss {
  using Row = Group;

  LossType loss_type = LossType::dapo;
  double temperature = 1;
  double beta = 0;
  double epsilon = 0.2;
  std::optional<double> epsilon_high;
  bool sequence_ratios = false;
  int64_t max_completion_length = 256;
  bool mask_truncated_completions = false;
  std::optional<double> off_policy_mask_threshold;

  LossGraph graph(const ModelDefinition& model) const;
  // With beta 0, a completion without advantage has no gradient.
  LossInputs inputs(std::span<const Group> groups) const;

  static constexpr std::string_view kName = "GrpoLoss";
  static constexpr std::tuple kFields{&GrpoLoss::loss_type,
                                      &GrpoLoss::temperature,
                                      &GrpoLoss::beta,
                                      &GrpoLoss::epsilon,
                                      &GrpoLoss::epsilon_high,
                                      &GrpoLoss::sequence_ratios,
                                      &GrpoLoss::max_completion_length,
                                      &GrpoLoss::mask_truncated_completions,
                                      &GrpoLoss::off_policy_mask_threshold};

  bool operator==(const GrpoLoss&) const = default;
};

}  // namespace treadle
