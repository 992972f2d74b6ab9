// What training, scoring or sampling costs on one mesh, from the programs that its ranks would run.
#pragma once

#include "batch/workload.h"
#include "compiler/compile.h"
#include "plan/priced_graph.h"

namespace treadle {

// In bytes.
struct Memory {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;
  double buffers = 0;   // For transfers between stages, and for the gradients' reduction.
  double kv_cache = 0;  // With the activations of sampling. It and `activations` take turns.

  double tensors() const {
    return weights + gradients + optimizer + buffers + std::max(activations, kv_cache);
  }
  double total(const Hardware& hardware) const {
    return hardware.reserved_bytes + (1 + hardware.fragmentation) * tensors();
  }
};

// The first rank at one place on the pp axis. The others there differ by rounding at most.
struct RankPlan {
  std::vector<int> stages;
  std::vector<int> layers;  // The prediction layer follows the last.
  int64_t parameters = 0;
  Memory memory;
  Cost cost;
  double idle_seconds = 0;
};

struct RolePlan {
  Mesh mesh;
  Pipeline pipeline = Pipeline();
  std::string layout;
  int micro_batches = 0;
  double seconds = 0;
  std::vector<RankPlan> ranks;

  double peak_bytes(const Hardware& hardware) const;
};

// The weights that a rank holds of one parameter, and its state if it `trains`.
Memory parameter_memory(const ParameterSpec& parameter, const Partition& partition, int rank,
                        bool trains);
// The micro-batches that each replica takes through its pipeline.
MicroBatches micro_batches_of(const Workload& workload, const Mesh& mesh);
// The time for which a transfer between two places on the pp axis occupies its link.
double transfer_seconds(double bytes, const Mesh& mesh, const Hardware& hardware);
// No step is shorter than this if ranks take turns on their processors.
double shared_seconds(double busy_of_all_ranks, const Hardware& hardware);

// One update.
RolePlan plan_training(const ModelDefinition& model, const Partition& partition,
                       const UncutTraining& training, const Workload& workload,
                       const Hardware& hardware);
// Without adapters, as a reference does.
RolePlan plan_scoring(const ModelDefinition& model, const Partition& partition,
                      const Workload& workload, const Hardware& hardware);

// What bounds the sequences that a replica samples at once.
struct Waves {
  int64_t cache_bytes = int64_t{2} << 30;
  int64_t max_sequences = 256;
  int64_t at_least = 1;
};

// Every completion is taken to reach its limit.
RolePlan plan_sampling(const ModelDefinition& model, const Partition& partition,
                       const Workload& workload, const Waves& limits, const Hardware& hardware);

}  // namespace treadle
