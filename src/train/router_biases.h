// The routers' correction biases, which a rule of their own moves after each step.
#pragma once

#include "engine/model.h"

namespace treadle {

class RouterBiases {
 public:
  // Takes the experts' counts from a micro-batch's results.
  void record(const ModelDefinition& model, const TensorMap& results);
  // Moves each bias by the rate, up for an expert that got fewer tokens than the mean on all ranks.
  void update(const Model& model) const;

 private:
  TensorMap counts_;
};

}  // namespace treadle
