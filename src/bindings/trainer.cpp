// The trainer and the learning rate.

#include "train/trainer.h"

#include "bindings/bindings.h"
#include "engine/score.h"
#include "train/learning_rate.h"

namespace treadle::bindings {
namespace {

struct SharedTrainer {
  std::shared_ptr<SharedModel> model;
  Trainer trainer;
};

SharedTrainer make_trainer(const std::shared_ptr<SharedModel>& model,
                           std::pair<double, double> betas, double eps, double weight_decay,
                           bool decay_vectors, double max_grad_norm, int64_t micro_batch_tokens,
                           const std::string& recompute, int64_t keep_bytes) {
  const TrainerOptions options{
      {betas.first, betas.second, eps, weight_decay, decay_vectors, max_grad_norm},
      micro_batch_tokens,
      choose<Recompute>("recompute", recompute, {"none", "full"}),
      keep_bytes};
  return {model, model->run([&] { return Trainer(model->model, options); })};
}

py::list spans_of(const StepStats& stats) {
  constexpr const char* kNames[] = {"forward", "backward", "weights", "wait"};
  py::list spans;
  for (const auto& [kind, rank, stage, micro_batch, begin, end] : stats.pipeline.spans) {
    spans.append(
        py::make_tuple(kNames[static_cast<int>(kind)], rank, stage, micro_batch, begin, end));
  }
  return spans;
}

void bind_stats(py::module_& m) {
  using Maybe = std::optional<double>;
  py::class_<StepStats, LossStats> stats(m, "StepStats");
  for (const char* name : {"entropy", "kl", "clip_ratio"}) {
    stats.def_property_readonly(name, [=](const StepStats& self) {
      return self.metrics.contains(name) ? Maybe(self.metrics.at(name)) : std::nullopt;
    });
  }
  stats.def_readonly("grad_norm", &StepStats::grad_norm)
      .def_property_readonly("logprob_gap_max",
                             [](const StepStats& self) {
                               return self.logprob_gap ? Maybe(self.logprob_gap->max)
                                                       : std::nullopt;
                             })
      .def_property_readonly("logprob_gap_mean",
                             [](const StepStats& self) {
                               return self.logprob_gap ? Maybe(self.logprob_gap->mean)
                                                       : std::nullopt;
                             })
      .def_property_readonly("spans", &spans_of)
      .def_property_readonly("idle_share",
                             [](const StepStats& self) { return self.pipeline.idle_share; })
      .def_property_readonly("skipped", [](const StepStats& self) -> std::optional<std::string> {
        if (!self.skipped) return std::nullopt;
        return self.skipped == Skipped::no_targets ? "no_targets" : "non_finite";
      });
}

void forward_backward(SharedTrainer& self, const py::object& rows, const Loss& loss,
                      bool measure_gap, bool last) {
  LossInputs inputs = inputs_of(rows, loss);
  self.model->run([&] {
    self.trainer.forward_backward(std::move(inputs), loss, {measure_gap, last});
  });
}

// One pass gives the user's function its log-probabilities, and a second takes its slopes back.
void forward_backward_custom(SharedTrainer& self, const std::vector<Example>& examples,
                             const py::function& loss, bool last) {
  Sequences sequences = sequences_of(examples);
  for (size_t i = 0; i < examples.size(); ++i) {
    if (!examples[i].weights.empty())
      throw InputError("row {} has weights, which a custom loss must apply itself", i);
  }
  const TargetValues logprobs = self.model->run([&] {
    return score(*self.model->model, sequences, {1, self.trainer.options().micro_batch_tokens});
  });
  auto [value, slopes] = py::module_::import("treadle.base.custom_loss")
                             .attr("value_and_slopes")(loss, logprobs)
                             .cast<std::pair<double, TargetValues>>();
  LossInputs inputs = CustomLoss::inputs(std::move(sequences), value, std::move(slopes));
  self.model->run(
      [&] { self.trainer.forward_backward(std::move(inputs), CustomLoss(), {.last = last}); });
}

py::dict gradient_bytes(SharedTrainer& self) {
  py::dict result;
  for (const auto& [name, tensor] : self.model->run([&] { return self.trainer.gradients(); })) {
    result[py::str(name)] = py::bytes(static_cast<const char*>(tensor.data_ptr()), tensor.nbytes());
  }
  return result;
}

}  // namespace

void bind_trainer(py::module_& m) {
  bind_stats(m);
  const OptimizerOptions adam;
  py::class_<SharedTrainer>(m, "Trainer")
      .def(py::init(&make_trainer), "model"_a.none(false), py::kw_only(),
           "betas"_a = std::pair(adam.beta1, adam.beta2), "eps"_a = adam.eps,
           "weight_decay"_a = adam.weight_decay, "decay_vectors"_a = adam.decay_vectors,
           "max_grad_norm"_a = adam.max_grad_norm,
           "micro_batch_tokens"_a = TrainerOptions().micro_batch_tokens, "recompute"_a = "none",
           "keep_bytes"_a = TrainerOptions().keep_bytes)
      .def("forward_backward", &forward_backward, "examples"_a, "loss"_a = SftLoss(), py::kw_only(),
           "measure_gap"_a = false, "last"_a = false)
      .def("forward_backward_grpo", &forward_backward, "groups"_a, "loss"_a, py::kw_only(),
           "measure_gap"_a = false, "last"_a = false)
      .def("forward_backward_custom", &forward_backward_custom, "examples"_a, "loss"_a,
           py::kw_only(), "last"_a = false)
      .def(
          "optim_step",
          [](SharedTrainer& self, double lr) {
            return self.model->run([&] { return self.trainer.optim_step(lr); });
          },
          "lr"_a)
      .def(
          "save_state",
          [](SharedTrainer& self, const Path& folder, bool with_base) {
            self.model->run([&] { self.trainer.save_state(folder, with_base); });
          },
          "folder"_a, py::kw_only(), "with_base"_a = true)
      .def(
          "load_state",
          [](SharedTrainer& self, const Path& folder) {
            self.model->run([&] { self.trainer.load_state(folder); });
          },
          "folder"_a)
      .def_property_readonly(
          "optimizer_bytes",
          [](const SharedTrainer& self) { return self.trainer.optimizer_bytes(); })
      .def("_gradients", &gradient_bytes);

  m.def(
      "learning_rate",
      [](int64_t step, double peak, int64_t total_steps, int64_t warmup_steps,
         const std::string& schedule, double min_lr) {
        const auto decay = choose<Decay>("schedule", schedule, {"constant", "linear", "cosine"});
        return LearningRate{peak, total_steps, warmup_steps, decay, min_lr}.at(step);
      },
      "step"_a, py::kw_only(), "peak"_a, "total_steps"_a, "warmup_steps"_a = 0,
      "schedule"_a = "constant", "min_lr"_a = 0.0);
}

}  // namespace treadle::bindings
