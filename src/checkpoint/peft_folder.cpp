#include "checkpoint/peft_folder.h"

#include <ATen/ops/constant_pad_nd.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <regex>
#include <set>

#include "checkpoint/checkpoint_layout.h"
#include "models/heads.h"
#include "models/lora.h"

namespace treadle {
namespace {

constexpr const char* kConfigName = "adapter_config.json";
constexpr const char* kTensorsName = "adapter_model.safetensors";
const std::string kPrefix = "base_model.model.", kHead = kPrefix + "lm_head.weight";
constexpr const char* kRows = ".token_adapter.trainable_tokens_delta";

bool is_tied(const ModelDefinition& model) { return head_parameter(model).name == model.embedding; }

// peft stores a tied embedding's copy a second time, as the head's.
void add_saved_tensors(std::vector<PendingTensor>& tensors, const ModelDefinition& model,
                       const PieceReader& read, bool with_tied_head) {
  for (const StoredTensor& stored : std::span(model.adapter_tensors).last(model.saved.size())) {
    tensors.push_back(
        {stored.name, at::kFloat, stored.shape, [&] { return assemble(stored, read); }});
    if (with_tied_head && is_tied(model) && stored.name == kPrefix + model.embedding)
      tensors.push_back({kHead, at::kFloat, stored.shape, tensors.back().make});
  }
}

// The value that most adapters have; the others go into a pattern.
template <typename T>
T commonest(const std::vector<Adapter>& adapters, T Adapter::*field) {
  std::map<T, int> counts;
  for (const Adapter& adapter : adapters) ++counts[adapter.*field];
  return std::ranges::max_element(counts, {}, &std::pair<const T, int>::second)->first;
}

// peft adapts an nn.Linear by its module's name, and anything else by its parameter's.
bool goes_by_parameter(const Module& module) {
  return module.kind == ModuleKind::experts || module.kind == ModuleKind::router;
}

std::string target_name(const Module& module) {
  return goes_by_parameter(module) ? module.weights[0] : module.name;
}

bool in_prediction_layer(const ModelDefinition& model, const Module& module) {
  constexpr const char* kLayers = "num_hidden_layers";
  return model.config.has(kLayers) && module.name.starts_with(fmt::format(
                                          "model.layers.{}.", model.config.dimension(kLayers, 1)));
}

// peft reads a bare "gate_proj", or one that transformers' model lacks, as an older layout of the
// experts, and shortens a long list of targets to such names. So names are whole in a short list,
// have two parts in a long one if that reaches no more, and leave the prediction layer out.
std::set<std::string> target_modules(const ModelDefinition& model) {
  constexpr size_t kLongList = 20;
  std::set<std::string> names;
  for (const Adapter& adapter : model.adapters) {
    if (!goes_by_parameter(adapter.module) && !in_prediction_layer(model, adapter.module))
      names.insert(adapter.module.name);
  }
  // A short name could also reach the layers of an encoder of images.
  if (names.size() < kLongList || model.is_multimodal) return names;
  const auto ending = [](const std::string& name) {
    return name.substr(name.rfind('.', name.rfind('.') - 1) + 1);
  };
  std::set<std::string> spared, shortened;
  for (const Module& module : model.modules) {
    if (!names.contains(module.name) && !in_prediction_layer(model, module))
      spared.insert(ending(module.name));
  }
  for (const std::string& name : names)
    shortened.insert(spared.contains(ending(name)) ? name : ending(name));
  return shortened;
}

// `adapters` are the model's, with the ranks and alphas that `tensors` have.
void write_files(const Path& folder, const ModelDefinition& model,
                 const std::vector<Adapter>& adapters, std::vector<PendingTensor> tensors,
                 const std::string& base_model) {
  using Json = nlohmann::json;
  const int64_t rank = commonest(adapters, &Adapter::rank);
  const double alpha = commonest(adapters, &Adapter::alpha);
  const auto number = [](double x) {
    return x == std::floor(x) ? Json(static_cast<int64_t>(x)) : Json(x);
  };
  Json config = {{"peft_type", "LORA"},
                 {"task_type", "CAUSAL_LM"},
                 {"base_model_name_or_path", base_model},
                 {"r", rank},
                 {"lora_alpha", number(alpha)},
                 {"lora_dropout", 0.0},
                 {"bias", "none"},
                 {"target_modules", target_modules(model)}};
  for (const Adapter& adapter : adapters) {
    const std::string name = target_name(adapter.module);
    if (goes_by_parameter(adapter.module) && !in_prediction_layer(model, adapter.module))
      config["target_parameters"].push_back(name);
    if (adapter.module.kind == ModuleKind::transposed) config["fan_in_fan_out"] = true;
    if (adapter.rank != rank) config["rank_pattern"][name] = adapter.rank;
    if (adapter.alpha != alpha) config["alpha_pattern"][name] = number(adapter.alpha);
  }
  std::set<std::string> whole;
  for (const auto& [stored, rows] : model.saved) {
    if (!rows.empty()) {
      config["trainable_token_indices"][parent_of(stored.name)] = rows;
      continue;
    }
    whole.insert(parent_of(stored.name));
    config["modules_to_save"] = whole;
    if (is_tied(model) && stored.name == model.embedding) config["ensure_weight_tying"] = true;
  }
  write_safetensors(folder / kTensorsName, std::move(tensors), {});
  write_file(folder / kConfigName,
             config.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

}  // namespace

PeftFolder::PeftFolder(const Path& folder)
    : folder_(folder),
      config_(Config::parse(read_file(folder / kConfigName), (folder / kConfigName).string())),
      files_(open_safetensors(folder / kTensorsName)) {
  config_.allow_only("peft_type", {R"("LORA")"});
  config_.allow_only("bias", {R"("none")"});
  // The other ways to start, such as PiSSA, also change the base weights.
  config_.allow_only("init_lora_weights", {"true", "false", R"("gaussian")", R"("eva")",
                                           R"("orthogonal")", R"("nora")"});
  for (const char* key : {"use_dora", "use_qalora", "lora_bias"})
    config_.allow_only(key, {"false"});
  for (const char* key : {"layer_replication", "alora_invocation_tokens", "arrow_config",
                          "kasa_config", "use_bdlora"}) {
    config_.allow_only(key, {"[]"});
  }
  // On a resized model, peft stores a saved module twice more: again, and as it was before.
  std::erase_if(files_.tensors, [](const auto& entry) {
    return entry.first.ends_with(".modules_to_save.weight") ||
           entry.first.ends_with(".original_module.weight");
  });
  if (config_.section("alpha_pattern").keys().empty()) return;
  const auto ordered = nlohmann::ordered_json::parse(read_file(folder / kConfigName));
  for (const auto& item : ordered.at("alpha_pattern").items())
    alpha_patterns_.push_back(item.key());
}

bool PeftFolder::reaches_layer(int64_t layer) const {
  const std::string part = fmt::format(".layers.{}.", layer);
  return std::ranges::any_of(files_.tensors, [&](const auto& entry) {
    return entry.first.find(part) != std::string::npos;
  });
}

double PeftFolder::alpha_of(const std::string& module) const {
  constexpr size_t kMaxPattern = 1000;
  const Config patterns = config_.section("alpha_pattern");
  for (const std::string& pattern : alpha_patterns_) {
    if (pattern.size() > kMaxPattern) config_.refuse("alpha_pattern", "a pattern is too long");
    try {
      if (std::regex_match(module, std::regex("(.*\\.)?(" + pattern + ")"))) {
        return patterns.positive(pattern);
      }
    } catch (const std::regex_error&) {
      patterns.refuse(pattern, "the key is not a regular expression");
    }
  }
  return config_.positive("lora_alpha", 8);
}

// An adapter may have been made on the text model alone, or under an older layout of its wrapper.
TensorFiles PeftFolder::files_for(const ModelDefinition& model) const {
  TensorFiles files = files_;
  for (const Module& module : model.modules) {
    for (const auto& [ours, theirs] : model.renamings) {
      if (theirs.empty() || !module.name.starts_with(ours)) continue;
      Module renamed = module;
      renamed.name = theirs + module.name.substr(ours.size());
      for (const char* ending : {"lora_A.weight", "lora_B.weight", "base_layer.lora_A.weight",
                                 "base_layer.lora_B.weight"}) {
        const std::string wanted = peft_prefix(module, false) + ending;
        if (files.tensors.contains(wanted)) continue;
        if (auto found = files.tensors.extract(peft_prefix(renamed, false) + ending))
          files.tensors[wanted] = found.mapped();
      }
    }
  }
  return files;
}

// A plain list is the embedding's, and a mapping has lists by the ends of modules' names.
std::vector<int32_t> PeftFolder::trained_rows(const std::string& module, int64_t vocab_size) const {
  const char* key = "trainable_token_indices";
  Shape ids;
  if (config_.has(key) && config_.json().at(key).is_object()) {
    for (const std::string& name : config_.section(key).keys()) {
      if (is_named(module, name)) ids = config_.section(key).integers(name);
    }
  } else {
    ids = config_.integers(key);
  }
  const std::set<int64_t> distinct(ids.begin(), ids.end());
  if (ids.empty() || distinct.size() < ids.size() || *distinct.begin() < 0 ||
      *distinct.rbegin() >= vocab_size)
    config_.refuse(
        key, fmt::format("it must list tokens under {} for {}, each once", vocab_size, module));
  return {ids.begin(), ids.end()};
}

std::vector<SavedTensor> PeftFolder::saved(const ModelDefinition& model) const {
  const auto holds = [&](const std::string& name) { return files_.tensors.contains(name); };
  const std::string embedding = kPrefix + model.embedding, &head = head_parameter(model).name;
  if (is_tied(model) && (holds(embedding) || holds(kHead)) &&
      !config_.flag("ensure_weight_tying", false) &&
      !(holds(embedding) && holds(kHead) &&
        files_.tensors.at(embedding).read().equal(files_.tensors.at(kHead).read()))) {
    throw InputError(
        "{} has trained the embedding and the head apart, which this model ties; merge it with "
        "peft and set tie_word_embeddings to false, or train it with ensure_weight_tying",
        folder_.string());
  }
  std::vector<SavedTensor> found;
  for (const StoredTensor& stored : model.tensors) {
    const ParameterSpec& parameter = model.parameter(stored.pieces[0].parameter);
    const std::string module = parent_of(stored.name);
    if (parameter.role == Role::buffer || parameter.shape.size() > 2) continue;
    const bool is_listed =
        std::ranges::any_of(config_.texts("modules_to_save"),
                            [&](const std::string& name) { return is_named(module, name); });
    if (is_listed && !holds(kPrefix + stored.name))
      config_.refuse("modules_to_save", "the adapter lacks " + stored.name);
    if (holds(kPrefix + stored.name)) {
      files_.find(kPrefix + stored.name, stored.shape, folder_);
      found.push_back({stored});
    } else if (holds(kPrefix + module + kRows) &&
               (parameter.name == model.embedding || parameter.name == head)) {
      found.push_back({stored, trained_rows(module, model.vocab_size)});
      files_.find(kPrefix + module + kRows, {std::ssize(found.back().rows), stored.shape[1]},
                  folder_);
    }
  }
  return found;
}

std::vector<Adapter> PeftFolder::adapters(const ModelDefinition& model) const {
  const TensorFiles files = files_for(model);
  std::vector<Adapter> found;
  std::set<std::string> placed;
  for (const auto& [stored, rows] : saved(model)) {
    placed.insert(kPrefix + (rows.empty() ? stored.name : parent_of(stored.name) + kRows));
    if (rows.empty() && stored.name == model.embedding) placed.insert(kHead);
  }
  for (const Module& module : model.modules) {
    const Shape& shape = model.parameter(module.weights[0]).shape;
    const int64_t experts = shape.size() == 3 ? shape[0] : 1;
    const int64_t out = model.outputs_of(module);
    for (bool inner : {true, false}) {
      const std::string prefix = peft_prefix(module, inner);
      const auto a = files.tensors.find(prefix + "lora_A.weight");
      const auto b = files.tensors.find(prefix + "lora_B.weight");
      if (a == files.tensors.end() || b == files.tensors.end()) continue;
      // The two matrices of a layer's experts can have one name, so the shapes decide.
      const int64_t rank = element_count(a->second.shape) / shape.back() / experts;
      if (rank == 0 || a->second.shape != Shape{experts * rank, shape.back()} ||
          b->second.shape != Shape{out, experts * rank}) {
        continue;
      }
      const double root = config_.flag("use_rslora", false) ? std::sqrt(rank) : 1;
      found.push_back({module, rank, alpha_of(target_name(module)) * root});
      placed.insert({a->first, b->first});
      break;
    }
  }
  for (const auto& [name, tensor] : files.tensors) {
    if (placed.contains(name)) continue;
    throw InputError(
        "{} holds {} of shape {}, which is not half of a LoRA pair on a linear layer or "
        "on the experts of this model",
        folder_.string(), name, to_string(tensor.shape));
  }
  if (found.empty()) throw InputError("{} holds no adapter", folder_.string());
  return found;
}

void PeftFolder::load(const ModelDefinition& model, std::span<const Slices> targets) const {
  const TensorFiles files = files_for(model);
  for (const StoredTensor& stored : model.adapter_tensors) {
    distribute(stored, files.find(stored.name, stored.shape, folder_), targets);
  }
}

PieceReader PeftFolder::reader(const ModelDefinition& model) const {
  return read_from_files(model.adapter_tensors, files_for(model));
}

void PeftFolder::write_exact(const Path& folder, const ModelDefinition& model,
                             const PieceReader& read) {
  std::vector<PendingTensor> tensors;
  tensors.reserve(model.adapter_tensors.size());
  for (const StoredTensor& stored :
       std::span(model.adapter_tensors).first(2 * model.adapters.size())) {
    tensors.push_back(
        {stored.name, at::kFloat, stored.shape, [&] { return assemble(stored, read); }});
  }
  add_saved_tensors(tensors, model, read, /*with_tied_head=*/false);
  write_files(folder, model, model.adapters, std::move(tensors), "");
}

void PeftFolder::write(const Path& folder, const ModelDefinition& model, const PieceReader& read,
                       const std::string& base_model) {
  const Adapter& widest = *std::ranges::max_element(model.adapters, {}, &Adapter::rank);
  std::vector<Adapter> alike;
  std::vector<PendingTensor> tensors;
  for (size_t i = 0; i < model.adapters.size(); ++i) {
    // a is [experts, rank, in] and b is [out, rank, experts].
    const Adapter& adapter = model.adapters[i];
    const StoredTensor &a = model.adapter_tensors[2 * i], &b = model.adapter_tensors[2 * i + 1];
    const auto padded = [&](const StoredTensor& stored, int64_t outer) {
      return at::constant_pad_nd(assemble(stored, read).view({outer, adapter.rank, -1}),
                                 {0, 0, 0, widest.rank - adapter.rank});
    };
    const int64_t experts = a.shape[0] / adapter.rank, rows = experts * widest.rank;
    const double scale = adapter.scale() / widest.scale();
    tensors.push_back(
        {a.name, at::kFloat, {rows, a.shape[1]}, [=, &a] { return padded(a, experts); }});
    tensors.push_back({b.name, at::kFloat, {b.shape[0], rows}, [=, &b] {
                         return padded(b, b.shape[0]).to(at::kFloat) * scale;
                       }});
    alike.push_back({adapter.module, widest.rank, widest.alpha});
  }
  add_saved_tensors(tensors, model, read, /*with_tied_head=*/true);
  write_files(folder, model, alike, std::move(tensors), base_model);
}

}  // namespace treadle
