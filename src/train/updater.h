// Runs a program's Update: the collectives around the optimizer.
#pragma once

#include "compiler/compile.h"
#include "train/optimizer.h"

namespace treadle {

class Updater {
 public:
  Updater(const Program& program, const Model& model, const Optimizer& optimizer);

  // Takes note of one of the last micro-batch's additions to a gradient, and sends off the buckets
  // that are then complete.
  void on_last_gradient(const std::string& parameter);
  // Leaves the sums over all ranks in the gradients' shares.
  void finish_gradients();
  // Forgets a step that has failed.
  void reset() { step_.reset(); }

  void gather_weights() const { gather_weights_.run(no_feed_); }

 private:
  struct Step {
    Frame frame;
    std::map<std::string, int> additions_left;
    size_t next_read = 0;
  };

  Step& step();

  Feed no_feed_;
  Executor scatter_gradients_, sum_over_tp_, sum_over_stages_, gather_weights_;
  std::map<std::string, int> additions_;
  std::optional<Step> step_;
};

}  // namespace treadle
