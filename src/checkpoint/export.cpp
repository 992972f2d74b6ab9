#include "checkpoint/export.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>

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

void write_config(const Path& folder, const ModelDefinition& model, const std::string& dtype) {
  nlohmann::json config = model.config.json();
  if (!model.config.has("architectures")) config["architectures"] = {model.architecture};
  // These tell of the source's files.
  for (const char* key : {"quantization_config", "auto_map", "transformers_weights"})
    config.erase(key);
  spell_numbers(config);
  // transformers wants a type for each layer, also after their number was changed.
  nlohmann::json& text = model.is_multimodal ? config["text_config"] : config;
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
  explicit FolderReader(const ModelSource& source)
      : read_base_(source.layout.reader(source.files)) {
    const ModelDefinition& model = source.definition;
    if (model.adapters.empty()) return;
    // A reader holds one tensor, so the adapters' two factors have one each.
    read_a_ = read_b_ = PeftFolder(source.options.adapter).reader(model);
    for (const Adapter& adapter : model.adapters) {
      is_a_[lora_a_name(adapter.module.name)] = true;
      for (const std::string& weight : adapter.module.weights) is_a_[lora_b_name(weight)] = false;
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

ModelSource open_folder(const Path& folder) {
  return {folder, Config::parse(read_file(folder / "config.json")), {}};
}

}  // namespace

std::optional<at::ScalarType> SaveOptions::parsed_dtype() const {
  const std::optional<at::ScalarType> parsed = parse_config_dtype(dtype);
  if (!parsed && !dtype.empty()) {
    throw InputError("cannot save as {}; use float32, float16 or bfloat16", dtype);
  }
  return parsed;
}

void write_merged(const Path& folder, const ModelDefinition& model, CheckpointLayout layout,
                  const PieceReader& read, const SaveOptions& options) {
  std::map<std::string, std::pair<const Adapter*, Shape>> adapted;
  std::set<std::string> changed;
  for (const Adapter& adapter : model.adapters) {
    for (const std::string& weight : adapter.module.weights) {
      adapted[weight] = {&adapter, model.parameter(weight).shape};
      changed.insert(weight);
    }
  }
  if (!changed.empty()) layout.mark_trained(changed);
  const PieceReader read_merged = [&](const Piece& piece) {
    const auto found = adapted.find(piece.parameter);
    if (found == adapted.end()) return read(piece);
    return merged(piece, found->second.second, *found->second.first, read);
  };
  write_model_tensors(folder, layout.exported(read_merged, options.parsed_dtype()), {},
                      options.shard_bytes);
  write_config(folder, model, options.dtype);
}

void write_exact(const Path& folder, const ModelDefinition& model, const CheckpointLayout& layout,
                 const PieceReader& read) {
  Metadata metadata;
  const std::vector<PendingTensor> tensors = layout.exact(read, metadata);
  if (!model.adapters.empty()) {
    metadata[kAdapterFolder] = kAdapterFolder;
    PeftFolder::write_exact(folder / kAdapterFolder, model, read);
  }
  write_model_tensors(folder, tensors, metadata, SaveOptions().shard_bytes,
                      model.adapters.empty() ? "" : kBaseVariant);
  write_config(folder, model, "");
}

void export_checkpoint(const Path& folder, const Path& out, const SaveOptions& options) {
  const ModelSource source = open_folder(folder);
  write_merged(out, source.definition, source.layout, FolderReader(source), options);
}

void export_adapters(const Path& folder, const Path& out, const std::string& base_model) {
  const ModelSource source = open_folder(folder);
  if (source.definition.adapters.empty()) throw InputError("{} has no adapter", folder.string());
  PeftFolder::write(out, source.definition, FolderReader(source), base_model);
}

}  // namespace treadle
