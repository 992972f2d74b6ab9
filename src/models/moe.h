// A layer of routed experts.
#pragma once

#include "models/decoder.h"
#include "ops/experts.h"

namespace treadle {

struct MoeOptions {
  int64_t experts = 0;
  int64_t per_token = 0;
  int64_t width = 0;
  // Sigmoid routing has a correction bias, which steers the choice and not the weights.
  ops::Scoring scoring = ops::Scoring::softmax;
  bool normalized = false;
  double scale = 1;
  int64_t groups = 1;
  int64_t top_groups = 1;
};

struct MoeKeys {
  const char* experts = "num_experts";
  const char* per_token = "num_experts_per_tok";
  const char* width = "moe_intermediate_size";
  const char* normalized = "norm_topk_prob";  // Null where the family gives no choice.
};

MoeOptions read_moe_options(const Config& config, const MoeKeys& keys, const MoeOptions& defaults);
// The same for DeepSeek-V3's router.
MoeOptions read_sigmoid_routing(const Config& config, const MoeOptions& defaults);

// The experts that each token goes to, and their weights.
struct Routing {
  Value chosen, weights;
};
// Declares the router `name`.
Routing route(ModelBuilder& b, const std::string& name, Value x, const MoeOptions& options,
              bool has_bias = false);

// Takes rows that are sorted by expert, with the offsets of the experts' runs.
using Experts = std::function<Value(Value rows, Value offsets)>;
// Returns each token's weighted sum of its experts' results.
Value run_experts(ModelBuilder& b, Value x, const Routing& routing, const MoeOptions& options,
                  const Experts& experts);

// How a new checkpoint holds the experts' matrices. Either way is read.
enum class ExpertTensors { one_each, fused };
// Declares the module `name`, whose experts are gated MLPs.
Experts gated_experts(Decoder& decoder, const std::string& name, const MoeOptions& options,
                      ExpertTensors tensors = ExpertTensors::one_each);

// All of that, with the modules `<name>.gate` and `<name>.experts`.
Value routed_experts(Decoder& decoder, const std::string& name, Value x, const MoeOptions& options);
// That, plus the MLP `<name>.shared_experts` if the config asks for one.
Value routed_and_shared_experts(Decoder& decoder, const std::string& name, Value x,
                                const MoeOptions& options);

}  // namespace treadle
