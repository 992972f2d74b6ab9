// Writes Hugging Face folders, one tensor at a time.
#pragma once

#include "checkpoint/model_source.h"

namespace treadle {

struct SaveOptions {
  std::string dtype;  // "float32", "float16" or "bfloat16"; empty keeps the source's.
  int64_t shard_bytes = 5'000'000'000;

  // Throws InputError on any other name.
  std::optional<at::ScalarType> parsed_dtype() const;
};

// config.json and safetensors, with the tensor names of the source and any adapters merged in.
void write_merged(const Path& folder, const ModelDefinition& model, CheckpointLayout layout,
                  const PieceReader& read, const SaveOptions& options);
// The weights without rounding or merging, and the adapters in adapter/. Those stand alone unless
// it is `with_base`.
void write_exact(const Path& folder, const ModelDefinition& model, const CheckpointLayout& layout,
                 const PieceReader& read, bool with_base);

// Its parameters with any adapters merged in, for as long as it lives.
PieceReader read_merged(const ModelSource& source);
// What a model loaded from there would save, from file to file.
void export_model(const ModelSource& source, const Path& out, const SaveOptions& options = {});
void export_adapters(const Config& config, const Path& adapters, const Path& out);

}  // namespace treadle
