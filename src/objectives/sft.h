// Cross-entropy with a weight for each target.
#pragma once

#include "objectives/loss_parts.h"

namespace treadle {

// It is divided by the step's targets, whatever their weights.
struct SftLoss {
  using Row = Example;

  LossGraph graph(const ModelDefinition& model) const;
  LossInputs inputs(std::span<const Example> examples) const;

  static constexpr std::string_view kName = "SftLoss";
  static constexpr std::tuple<> kFields{};
  bool operator==(const SftLoss&) const = default;
};

// Any function of the targets' log-probabilities has the gradient of a cross-entropy whose weights
// are its slopes, negated. It is not divided.
struct CustomLoss {
  LossGraph graph(const ModelDefinition& model) const { return SftLoss().graph(model); }
  // `slopes` has one for each target of each sequence.
  static LossInputs inputs(Sequences sequences, double value,
                           std::vector<std::vector<float>> slopes);

  static constexpr std::string_view kName = "CustomLoss";
  static constexpr std::tuple<> kFields{};
  bool operator==(const CustomLoss&) const = default;
};

}  // namespace treadle
