// Small, awkwardly sized uses of every op, for checking kernels and backward rules.
#pragma once

#include "runtime/executor.h"

namespace treadle {

struct OpSample {
  std::string label;
  std::shared_ptr<const Op> op;
  std::vector<Tensor> inputs;
  // The inputs that have a gradient, which reaches them through the first output.
  std::vector<size_t> varying;
  AttentionLayout layout;
  size_t outputs = SIZE_MAX;  // How many of the op's are wanted.

  // Runs the op, and its backward rule if it has one, with a gradient that depends on the output's
  // shape alone. The results are "output.<i>", "dy" and "gradient.<input>", on the host.
  TensorMap run(const Backend& backend, bool with_backward = true) const;
  // The names of the ops that this runs.
  std::set<std::string> op_names() const;
};

// Activations and matrices have the type `dtype`, and other floating inputs its wide one.
std::vector<OpSample> op_samples(DType dtype, uint64_t seed);
// Those, and others in the widths of real models and in a step of decoding, since a GPU's kernels
// take different ways for these.
std::vector<OpSample> device_op_samples(DType dtype, uint64_t seed);

}  // namespace treadle
