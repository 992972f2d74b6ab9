// How a model's parameters lie in the checkpoint that it came from, so that it is saved the same
// way.
#pragma once

#include <optional>
#include <set>

#include "checkpoint/safetensors.h"
#include "distributed/slices.h"
#include "models/quantize.h"

namespace treadle {

// In a file's metadata, followed by a tensor's name: the dtype to export that tensor in.
inline const std::string kSourceDType = "source_dtype:";

// The same for a tensor whose export is rounded stochastically.
inline const std::string kStochastic = "stochastic:";

// A stored tensor's elements, collected from its pieces.
Tensor assemble(const StoredTensor& stored, const PieceReader& read);
// The reverse: fills each of `targets` from a file, which is not read if they keep none of it.
void distribute(const StoredTensor& stored, const FileTensor& tensor,
                std::span<const Slices> targets);
// Reads pieces from files, holding one tensor. Each must lie within a piece of one of `tensors`.
PieceReader read_from_files(const std::vector<StoredTensor>& tensors, const TensorFiles& files);

StoredFormats stored_formats(const ModelDefinition& model, const TensorFiles& files);

class CheckpointLayout {
 public:
  // For a model that came from no checkpoint: the family's names, in the config's dtype.
  explicit CheckpointLayout(const ModelDefinition& model);
  // Throws InputError, naming the tensor, unless the files hold every parameter in its shape.
  CheckpointLayout(const ModelDefinition& model, const TensorFiles& files, const Path& folder);

  void load(const TensorFiles& files, const Path& folder, std::span<const Slices> targets) const;
  // Gives the values that loading would, before any rounding to bf16.
  PieceReader reader(const TensorFiles& files) const;

  // Training has changed these parameters in fp32, perhaps by less than a narrower type resolves.
  // Rounding to the nearest would undo that, so `exported` rounds them stochastically.
  void mark_trained(const std::set<std::string>& parameters);
  // Of frozen parameters that the model holds less precisely than `files` do, saving takes the
  // files' values: `with_originals` gives those, and leaves all others to `read`.
  void keep_originals(const ModelDefinition& model, const TensorFiles& files);
  PieceReader with_originals(const PieceReader& read) const;

  // The tensors of the source, each in its dtype there, or in `dtype` if it had the model's main
  // one. `read` must outlive them.
  std::vector<PendingTensor> exported(const PieceReader& read,
                                      std::optional<at::ScalarType> dtype) const;
  // The same with no rounding. `metadata` receives the source's dtypes, for a later export.
  std::vector<PendingTensor> exact(const PieceReader& read, Metadata& metadata) const;

  // The dtype of the largest parameter in the source.
  at::ScalarType main_dtype() const;

 private:
  struct Entry {
    StoredTensor stored;
    at::ScalarType dtype = at::kFloat;
    at::ScalarType exact_dtype = at::kFloat;  // The file's own, if training leaves it alone.
    // A tensor that the model does not use stays in its file, and is copied on saving.
    std::optional<FileTensor> carried;
    // Whether an earlier entry holds the same elements, as the head of a tied model may.
    bool repeats = false;
    bool is_trained = false;

    PendingTensor pending(const PieceReader& read, at::ScalarType as) const;
  };

  // The same for two entries that hold the same elements.
  const std::string& first_name(const Entry& entry) const;
  bool is_quantized_on_loading(const Entry& entry, const FileTensor& tensor) const;

  std::vector<Entry> entries_;
  StoredFormats packed_;  // The model's parameters that are.
  std::set<std::string> originals_;
  PieceReader read_original_;
};

// "float32", "float16" or "bfloat16", as configs name them. Anything else gives none.
std::optional<at::ScalarType> parse_config_dtype(std::string_view name);

}  // namespace treadle
