// The losses, and their evaluation.

#include "bindings/bindings.h"
#include "train/evaluate.h"

namespace treadle::bindings {
namespace {

template <typename OneLoss>
py::class_<OneLoss> bind_loss(py::module_& m) {
  return py::class_<OneLoss>(m, std::string(OneLoss::kName).c_str())
      .def("__setattr__", [](const OneLoss&, const py::object&, const py::object&) {
        throw py::attribute_error(
            fmt::format("a {} cannot be changed; make another", OneLoss::kName));
      });
}

GrpoLoss make_grpo_loss(const std::string& loss_type, double temperature, double beta,
                        double epsilon, std::optional<double> epsilon_high,
                        const std::string& level, int64_t max_completion_length,
                        bool mask_truncated_completions,
                        std::optional<double> off_policy_mask_threshold) {
  return {choose<LossType>("loss_type", loss_type, {"dapo", "grpo", "dr_grpo", "cispo"}),
          temperature,
          beta,
          epsilon,
          epsilon_high,
          choose<bool>("importance_sampling_level", level, {"token", "sequence"}),
          max_completion_length,
          mask_truncated_completions,
          off_policy_mask_threshold};
}

void bind_evaluation(py::module_& m) {
  py::class_<LossStats>(m, "LossStats")
      .def_readonly("loss", &LossStats::loss)
      .def_readonly("auxiliary_losses", &LossStats::terms)
      .def_readonly("metrics", &LossStats::metrics)
      .def_readonly("tokens", &LossStats::tokens)
      .def_readonly("target_tokens", &LossStats::target_tokens)
      .def_readonly("computed_tokens", &LossStats::computed_tokens);
  const auto run = [](SharedModel& self, const LossInputs& inputs, const Loss& loss,
                      int64_t budget) {
    return self.run([&] { return evaluate(*self.model, inputs, loss, budget); });
  };
  const auto budget = "micro_batch_tokens"_a = PackOptions().token_budget;
  m.def(
      "evaluate_loss",
      [=](SharedModel& self, const py::object& rows, const Loss& loss, int64_t tokens) {
        return run(self, inputs_of(rows, loss), loss, tokens);
      },
      "model"_a, "rows"_a, "loss"_a, py::kw_only(), budget);
  m.def(
      "evaluate",
      [=](SharedModel& self, const std::vector<Example>& examples, int64_t tokens) {
        const LossStats stats = run(self, SftLoss().inputs(examples), SftLoss(), tokens);
        return std::pair(stats.loss * static_cast<double>(stats.target_tokens),
                         stats.target_tokens);
      },
      "model"_a, "examples"_a, py::kw_only(), budget);
}

}  // namespace

LossInputs inputs_of(const py::object& rows, const Loss& loss) {
  const auto convert = [&]<typename OneLoss>(const OneLoss& own) -> LossInputs {
    if constexpr (requires { typename OneLoss::Row; }) {
      try {
        return own.inputs(rows.cast<std::vector<typename OneLoss::Row>>());
      } catch (const py::builtin_exception&) {
        throw py::type_error(fmt::format("expected a list of {}", OneLoss::Row::kName));
      }
    }
    throw py::type_error(fmt::format("a {} takes no rows", OneLoss::kName));
  };
  return std::visit(convert, loss);
}

void bind_losses(py::module_& m) {
  bind_loss<SftLoss>(m).def(py::init());
  const GrpoLoss grpo;
  bind_loss<GrpoLoss>(m).def(py::init(&make_grpo_loss), py::kw_only(), "loss_type"_a = "dapo",
                             "temperature"_a = grpo.temperature, "beta"_a = grpo.beta,
                             "epsilon"_a = grpo.epsilon, "epsilon_high"_a = py::none(),
                             "importance_sampling_level"_a = "token",
                             "max_completion_length"_a = grpo.max_completion_length,
                             "mask_truncated_completions"_a = grpo.mask_truncated_completions,
                             "off_policy_mask_threshold"_a = py::none());
  const DpoLoss dpo;
  bind_loss<DpoLoss>(m).def(
      py::init<double, std::vector<std::string>, std::vector<double>, double>(), py::kw_only(),
      "beta"_a = dpo.beta, "loss_type"_a = dpo.loss_type, "loss_weights"_a = dpo.loss_weights,
      "label_smoothing"_a = dpo.label_smoothing);
  bind_loss<DistillLoss>(m).def(
      py::init([](const ModelInfo& teacher, double beta, double temperature) {
        return DistillLoss{beta, temperature, teacher.head_width, teacher.logit_cap};
      }),
      "teacher"_a, py::kw_only(), "beta"_a = 1.0, "temperature"_a = 1.0);
  bind_evaluation(m);
}

}  // namespace treadle::bindings
