#include "checkpoint/export.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

#include "backends/replace_rows.h"
#include "checkpoint/peft_folder.h"

namespace treadle {
namespace {

// transformers refuses 1 where it wants a float, and 1.0 where it wants an integer.
void spell_numbers(nlohmann::json& config) {
  static const std::regex real(
      "(.*_)?(eps|epsilon|dropout|pdrop|range|coef|factor|theta)|beta_(fast|slow)|mscale.*");
  static const std::regex whole("(n|num)_.*|.*_(size|dim|rank|embeddings|topk|id)");
  constexpr size_t kLongestKey = 64;
  constexpr double kLargest = 0x1p53;
  for (const auto& item : config.items()) {
    nlohmann::json& value = item.value();
    if (value.is_object() && (item.key().starts_with("rope_") ||
                              item.key().ends_with("_attention") || item.key() == "text_config"))
      spell_numbers(value);
    if (!value.is_number() || item.key().size() > kLongestKey) continue;
    const auto number = value.get<double>();
    if (std::regex_match(item.key(), real)) {
      value = number;
    } else if (number == std::floor(number) && std::abs(number) < kLargest &&
               std::regex_match(item.key(), whole)) {
      value = static_cast<int64_t>(number);
    }
  }
}

void restate_dtype(nlohmann::json& config, const std::string& dtype) {
  for (const char* key : {"dtype", "torch_dtype"}) {
    if (config.contains(key)) config[key] = dtype;
  }
}

void write_config(const Path& folder, const ModelDefinition& model, const std::string& dtype,
                  bool has_weights = true) {
  nlohmann::json config = model.config.json();
  if (!model.config.has("architectures")) config["architectures"] = {model.architecture};
  // These tell of the source's files.
  for (const char* key : {"_name_or_path", "auto_map", "transformers_weights"}) config.erase(key);
  if (has_weights) config.erase("quantization_config");
  spell_numbers(config);
  // transformers wants a type for each layer, also after their number was changed.
  nlohmann::json& text = model.is_multimodal ? config["text_config"] : config;
  text.erase("_name_or_path");
  if (const auto kinds = text.find("layer_types");
      kinds != text.end() && kinds->is_array() && !kinds->empty()) {
    kinds->get_ref<nlohmann::json::array_t&>().resize(model.num_layers, "full_attention");
  }
  if (const auto own = text.find("per_layer_config"); own != text.end() && own->is_object()) {
    std::erase_if(own->get_ref<nlohmann::json::object_t&>(), [&](const auto& entry) {
      return std::strtol(entry.first.c_str(), nullptr, 10) >= model.num_layers;
    });
  }
  if (!dtype.empty()) {
    if (!config.contains("torch_dtype")) config["dtype"] = dtype;
    restate_dtype(config, dtype);
    for (nlohmann::json& part : config) restate_dtype(part, dtype);
  }
  write_file(folder / "config.json", config.dump(2) + "\n");
}

// A piece is whole rows of one matrix, whose parameter has this shape.
Tensor merged(const Piece& piece, const Shape& shape, const Adapter& adapter,
              const PieceReader& read) {
  const int64_t in = shape.back(), rank = adapter.rank, first_row = piece.offset / in;
  const int64_t matrix = first_row / shape[shape.size() - 2];
  const Tensor a = read({lora_a_name(adapter.module.name), matrix * rank * in, rank * in});
  const Tensor b = read({lora_b_name(piece.parameter), first_row * rank, piece.count / in * rank});
  const Tensor product = b.to(at::kFloat).view({-1, rank}).mm(a.to(at::kFloat).view({rank, in}));
  return read(piece).to(at::kFloat) + product.view(-1) * adapter.scale();
}

// Reads a folder's parameters and adapters from their files.
class FolderReader {
 public:
  FolderReader(const ModelDefinition& model, PieceReader read_base, const Path& adapters)
      : read_base_(std::move(read_base)) {
    if (model.adapters.empty()) return;
    // A reader holds one tensor, so the adapters' two factors have one each.
    read_a_ = read_b_ = PeftFolder(adapters).reader(model);
    for (const ParameterSpec& p : model.parameters) {
      if (p.role == Role::adapter) is_a_[p.name] = !p.name.ends_with(lora_b_name(""));
    }
  }

  Tensor operator()(const Piece& piece) const {
    const auto factor = is_a_.find(piece.parameter);
    return (factor == is_a_.end() ? read_base_ : factor->second ? read_a_ : read_b_)(piece);
  }

 private:
  PieceReader read_base_, read_a_, read_b_;
  std::map<std::string, bool> is_a_;
};

PieceReader merging(const ModelDefinition& model, PieceReader read) {
  std::map<std::string, const Adapter*> adapted;
  std::map<std::string, const SavedTensor*> saved;
  for (const Adapter& adapter : model.adapters) {
    for (const std::string& weight : adapter.module.weights) adapted[weight] = &adapter;
  }
  for (const SavedTensor& each : model.saved) {
    for (const Piece& piece : each.stored.pieces) saved[piece.parameter] = &each;
  }
  return [=, &model, read = std::move(read)](const Piece& piece) {
    const std::string& name = piece.parameter;
    if (adapted.contains(name))
      return merged(piece, model.parameter(name).shape, *adapted.at(name), read);
    if (!saved.contains(name)) return read(piece);
    const auto& [stored, ids] = *saved.at(name);
    if (ids.empty()) return read({saved_name(name), piece.offset, piece.count});
    // A table is one piece.
    const Tensor table = read(piece).to(at::kFloat, false, /*copy=*/true).view(stored.shape);
    const Tensor rows = read({saved_name(name), 0, std::ssize(ids) * stored.shape[1]});
    replace_rows(ops::ReplaceRows(ids), table, rows.view({-1, stored.shape[1]}));
    return table.view(-1);
  };
}

}  // namespace

std::optional<at::ScalarType> SaveOptions::parsed_dtype() const {
  const std::optional<at::ScalarType> parsed = parse_config_dtype(dtype);
  if (!parsed && !dtype.empty()) {
    throw InputError("cannot save as {}; use float32, float16 or bfloat16", dtype);
  }
  return parsed;
}

PieceReader read_merged(const ModelSource& source) {
  const ModelDefinition& model = source.definition;
  return merging(model,
                 FolderReader(model, source.layout.reader(source.files), source.options.adapter));
}

void write_merged(const Path& folder, const ModelDefinition& model, CheckpointLayout layout,
                  const PieceReader& read, const SaveOptions& options) {
  std::set<std::string> changed;
  for (const Adapter& adapter : model.adapters)
    changed.insert(adapter.module.weights.begin(), adapter.module.weights.end());
  for (const SavedTensor& each : model.saved) {
    for (const Piece& piece : each.stored.pieces) changed.insert(piece.parameter);
  }
  if (!changed.empty()) layout.mark_trained(changed);
  write_model_tensors(folder,
                      layout.exported(merging(model, std::cref(read)), options.parsed_dtype()), {},
                      options.shard_bytes);
  write_config(folder, model, options.dtype);
}

void write_exact(const Path& folder, const ModelDefinition& model, const CheckpointLayout& layout,
                 const PieceReader& read, bool with_base) {
  const bool has_adapters = !model.adapters.empty(), has_weights = with_base || !has_adapters;
  if (has_adapters) PeftFolder::write_exact(folder / kAdapterFolder, model, read);
  if (has_weights) {
    Metadata metadata;
    const std::vector<PendingTensor> tensors = layout.exact(read, metadata);
    if (has_adapters) metadata[kAdapterFolder] = kAdapterFolder;
    write_model_tensors(folder, tensors, metadata, SaveOptions().shard_bytes,
                        has_adapters ? kBaseVariant : "");
  }
  write_config(folder, model, "", has_weights);
}

void export_model(const ModelSource& source, const Path& out, const SaveOptions& options) {
  const FolderReader read(source.definition, source.layout.reader(source.files),
                          source.options.adapter);
  write_merged(out, source.definition, source.layout, read, options);
}

void export_adapters(const Config& config, const Path& adapters, const Path& out) {
  LoadOptions options;
  options.adapter = adapters;
  const ModelDefinition model = define_tuned(config, options);
  PeftFolder::write(out, model, FolderReader(model, nullptr, adapters), "");
}

}  // namespace treadle
