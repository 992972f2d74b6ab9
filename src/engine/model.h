// A model's definition together with one rank's weights.
#pragma once

#include <atomic>
#include <memory>
#include <set>

#include "checkpoint/export.h"
#include "runtime/runner.h"

namespace treadle {

class KeptActivations;

// Something that stays with a model between its methods, and holds memory that they may need.
struct Resident {
  virtual ~Resident() = default;
  virtual void release() = 0;
};

// One method at a time may use a model; only `cancel` is for other threads.
//
// On several ranks, each of them calls every method, with the same arguments, and gets the whole
// result. Files are written by rank 0, and are the same under every layout.
class Model {
 public:
  // Reads a Hugging Face folder, whose config.json `config` may replace.
  static std::shared_ptr<Model> load(const Path& folder, const LoadOptions& options = {});
  static std::shared_ptr<Model> load(const Path& folder, const Config& config,
                                     const LoadOptions& options = {});
  // Starts the weights as transformers would, from our own random numbers.
  static std::shared_ptr<Model> random(const Config& config, const LoadOptions& options = {});

  // Writes config.json and safetensors, with the tensor names of the source and any adapters
  // merged in.
  void save(const Path& folder, const SaveOptions& options = {}) const;
  // Writes the adapters as a peft folder; `base_model` tells peft where the rest is.
  void save_adapters(const Path& folder, const std::string& base_model = "") const;
  // Writes the weights without rounding or merging, and the adapters in adapter/. Loaded again,
  // they are this model, and export as it would. Adapters may do without their base.
  void save_exact(const Path& folder, bool with_base = true) const;
  // Reads what save_exact wrote into this model's weights and masters.
  void load_exact(const Path& folder);
  // Reads this rank's part of another model's head, which a DistillLoss computes with.
  void load_teacher_head(const ModelSource& teacher);

  const ModelDefinition& definition() const { return definition_; }
  const RankPlacement& placement() const { return placement_; }
  const Backend& backend() const { return *backend_; }
  Device device() const { return backend_->device(); }
  RunContext run_context() const {
    return {&placement_, backend_, &weights_, &cancel, [this] { require_whole(); }};
  }

  // What the graph computes with: this rank's parts, or under FSDP its shares of the matrices.
  const TensorMap& weights() const { return weights_; }
  // What sampling computes with: the parts in any case, with the rows that adapters hold put in.
  TensorMap sampling_weights() const;
  // Whether some of those are copies, which do not follow an update.
  bool samples_from_copies() const;
  // Its shares of those, flat.
  const TensorMap& shares() const { return shares_; }
  // The same, but after keep_masters a trained bf16 weight has an fp32 one of its own.
  const TensorMap& masters() const { return masters_; }
  void keep_masters();
  // Where new values for a parameter go.
  const std::vector<Slices>& slices() const { return slices_; }

  // The number of optimizer updates behind the weights.
  int64_t version = 0;
  // Grows with every change to them.
  int64_t revision = 0;
  // While weights are being replaced: the buckets that have not yet come.
  std::optional<std::set<int64_t>> missing_buckets;
  // Where sampling keeps its activations, as long as a trainer wants them.
  std::weak_ptr<KeptActivations> kept;
  // Its last sampler; see Sampler::of.
  std::shared_ptr<Resident> sampler;
  // While it is set, methods throw Cancelled.
  std::atomic<bool> cancel = false;

  // Before activations take its place.
  void release_cache() const {
    if (sampler) sampler->release();
  }
  // Throws InputError while weights are being replaced.
  void require_whole() const;
  // Throws InputError, naming `what`, unless every id is in the vocabulary.
  void check_ids(std::span<const int32_t> ids, std::string_view what) const;
  // Throws InputError unless the model can take each one's ids, labels and length.
  void check(std::span<const Sequence> sequences) const;
  // Throws InputError if the model has too few positions for `length` tokens.
  void check_length(int64_t length, std::string_view what) const;

 private:
  Model(ModelDefinition definition, CheckpointLayout layout, const LoadOptions& options);
  // Gives the adapters their first values, and unless the others are stored, those too.
  void start(const LoadOptions& options, const PieceReader& read_stored);
  void collect_masters(const std::function<void(const PieceReader&)>& work) const;
  CheckpointLayout current_layout() const;

  ModelDefinition definition_;
  CheckpointLayout layout_;
  RankPlacement placement_;
  const Backend* backend_;
  std::shared_ptr<Arena> arena_ =
      Arena::shared(device());  // Keeps its pages from one method to the next.
  TensorMap weights_;
  TensorMap shares_;
  TensorMap masters_;
  std::vector<Slices> slices_;  // Of the weights, and then of the masters that are no view of one.
};

// Zeros in these shapes, side by side in one buffer.
TensorMap allocate_flat(const std::vector<std::pair<std::string, Shape>>& shapes, DType dtype,
                        Device device);

}  // namespace treadle
