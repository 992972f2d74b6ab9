// Direct preference optimization, and its kin.
#pragma once

#include "objectives/loss_parts.h"

namespace treadle {

// A mean over pairs, with the metrics of ops::PreferenceLoss. Names and meanings are TRL's.
struct DpoLoss {
  using Row = Pair;

  double beta = 0.1;
  // Those of ops::PreferenceLoss, and "sft": the cross-entropy of the step's chosen tokens.
  std::vector<std::string> loss_type = {"sigmoid"};
  std::vector<double> loss_weights;  // Empty for all ones.
  double label_smoothing = 0;

  LossGraph graph(const ModelDefinition& model) const;
  LossInputs inputs(std::span<const Pair> pairs) const;

  static constexpr std::string_view kName = "DpoLoss";
  static constexpr std::tuple kFields{&DpoLoss::beta, &DpoLoss::loss_type, &DpoLoss::loss_weights,
                                      &DpoLoss::label_smoothing};
  bool operator==(const DpoLoss&) const = default;
};

}  // namespace treadle
