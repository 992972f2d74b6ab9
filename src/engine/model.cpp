#include "engine/model.h"

#include <ATen/CPUGeneratorImpl.h>

#include <random>

#include "backends/packed.h"
#include "backends/replace_rows.h"
#include "base/round_up.h"
#include "checkpoint/peft_folder.h"
#include "models/heads.h"
#include "objectives/distill.h"
#include "selftest/bf16_check.h"

namespace treadle {
namespace {

// Each matrix has random numbers of its own, so that it can be drawn without the others.
Tensor first_values(const ParameterSpec& parameter, const Piece& piece, uint64_t seed) {
  const std::string key = fmt::format("{} {} {}", seed, piece.parameter, piece.offset);
  uint32_t mixed = 0;
  std::seed_seq(key.begin(), key.end()).generate(&mixed, &mixed + 1);
  const Init& init = parameter.init;
  Tensor values = at::empty({piece.count})
                      .normal_(init.mean, init.stddev, at::detail::createCPUGenerator(mixed));
  if (init.zero_row >= 0) values.view(parameter.shape)[init.zero_row].zero_();
  return values;
}

// The CPU's own kernels take fp32 activations, whatever the matrices are stored in.
LoadOptions for_kernels(LoadOptions options) {
  const bool on_device = device_kernel_set(options.kernels, options.device).has_value();
  options.activation_dtype = on_device ? options.matrix_dtype : DType::f32;
  if (!on_device) options.kernels = cpu_kernel_set(options.kernels, options.matrix_dtype);
  options.products_read_packed = !on_device && options.kernels != "reference";
  return options;
}

}  // namespace

TensorMap allocate_flat(const std::vector<std::pair<std::string, Shape>>& shapes, DType dtype,
                        Device device) {
  constexpr int64_t kAlignment = 32;
  std::vector<int64_t> offsets = {0};
  for (const auto& [name, shape] : shapes) {
    offsets.push_back(round_up(offsets.back() + element_count(shape), kAlignment));
  }
  const Tensor buffer = allocate_zeros({offsets.back()}, scalar_type(dtype), device);
  TensorMap tensors;
  for (size_t i = 0; i < shapes.size(); ++i) {
    const auto& [name, shape] = shapes[i];
    tensors[name] = buffer.narrow(0, offsets[i], element_count(shape)).view(shape);
  }
  return tensors;
}

Model::Model(ModelDefinition definition, CheckpointLayout layout, const LoadOptions& options)
    : definition_(std::move(definition)),
      layout_(std::move(layout)),
      placement_(Partition(definition_, options.parallel), options.world),
      backend_(&choose_backend(options.kernels, options.device, options.activation_dtype)) {
  std::map<DType, std::vector<std::pair<std::string, Shape>>> parts;
  double bytes = 0;
  for (const ParameterSpec& p : definition_.parameters) {
    if (!placement_.partition.holds(p.name, placement_.rank)) continue;
    const Type type = placement_.partition.held_type(p, placement_.rank);
    bytes += static_cast<double>(byte_size(type.dtype(), element_count(type.shape({}))));
    parts[type.dtype()].emplace_back(p.name, tensor_shape(type));
  }
  require_memory(bytes,
                 fmt::format("{}the model's {} parameters",
                             placement_.everyone.size() > 1 ? "one rank's part of " : "",
                             definition_.num_parameters()),
                 device());
  for (const auto& [dtype, shapes] : parts) weights_.merge(allocate_flat(shapes, dtype, device()));
  masters_ = shares_ = shares_of(definition_, placement_, weights_);
  slices_.emplace_back(definition_, placement_, Extent::held, weights_);
}

std::shared_ptr<Model> Model::load(const Path& folder, const LoadOptions& options) {
  return load(folder, Config::parse(read_file(folder / "config.json")), options);
}

std::shared_ptr<Model> Model::load(const Path& folder, const Config& config,
                                   const LoadOptions& options) {
  ModelSource source(folder, config, for_kernels(options));
  std::shared_ptr<Model> model(
      new Model(std::move(source.definition), std::move(source.layout), source.options));
  model->layout_.load(source.files, folder, model->slices());
  model->start(source.options, model->layout_.reader(source.files));
  return model;
}

std::shared_ptr<Model> Model::random(const Config& config, const LoadOptions& given) {
  const LoadOptions options = for_kernels(given);
  const TensorFiles none;
  ModelDefinition definition = define_tuned(config, options, &none);
  CheckpointLayout layout(definition);
  std::shared_ptr<Model> model(new Model(std::move(definition), std::move(layout), options));
  model->start(options, nullptr);
  return model;
}

void Model::start(const LoadOptions& options, const PieceReader& read_stored) {
  const Slices& parts = slices_[0];
  for (const ParameterSpec& parameter : definition_.parameters) {
    if ((read_stored && parameter.role != Role::adapter) ||
        parameter.name.ends_with(saved_name("")))
      continue;
    const Shape& shape = parameter.shape;
    const int64_t matrices = shape.size() == 3 ? shape[0] : 1;
    const int64_t count = element_count(shape) / matrices;
    for (int64_t index = 0; index < matrices; ++index) {
      const Piece piece{parameter.name, index * count, count};
      if (parts.touches(piece)) parts.write(piece, first_values(parameter, piece, options.seed));
    }
  }
  if (!options.adapter.empty()) return PeftFolder(options.adapter).load(definition_, slices());
  for (const auto& [stored, rows] : definition_.saved) {
    for (const Piece& piece : stored.pieces) {
      Tensor values =
          read_stored ? read_stored(piece)
                      : first_values(definition_.parameter(piece.parameter), piece, options.seed);
      if (!rows.empty())
        values = values.view(stored.shape).index_select(0, to_tensor(rows)).view(-1);
      const Piece own{saved_name(piece.parameter), piece.offset, values.numel()};
      if (parts.touches(own)) parts.write(own, values);
    }
  }
}

bool Model::samples_from_copies() const {
  return placement_.partition.uses_fsdp() || definition_.has_saved_rows();
}

TensorMap Model::sampling_weights() const {
  const Partition& partition = placement_.partition;
  TensorMap parts = weights_;
  for (const ParameterSpec& p : definition_.parameters) {
    if (!parts.contains(p.name) || !partition.holds_only_share(p)) continue;
    const Tensor& share = weights_.at(p.name);
    const Ranks replicas = placement_.group(p.shard_spec.replicas());
    const Tensor all =
        arena_->allocate({std::ssize(replicas) * share.numel()}, share.scalar_type());
    placement_.world.all_gather(replicas, all, share).wait("gathering the weights");
    const Shape shape = partition.part(p, placement_.rank).shape();
    parts[p.name] = run_of(all, 0, element_count(shape))
                        .view(tensor_shape({dtype_of(all), {shape.begin(), shape.end()}}));
  }
  for (const auto& [stored, rows] : definition_.saved) {
    const std::string& name = stored.pieces[0].parameter;
    if (rows.empty() || !parts.contains(name)) continue;
    Tensor& table = parts.at(name);
    table = arena_->allocate(table.sizes().vec(), table.scalar_type()).copy_(table);
    const Interval own =
        even_share(stored.shape[0], partition.mesh().tp, placement_.index(Axis::tp));
    replace_rows(ops::ReplaceRows(rows).within(own), table, parts.at(saved_name(name)));
  }
  return parts;
}

void Model::keep_masters() {
  std::vector<std::pair<std::string, Shape>> lacking;
  for (const ParameterSpec& p : definition_.parameters) {
    const auto share = masters_.find(p.name);
    if (p.is_trainable() && share != masters_.end() && share->second.scalar_type() != at::kFloat) {
      lacking.emplace_back(p.name, Shape{share->second.numel()});
    }
  }
  if (lacking.empty()) return;
  const TensorMap own = allocate_flat(lacking, DType::f32, device());
  for (const auto& [name, master] : own) masters_[name] = master.copy_(masters_.at(name));
  slices_.emplace_back(definition_, placement_, Extent::share, own);
}

void Model::collect_masters(const std::function<void(const PieceReader&)>& work) const {
  require_whole();
  collect(definition_, placement_, {&masters_},
          [&](const auto& readers) { work(layout_.with_originals(readers[0])); });
}

// Where the graph computes with bf16 weights, those are the model: its masters to the nearest.
CheckpointLayout Model::current_layout() const {
  CheckpointLayout layout = layout_;
  if (version == 0) return layout;
  std::set<std::string> trained;
  for (const ParameterSpec& p : definition_.parameters) {
    if (p.role == Role::trained && p.dtype == DType::f32) trained.insert(p.name);
  }
  layout.mark_trained(trained);
  return layout;
}

void Model::save(const Path& folder, const SaveOptions& options) const {
  options.parsed_dtype();  // Every rank refuses a wrong one.
  collect_masters([&](const PieceReader& read) {
    write_merged(folder, definition_, current_layout(), read, options);
  });
}

void Model::save_adapters(const Path& folder, const std::string& base_model) const {
  if (definition_.adapters.empty()) throw InputError("the model has no adapter to save");
  collect_masters(
      [&](const PieceReader& read) { PeftFolder::write(folder, definition_, read, base_model); });
}

void Model::save_exact(const Path& folder, bool with_base) const {
  collect_masters([&](const PieceReader& read) {
    write_exact(folder, definition_, current_layout(), read, with_base);
  });
}

void Model::load_exact(const Path& folder) {
  ++revision;
  // Packed weights are frozen, and the folder has at most their values.
  if (definition_.adapters.empty() ||
      (has_model_tensors(folder) && !definition_.has_packed_weights())) {
    const TensorFiles files = open_model_tensors(folder);
    layout_.load(files, folder, slices());
    layout_.keep_originals(definition_, files);
  }
  if (!definition_.adapters.empty())
    PeftFolder(folder / kAdapterFolder).load(definition_, slices());
}

void Model::load_teacher_head(const ModelSource& teacher) {
  const ParameterSpec& stored = head_parameter(teacher.definition);
  if (stored.shape[0] != definition_.vocab_size) {
    throw InputError("the teacher has a vocabulary of {} tokens, and the student one of {}",
                     stored.shape[0], definition_.vocab_size);
  }
  const ParameterSpec head = teacher_head_spec(definition_, stored.shape[1]);
  if (placement_.partition.stages_of(placement_.rank).back() + 1 <
      placement_.partition.layout().stages) {
    return;
  }
  const Interval rows = even_share(head.shape[0], placement_.mesh().tp, placement_.index(Axis::tp));
  const Tensor all = read_merged(teacher)({stored.name, 0, element_count(head.shape)});
  weights_[head.name] =
      allocate_zeros({rows.size(), head.shape[1]}, scalar_type(head.dtype), device())
          .copy_(all.view(head.shape).narrow(0, rows.begin, rows.size()));
}

void Model::require_whole() const {
  if (missing_buckets)
    throw InputError("the weights are being replaced; call commit_weights first");
}

void Model::check_ids(std::span<const int32_t> ids, std::string_view what) const {
  for (int32_t id : ids) {
    if (id < 0 || id >= definition_.vocab_size) {
      throw InputError("{} holds the token id {}, but the model's vocabulary runs from 0 to {}",
                       what, id, definition_.vocab_size - 1);
    }
  }
}

void Model::check(std::span<const Sequence> sequences) const {
  for (const Sequence& sequence : sequences) {
    check_ids(sequence.ids, sequence.name);
    check_length(std::ssize(sequence.ids), sequence.name);
    Tokens labels = sequence.labels;
    std::erase(labels, kMasked);
    check_ids(labels, "a label of " + sequence.name);
  }
}

void Model::check_length(int64_t length, std::string_view what) const {
  if (definition_.position_limit && length > *definition_.position_limit) {
    throw InputError("{} needs {} positions, but the model has {}", what, length,
                     *definition_.position_limit);
  }
}

}  // namespace treadle
