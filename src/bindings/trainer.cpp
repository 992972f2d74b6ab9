// Losses, the trainer and the learning rate.

#include "train/trainer.h"

#include "bindings/bindings.h"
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

GrpoLoss make_loss(const std::string& loss_type, double temperature, double beta, double epsilon,
                   std::optional<double> epsilon_high, const std::string& level,
                   int64_t max_completion_length, bool mask_truncated_completions) {
  return {choose<LossType>("loss_type", loss_type, {"dapo", "grpo", "dr_grpo"}),
          temperature,
          beta,
          epsilon,
          epsilon_high,
          choose<bool>("importance_sampling_level", level, {"token", "sequence"}),
          max_completion_length,
          mask_truncated_completions};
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
  py::class_<StepStats>(m, "StepStats")
      .def_readonly("loss", &StepStats::loss)
      .def_readonly("auxiliary_losses", &StepStats::auxiliary_losses)
      .def_readonly("grad_norm", &StepStats::grad_norm)
      .def_readonly("tokens", &StepStats::tokens)
      .def_readonly("target_tokens", &StepStats::target_tokens)
      .def_readonly("computed_tokens", &StepStats::computed_tokens)
      .def_readonly("entropy", &StepStats::entropy)
      .def_readonly("kl", &StepStats::kl)
      .def_readonly("clip_ratio", &StepStats::clip_ratio)
      .def_readonly("logprob_gap_max", &StepStats::logprob_gap_max)
      .def_readonly("logprob_gap_mean", &StepStats::logprob_gap_mean)
      .def_property_readonly("spans", &spans_of)
      .def_property_readonly("idle_share",
                             [](const StepStats& stats) { return stats.pipeline.idle_share; })
      .def_property_readonly("skipped", [](const StepStats& stats) -> std::optional<std::string> {
        if (!stats.skipped) return std::nullopt;
        return stats.skipped == Skipped::no_targets ? "no_targets" : "non_finite";
      });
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
  const GrpoLoss loss;
  py::class_<GrpoLoss>(m, "GrpoLoss")
      .def(py::init(&make_loss), py::kw_only(), "loss_type"_a = "dapo",
           "temperature"_a = loss.temperature, "beta"_a = loss.beta, "epsilon"_a = loss.epsilon,
           "epsilon_high"_a = py::none(), "importance_sampling_level"_a = "token",
           "max_completion_length"_a = loss.max_completion_length,
           "mask_truncated_completions"_a = loss.mask_truncated_completions)
      .def("__setattr__", [](const GrpoLoss&, const py::object&, const py::object&) {
        throw py::attribute_error("a GrpoLoss cannot be changed; make another");
      });

  const OptimizerOptions adam;
  py::class_<SharedTrainer>(m, "Trainer")
      .def(py::init(&make_trainer), "model"_a.none(false), py::kw_only(),
           "betas"_a = std::pair(adam.beta1, adam.beta2), "eps"_a = adam.eps,
           "weight_decay"_a = adam.weight_decay, "decay_vectors"_a = adam.decay_vectors,
           "max_grad_norm"_a = adam.max_grad_norm,
           "micro_batch_tokens"_a = TrainerOptions().micro_batch_tokens, "recompute"_a = "none",
           "keep_bytes"_a = TrainerOptions().keep_bytes)
      .def(
          "forward_backward",
          [](SharedTrainer& self, const std::vector<Example>& examples, bool last) {
            self.model->run([&] { self.trainer.forward_backward(examples, last); });
          },
          "examples"_a, py::kw_only(), "last"_a = false)
      .def(
          "forward_backward_grpo",
          [](SharedTrainer& self, const std::vector<Group>& groups, const GrpoLoss& objective,
             bool measure_gap, bool last) {
            self.model->run(
                [&] { self.trainer.forward_backward(groups, objective, measure_gap, last); });
          },
          "groups"_a, "loss"_a, py::kw_only(), "measure_gap"_a = false, "last"_a = false)
      .def(
          "optim_step",
          [](SharedTrainer& self, double lr) {
            return self.model->run([&] { return self.trainer.optim_step(lr); });
          },
          "lr"_a)
      .def(
          "save_state",
          [](SharedTrainer& self, const Path& folder) {
            self.model->run([&] { self.trainer.save_state(folder); });
          },
          "folder"_a)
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
