// The price of a recipe's step, before any weight exists.
#pragma once

#include "objectives/loss.h"
#include "plan/roles.h"

namespace treadle {

// What a task that trains on its own samples adds to a job.
struct SamplingJob {
  bool has_reference = false;
  std::optional<ModelDefinition> teacher;  // The reference, if it is another model.
  int mini_batches = 1;                    // Each is one update.
  int iterations = 1;
  Waves waves;
  int64_t streamed_parts = 1;  // In which a step's groups pass from one set of ranks to the next.
  bool samples_ahead = false;  // Of the trainer, by a step or more.
  // The meshes of the roles that have ranks of their own.
  std::optional<Parallel> rollout;
  std::optional<Parallel> reference;
};

struct Job {
  ModelDefinition model;
  Workload workload;  // Of a whole step.
  Recompute recompute = Recompute::none;
  Parallel parallel;
  Loss loss;
  std::optional<SamplingJob> sampling;
  Hardware hardware;

  Objective objective() const;
  Workload update_workload() const;
  // `parallel` with the job's data, as a run gives it.
  Partition partition(Parallel parallel) const;
  // Throws InputError if a teacher does not fit the mesh.
  RolePlan plan_reference(Parallel parallel) const;
  int world_size() const;
};

struct Plan {
  // Its ranks' memory and time take in the roles that share them. `seconds` are of training alone.
  RolePlan actor;
  std::optional<RolePlan> rollout;
  std::optional<RolePlan> reference;
  double sync_seconds = 0;
  double step_seconds = 0;
  double peak_bytes = 0;  // On the fullest rank of any role.
  bool fits = false;
};

Plan make_plan(const Job& job);
// The same from its parts: one update, and any sampling and reference of a step.
Plan join_roles(const Job& job, RolePlan update, std::optional<RolePlan> rollout,
                std::optional<RolePlan> reference);

// The arithmetic of a forward and a backward pass over the workload by the ops' rules, with nothing
// repeated. Pass the model without adapters: by convention LoRA counts as full training.
double model_flops(const ModelDefinition& model, const Workload& workload);

}  // namespace treadle
