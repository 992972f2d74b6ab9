// What a loss consists of. Each is a struct of settings with two methods: `graph` builds its
// LossGraph, and `inputs` turns the rows of a call, of its type `Row`, into LossInputs.
#pragma once

#include "batch/sequence.h"
#include "models/definition.h"

namespace treadle {

inline constexpr const char* kLoss = "loss";
// An input that any loss may take: each target's sequence, numbered in order within its
// micro-batch.
inline constexpr const char* kSequenceNumbers = "sequences";

// The sequences feed the graph's fp32 inputs that have a row for each target.
struct LossGraph {
  Graph graph;  // Its result kLoss is a sum.
  // Further results that are sums. The loss has each one's mean, times this weight.
  std::map<std::string, double> terms;
  int together = 1;  // See PackOptions.
  // If the sequences are the model's own samples, their temperature.
  std::optional<double> sampled_at;
};

struct LossInputs {
  Sequences sequences;
  // What this call adds to the divisor of kLoss, of each term, and of each metric.
  std::map<std::string, double> counts;
  // The sums that are known already. Any other is that of the graph's result of its name.
  std::map<std::string, double> sums;
};

}  // namespace treadle
