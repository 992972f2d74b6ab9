// What a model is made from: a folder, and the options that choose its parts.
#pragma once

#include "checkpoint/checkpoint_layout.h"
#include "checkpoint/new_rows.h"
#include "models/lora.h"

namespace treadle {

// Names a folder in the metadata of weights that are incomplete without the adapters in it.
inline constexpr const char* kAdapterFolder = "adapter";

struct LoadOptions : ModelOptions {
  Device device = at::kCPU;      // See find_device.
  std::string kernels = "auto";  // See choose_backend.
  uint64_t seed = 0;             // For whatever starts at random.
  // New adapters, or those of a peft folder. If both are given, they must agree.
  std::optional<LoraOptions> lora;
  Path adapter;
  NewRows new_rows;
  std::vector<int32_t> trained_tokens;  // Whose rows train also beside adapters.

  Parallel parallel;
  World world;
};

// The definition that a model with these options would have. Without its `files`, the config must
// tell which weights they hold packed.
ModelDefinition define_tuned(const Config& config, const LoadOptions& options,
                             const TensorFiles* files = nullptr);

// A Hugging Face folder, checked against a config. No tensor has been read.
struct ModelSource {
  ModelSource(const Path& folder, const Config& config, const LoadOptions& given);

  TensorFiles files;
  LoadOptions options;  // With the folder's own adapters, if it has any.
  ModelDefinition definition;
  CheckpointLayout layout;
};

}  // namespace treadle
