// Distillation: the divergence from a teacher over the whole vocabulary, on the student's samples.
#pragma once

#include "objectives/loss_parts.h"

namespace treadle {

// The name under which the student holds the teacher's head. See Model::load_teacher_head.
inline constexpr const char* kTeacherHead = "teacher.head";

// That head as a frozen parameter of the student's, which ranks divide as they do its own.
ParameterSpec teacher_head_spec(const ModelDefinition& student, int64_t teacher_width);

// A mean over the sampled tokens, each of which needs its `teacher_states`. See ops::Divergence.
struct DistillLoss {
  using Row = Group;

  double beta = 1;
  double temperature = 1;
  int64_t teacher_width = 1;
  double teacher_logit_cap = 0;

  LossGraph graph(const ModelDefinition& model) const;
  LossInputs inputs(std::span<const Group> groups) const;

  static constexpr std::string_view kName = "DistillLoss";
  static constexpr std::tuple kFields{&DistillLoss::beta, &DistillLoss::temperature,
                                      &DistillLoss::teacher_width, &DistillLoss::teacher_logit_cap};
  bool operator==(const DistillLoss&) const = default;
};

}  // namespace treadle
