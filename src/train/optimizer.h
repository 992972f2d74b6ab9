// AdamW on fp32 master weights, as torch computes it.
#pragma once

#include "engine/model.h"

namespace treadle {

struct OptimizerOptions {
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decay_vectors = true;  // Whether norm weights and biases decay too.
  double max_grad_norm = 1;   // 0 turns clipping off.
};

// A rank has the gradients of what it holds, and updates its replica's share of each.
class Optimizer {
 public:
  Optimizer(std::shared_ptr<Model> model, const OptimizerOptions& options);

  // The sums that backward passes add to, for the trainable parameters alone.
  const TensorMap& gradients() const { return gradients_; }
  // Where their sums over the ranks are left.
  const TensorMap& gradient_shares() const { return shares_; }
  void zero_gradients() const;

  // Over all ranks, once the shares are summed.
  double gradient_norm() const;
  // Updates the shares of the weights from the gradients times `scale`, whose norm is `norm`, and
  // zeroes the gradients.
  void step(double lr, double scale, double norm);

  // The moments go by the names and shapes of the checkpoint's tensors.
  void save(const Path& file) const;
  void load(const Path& file);

  // The model's stored tensors that are trained.
  std::vector<const StoredTensor*> trained_tensors() const;
  // Of this rank's moments and separate masters.
  int64_t state_bytes() const { return state_bytes_; }

 private:
  std::shared_ptr<Model> model_;
  OptimizerOptions options_;
  std::vector<const ParameterSpec*> trained_;  // Those that this rank holds.
  int64_t state_bytes_ = 0;
  int64_t updates_ = 0;
  TensorMap gradients_;
  TensorMap shares_;
  TensorMap exp_avg_;
  TensorMap exp_avg_sq_;
};

}  // namespace treadle
