#include "checkpoint/model_source.h"

#include "checkpoint/peft_folder.h"
#include "checkpoint/quantized.h"

namespace treadle {
namespace {

void require_agreement(const std::vector<Adapter>& stored, const std::vector<Adapter>& asked,
                       const LoraOptions& lora, const Path& folder) {
  const bool same_sizes = std::ranges::all_of(stored, [&](const Adapter& adapter) {
    return adapter.rank == asked[0].rank && (!lora.alpha || adapter.alpha == asked[0].alpha);
  });
  const auto name = [](const Adapter& adapter) { return adapter.module.name; };
  if (same_sizes && (lora.targets.empty() || std::ranges::equal(stored, asked, {}, name, name))) {
    return;
  }
  throw InputError(
      "model.lora differs from the adapter in {}, which has rank {}, alpha {:g} and {} "
      "modules; make them agree, or remove model.lora",
      folder.string(), stored[0].rank, stored[0].alpha, stored.size());
}

void require_saved(const std::vector<SavedTensor>& stored, const std::vector<SavedTensor>& asked,
                   const Path& folder) {
  for (const SavedTensor& wanted : asked) {
    const auto covers = [&](const SavedTensor& held) {
      const auto has = [&](int32_t row) { return std::ranges::count(held.rows, row) > 0; };
      return held.stored.name == wanted.stored.name &&
             (held.rows.empty() || (!wanted.rows.empty() && std::ranges::all_of(wanted.rows, has)));
    };
    if (std::ranges::any_of(stored, covers)) continue;
    throw InputError(
        "the adapter in {} does not train {} as {} asks; remove that, or start new adapters on "
        "the merged model",
        folder.string(), wanted.stored.name,
        wanted.rows.empty() ? "model.lora.modules_to_save" : "model.new_tokens");
  }
}

// A checkpoint of format 2 does not say what has trained. Without adapters, that is what it stores
// widened.
void mark_widened_as_trained(TensorFiles& files) {
  const auto is_mark = [](const auto& note) { return note.first.starts_with(kStochastic); };
  if (files.metadata.contains(kAdapterFolder) || std::ranges::any_of(files.metadata, is_mark))
    return;
  for (const auto& [name, tensor] : files.tensors) {
    if (files.metadata.contains(kSourceDType + name)) files.metadata[kStochastic + name] = "";
  }
}

TensorFiles open_decoded(const Path& folder, const Config& config, const NewRows& new_rows) {
  TensorFiles files = open_model_tensors(folder);
  mark_widened_as_trained(files);
  fold_scales(files, config);
  if (!new_rows.empty()) add_new_rows(files, new_rows, define_model(config).vocab_size);
  return files;
}

LoadOptions with_own_adapters(LoadOptions options, const TensorFiles& files, const Path& folder) {
  if (files.metadata.contains(kAdapterFolder)) {
    options.adapter = folder / kAdapterFolder;
    options.lora.reset();
  }
  return options;
}

ModelDefinition define_with_adapters(const Config& config, const LoadOptions& options) {
  if (options.adapter.empty()) {
    ModelDefinition model = define_model(config, options);
    if (const auto& lora = options.lora) {
      add_adapters(model, choose_adapters(model, *lora),
                   choose_saved(model, lora->modules_to_save, options.trained_tokens));
    }
    return model;
  }
  const PeftFolder peft(options.adapter);
  ModelOptions full = options;
  full.with_prediction_layer |= config.has("num_hidden_layers") &&
                                peft.reaches_layer(config.dimension("num_hidden_layers", 1));
  ModelDefinition model = define_model(config, full);
  std::vector<Adapter> adapters = peft.adapters(model);
  if (options.lora) {
    require_agreement(adapters, choose_adapters(model, *options.lora), *options.lora,
                      options.adapter);
  }
  std::vector<SavedTensor> saved = peft.saved(model);
  const auto modules = options.lora.value_or(LoraOptions()).modules_to_save;
  require_saved(saved, choose_saved(model, modules, options.trained_tokens), options.adapter);
  add_adapters(model, std::move(adapters), std::move(saved));
  return model;
}

}  // namespace

ModelDefinition define_tuned(const Config& config, const LoadOptions& options,
                             const TensorFiles* files) {
  ModelDefinition model = define_with_adapters(config, options);
  pack_weights(model, options, files ? stored_formats(model, *files) : stated_formats(model));
  return model;
}

ModelSource::ModelSource(const Path& folder, const Config& config, const LoadOptions& given)
    : files(open_decoded(folder, config, given.new_rows)),
      options(with_own_adapters(given, files, folder)),
      definition(define_tuned(config, options, &files)),
      layout(definition, files, folder) {}

}  // namespace treadle
