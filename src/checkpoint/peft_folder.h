// Adapters as peft stores them: adapter_config.json and adapter_model.safetensors.
#pragma once

#include "checkpoint/checkpoint_layout.h"

namespace treadle {

class PeftFolder {
 public:
  // Throws InputError, naming the key, unless it is a LoRA adapter.
  explicit PeftFolder(const Path& folder);

  bool reaches_layer(int64_t layer) const;
  // These throw InputError, naming the tensor, if one has no place in the model.
  std::vector<SavedTensor> saved(const ModelDefinition& model) const;
  std::vector<Adapter> adapters(const ModelDefinition& model) const;
  // Reads the factors into the parameters of a model that has those adapters.
  void load(const ModelDefinition& model, std::span<const Slices> targets) const;
  PieceReader reader(const ModelDefinition& model) const;

  // `base_model` is the hub id or folder that peft's loaders fetch the base from. vLLM and
  // llama.cpp read one rank and one alpha, so other alphas are folded into the factors, and lower
  // ranks are padded with zeros.
  static void write(const Path& folder, const ModelDefinition& model, const PieceReader& read,
                    const std::string& base_model);
  // The factors as they are, with peft's patterns for ranks and alphas.
  static void write_exact(const Path& folder, const ModelDefinition& model,
                          const PieceReader& read);

 private:
  TensorFiles files_for(const ModelDefinition& model) const;
  std::vector<int32_t> trained_rows(const std::string& module, int64_t vocab_size) const;
  double alpha_of(const std::string& module) const;

  Path folder_;
  Config config_;
  TensorFiles files_;
  std::vector<std::string> alpha_patterns_;  // In the file's order: the first match counts.
};

}  // namespace treadle
