// Loading, scoring and saving.

#include <numeric>

#include "bindings/bindings.h"
#include "checkpoint/twin_rows.h"
#include "engine/score.h"
#include "models/heads.h"

namespace treadle::bindings {
namespace {

using ModelPtr = std::shared_ptr<SharedModel>;

LoadOptions make_tuning(const std::optional<LoraOptions>& lora, const std::optional<Path>& adapter,
                        double mtp_loss_weight, double indexer_loss_weight,
                        const std::string& indexer_loss, double balance_loss_weight,
                        double router_bias_rate, bool train_per_layer_embeddings,
                        const std::string& quantize, const NewRows& new_rows,
                        const std::vector<int32_t>& trained_tokens) {
  LoadOptions options;
  options.auxiliary = {mtp_loss_weight, indexer_loss_weight,
                       choose<bool>("indexer_loss", indexer_loss, {"sparse", "dense"}),
                       balance_loss_weight, router_bias_rate};
  options.train_per_layer_embeddings = train_per_layer_embeddings;
  options.quantize = choose<Quantize>("quantize", quantize, {"none", "as_stored", "nf4"});
  options.lora = lora;
  options.new_rows = new_rows;
  options.trained_tokens = trained_tokens;
  options.adapter = adapter.value_or(Path());
  return options;
}

LoadOptions load_options(const std::optional<LoadOptions>& tuning, uint64_t seed,
                         const std::string& dtype, const std::string& device,
                         const std::string& kernels, const std::optional<Parallel>& parallel,
                         const std::optional<World>& world) {
  LoadOptions options = tuning.value_or(LoadOptions());
  options.matrix_dtype =
      choose<bool>("dtype", dtype, {"float32", "bfloat16"}) ? DType::bf16 : DType::f32;
  options.seed = seed;
  options.device = find_device(device);
  options.kernels = kernels;
  options.parallel = parallel.value_or(Parallel());
  options.world = world.value_or(World());
  return options;
}

ModelPtr load(const Path& folder, const std::string& config, uint64_t seed,
              const std::string& dtype, const std::string& device, const std::string& kernels,
              const std::optional<LoadOptions>& tuning, const std::optional<Parallel>& parallel,
              const std::optional<World>& world) {
  const py::gil_scoped_release unlocked;
  return std::make_shared<SharedModel>(
      Model::load(folder, Config::parse(config),
                  load_options(tuning, seed, dtype, device, kernels, parallel, world)));
}

ModelPtr random(const std::string& config, uint64_t seed, const std::string& dtype,
                const std::string& device, const std::string& kernels,
                const std::optional<LoadOptions>& tuning, const std::optional<Parallel>& parallel,
                const std::optional<World>& world) {
  const py::gil_scoped_release unlocked;
  return std::make_shared<SharedModel>(Model::random(
      Config::parse(config), load_options(tuning, seed, dtype, device, kernels, parallel, world)));
}

TargetValues score_sequences(SharedModel& self, const std::vector<Tokens>& sequences,
                             double temperature, int64_t micro_batch_tokens) {
  std::vector<Example> examples;
  examples.reserve(sequences.size());
  for (const Tokens& ids : sequences) examples.push_back({ids, ids});
  return self.run([&] {
    return score(*self.model, sequences_of(examples), {temperature, micro_batch_tokens});
  });
}

// Gives each completion its own of `values`, as that field.
std::vector<Group> with_values(std::vector<Group> groups, TargetValues values,
                               std::vector<float> Completion::*field) {
  auto next = values.begin();
  for (Group& group : groups) {
    for (Completion& completion : group.completions) completion.*field = std::move(*next++);
  }
  return groups;
}

std::vector<Group> with_ref_logprobs(SharedModel& self, const std::vector<Group>& groups,
                                     double temperature, int64_t micro_batch_tokens,
                                     bool with_adapters) {
  return self.run([&] {
    return with_values(groups,
                       score(*self.model, sequences_of(groups, /*heeds_masks=*/false),
                             {temperature, micro_batch_tokens, with_adapters}),
                       &Completion::ref_logprobs);
  });
}

std::vector<Group> with_teacher_states(SharedModel& self, const std::vector<Group>& groups,
                                       int64_t micro_batch_tokens) {
  return self.run([&] {
    return with_values(
        groups,
        hidden_states(*self.model, sequences_of(groups, /*heeds_masks=*/false), micro_batch_tokens),
        &Completion::teacher_states);
  });
}

std::vector<TargetValues> score_completions(SharedModel& self, const std::vector<Group>& groups,
                                            double temperature, int64_t micro_batch_tokens,
                                            bool with_adapters) {
  std::vector<TargetValues> scores;
  for (Group& group :
       with_ref_logprobs(self, groups, temperature, micro_batch_tokens, with_adapters)) {
    scores.emplace_back();
    for (Completion& own : group.completions) scores.back().push_back(std::move(own.ref_logprobs));
  }
  return scores;
}

std::vector<double> sum_logprobs(SharedModel& self, const std::vector<Example>& examples,
                                 int64_t micro_batch_tokens) {
  return self.run([&] {
    std::vector<double> sums;
    for (const auto& own : score(*self.model, sequences_of(examples), {1, micro_batch_tokens}))
      sums.push_back(std::accumulate(own.begin(), own.end(), 0.0));
    return sums;
  });
}

void save(SharedModel& self, const Path& folder, const std::optional<std::string>& dtype,
          int64_t shard_bytes) {
  self.run([&] { self.model->save(folder, {dtype.value_or(""), shard_bytes}); });
}

}  // namespace

ModelInfo::ModelInfo(const ModelDefinition& model)
    : model_type(model.model_type),
      vocab_size(model.vocab_size),
      num_parameters(model.num_parameters()),
      num_trainable(model.num_trainable()),
      num_tensors(std::ssize(model.tensors)),
      has_adapters(!model.adapters.empty()),
      position_limit(model.position_limit),
      training_notes(model.training_notes),
      config_keys(model.config.consulted()),
      head_width(head_parameter(model).shape[1]),
      logit_cap(model.logit_cap) {
  for (const auto& [stored, rows] : model.saved) {
    if (stored.pieces[0].parameter != head_parameter(model).name) continue;
    trained_head_rows = rows.empty() ? std::nullopt : std::optional(rows);
  }
}

void bind_model(py::module_& m) {
  py::class_<ModelInfo>(m, "ModelInfo")
      .def_readonly("model_type", &ModelInfo::model_type)
      .def_readonly("vocab_size", &ModelInfo::vocab_size)
      .def_readonly("num_parameters", &ModelInfo::num_parameters)
      .def_readonly("num_trainable", &ModelInfo::num_trainable)
      .def_readonly("num_tensors", &ModelInfo::num_tensors)
      .def_readonly("has_adapters", &ModelInfo::has_adapters)
      .def_readonly("trained_head_rows", &ModelInfo::trained_head_rows)
      .def_readonly("position_limit", &ModelInfo::position_limit)
      .def_readonly("training_notes", &ModelInfo::training_notes)
      .def_readonly("config_keys", &ModelInfo::config_keys);
  py::class_<LoraOptions>(m, "Lora").def(
      py::init<int64_t, std::optional<double>, std::vector<std::string>,
               std::vector<std::string>>(),
      py::kw_only(), "rank"_a = LoraOptions().rank, "alpha"_a = py::none(),
      "targets"_a = py::tuple(), "modules_to_save"_a = py::tuple());
  py::class_<LoadOptions>(m, "Tuning")
      .def(py::init(&make_tuning), py::kw_only(), "lora"_a = py::none(), "adapter"_a = py::none(),
           "mtp_loss_weight"_a = 0.0, "indexer_loss_weight"_a = 0.0, "indexer_loss"_a = "sparse",
           "balance_loss_weight"_a = 0.0, "router_bias_rate"_a = 0.0,
           "train_per_layer_embeddings"_a = false, "quantize"_a = "none",
           "new_rows"_a = py::tuple(), "trained_tokens"_a = py::tuple());
  m.def(
      "describe",
      [](const std::string& config, const std::optional<LoadOptions>& tuning) {
        return ModelInfo(define_tuned(Config::parse(config), tuning.value_or(LoadOptions())));
      },
      "config"_a, "tuning"_a = py::none());

  const auto budget = "micro_batch_tokens"_a = ScoreOptions().micro_batch_tokens;
  py::class_<SharedModel, ModelPtr> model(m, "Model");
  bind_weight_sync(model);
  bind_sampling(m, model);
  model
      .def_static("load", &load, "folder"_a, "config"_a, py::kw_only(), "seed"_a = 0,
                  "dtype"_a = "float32", "device"_a = "cpu", "kernels"_a = "auto",
                  "tuning"_a = py::none(), "parallel"_a = py::none(), "world"_a = py::none())
      .def_static("random", &random, "config"_a, py::kw_only(), "seed"_a = 0, "dtype"_a = "float32",
                  "device"_a = "cpu", "kernels"_a = "auto", "tuning"_a = py::none(),
                  "parallel"_a = py::none(), "world"_a = py::none())
      .def_property_readonly(
          "info", [](const SharedModel& self) { return ModelInfo(self.model->definition()); })
      .def_property_readonly("version", [](const SharedModel& self) { return self.model->version; })
      .def_property_readonly("device",
                             [](const SharedModel& self) { return self.model->device().str(); })
      .def("score", &score_sequences, "sequences"_a, py::kw_only(), "temperature"_a = 1.0, budget)
      .def("score_completions", &score_completions, "groups"_a, py::kw_only(),
           "temperature"_a = 1.0, budget, "with_adapters"_a = true)
      .def("with_ref_logprobs", &with_ref_logprobs, "groups"_a, py::kw_only(),
           "temperature"_a = 1.0, budget, "with_adapters"_a = true)
      .def("with_teacher_states", &with_teacher_states, "groups"_a, py::kw_only(), budget)
      .def("sum_logprobs", &sum_logprobs, "examples"_a, py::kw_only(), budget)
      .def(
          "load_teacher_head",
          [](SharedModel& self, const Path& folder, const std::string& config,
             const std::optional<Path>& adapter, const NewRows& new_rows) {
            LoadOptions options;
            options.adapter = adapter.value_or(Path());
            options.new_rows = new_rows;
            self.run([&] {
              self.model->load_teacher_head({folder, Config::parse(config), options});
            });
          },
          "folder"_a, "config"_a, "adapter"_a = py::none(), "new_rows"_a = py::tuple())
      .def("save", &save, "folder"_a, py::kw_only(), "dtype"_a = py::none(),
           "shard_bytes"_a = SaveOptions().shard_bytes)
      .def(
          "save_adapters",
          [](SharedModel& self, const Path& folder, const std::string& base_model) {
            self.run([&] { self.model->save_adapters(folder, base_model); });
          },
          "folder"_a, py::kw_only(), "base_model"_a = "")
      .def("cancel", [](SharedModel& self) { self.model->cancel = true; });

  const py::call_guard<py::gil_scoped_release> unlocked;
  m.def(
      "export_model",
      [](const Path& folder, const std::string& config, const std::optional<LoadOptions>& tuning,
         const Path& out, const std::optional<std::string>& dtype, int64_t shard_bytes) {
        export_model({folder, Config::parse(config), tuning.value_or(LoadOptions())}, out,
                     {dtype.value_or(""), shard_bytes});
      },
      "folder"_a, "config"_a, "tuning"_a, "out"_a, py::kw_only(), "dtype"_a = py::none(),
      "shard_bytes"_a = SaveOptions().shard_bytes, unlocked);
  m.def(
      "export_adapters",
      [](const std::string& config, const Path& adapters, const Path& out) {
        export_adapters(Config::parse(config), adapters, out);
      },
      "config"_a, "adapters"_a, "out"_a, unlocked);
  m.def(
      "check_files",
      [](const Path& folder, const std::string& config, const std::optional<LoadOptions>& tuning) {
        const ModelSource source(folder, Config::parse(config), tuning.value_or(LoadOptions()));
      },
      "folder"_a, "config"_a, "tuning"_a, unlocked);
  m.def(
      "count_twin_rows",
      [](const Path& folder, const std::string& config, const Tokens& tokens) {
        return count_twin_rows(folder, Config::parse(config), tokens);
      },
      "folder"_a, "config"_a, "tokens"_a, unlocked);
}

}  // namespace treadle::bindings
