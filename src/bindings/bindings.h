// What the parts of the module treadle._engine share. python/treadle/_engine.pyi documents it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <functional>
#include <mutex>
#include <optional>

#include "batch/rows.h"
#include "engine/weight_sync.h"
#include "objectives/loss.h"

namespace treadle::bindings {

namespace py = pybind11;
using py::literals::operator""_a;

// A model that Python threads may share.
struct SharedModel {
  explicit SharedModel(std::shared_ptr<Model> model) : model(std::move(model)) {}

  // Runs a method without the GIL, one at a time, stopping it on Ctrl-C.
  template <typename Method>
  auto run(Method method) {
    if constexpr (std::is_void_v<decltype(method())>) {
      run_method(method);
    } else {
      std::optional<decltype(method())> result;
      run_method([&] { result.emplace(method()); });
      return std::move(*result);
    }
  }

  std::shared_ptr<Model> model;
  std::map<int64_t, WeightBuckets> buckets;  // By their size. For methods alone.

 private:
  void run_method(const std::function<void()>& method);

  std::mutex mutex_;
};

// The place of `name` among `choices`, as an enum whose members stand in the same order.
template <typename Enum>
Enum choose(const char* setting, const std::string& name,
            std::initializer_list<std::string_view> choices) {
  int index = 0;
  std::string known;
  for (std::string_view choice : choices) {
    if (choice == name) return static_cast<Enum>(index);
    known += (index++ ? ", " : "") + std::string(choice);
  }
  throw InputError("{}={} is not one of {}", setting, name, known);
}

struct ModelInfo {
  explicit ModelInfo(const ModelDefinition& model);

  std::string model_type;
  int64_t vocab_size;
  int64_t num_parameters;
  int64_t num_trainable;
  int64_t num_tensors;
  bool has_adapters;
  std::optional<int64_t> position_limit;
  std::vector<std::string> training_notes;
  std::set<std::string> config_keys;
  int64_t head_width;
  double logit_cap;
  std::optional<std::vector<int32_t>> trained_head_rows{std::in_place};
};

// What the loss makes of a Python list of its rows.
LossInputs inputs_of(const py::object& rows, const Loss& loss);

void bind_rows(py::module_& m);
void bind_parallel(py::module_& m);
void bind_model(py::module_& m);
void bind_weight_sync(py::class_<SharedModel, std::shared_ptr<SharedModel>>& model);
void bind_sampling(py::module_& m, py::class_<SharedModel, std::shared_ptr<SharedModel>>& model);
void bind_losses(py::module_& m);
void bind_trainer(py::module_& m);
void bind_serial_form(py::module_& m);

}  // namespace treadle::bindings
