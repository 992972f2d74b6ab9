// Low-rank adapters, as an edit of a model's graph.
#pragma once

#include "models/saved_tensors.h"

namespace treadle {

struct LoraOptions {
  int64_t rank = 8;
  std::optional<double> alpha;  // By default twice the rank.
  // Ends of module names, as in peft. Without any: every linear layer and expert that would be
  // trained, but no router.
  std::vector<std::string> targets;
  std::vector<std::string> modules_to_save;  // These train whole, and take no adapter.
};

// Throws InputError on a target that names no module.
std::vector<Adapter> choose_adapters(const ModelDefinition& model, const LoraOptions& options);

// Freezes the model and adds the adapters, which start as no change.
//
//   y = linear(x, w)   =>   y = add(linear(x, w), linear(scale(linear(x, a)), b))
//
// An op that uses a matrix in any other way gets w + scale * b * a in its place. Their checkpoint
// tensors have the names and shapes that peft gives them.
void add_adapters(ModelDefinition& model, std::vector<Adapter> adapters,
                  std::vector<SavedTensor> saved = {});

// The parameters of the adapter on `module`, whose weights share the first factor.
inline std::string lora_a_name(const std::string& module) { return module + ".lora_A"; }
inline std::string lora_b_name(const std::string& weight) { return weight + ".lora_B"; }

// What comes before "lora_A.weight" in peft's name. Of two adapters on a layer's experts, the one
// on gate_up_proj is `inner`.
std::string peft_prefix(const Module& module, bool inner);

}  // namespace treadle
