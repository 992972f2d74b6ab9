// From a model's graph to the graphs that one rank runs. One process is the mesh of size one.
#pragma once

#include "compiler/partition.h"
#include "compiler/update.h"
#include "passes/keep_activations.h"
#include "passes/recompute.h"
#include "passes/split_stages.h"
#include "passes/use_kv_cache.h"

namespace treadle {

// A forward graph to train on.
struct Objective {
  Graph graph;  // Its result "loss" is differentiated.
  // So are these results, each times the input "<name>.scale".
  std::vector<std::string> scaled_losses;
};

struct Program {
  std::vector<Stage> stages;       // The rank's own, ascending.
  std::optional<Update> update;    // In training.
  std::vector<CacheInput> caches;  // In decoding: those of the rank's stages.

  std::string str() const;
  // How often each occurs, by its op and groups, such as "all_reduce tp".
  std::map<std::string, int> collectives() const;
};

// A rank's training graph before it is cut into stages. It is the same all along the pp axis.
struct UncutTraining {
  Graph graph;
  std::vector<DeferredSums> sums;
};

// The two halves of compile_training.
UncutTraining derive_training(Objective objective, const Partition& partition, int rank,
                              Recompute mode, const KeptNodes* kept = nullptr);
Program cut_training(const UncutTraining& training, const ModelDefinition& model,
                     const Partition& partition, int rank);

// With `kept`, training reads those activations, and decoding writes them.
Program compile_training(Objective objective, const ModelDefinition& model,
                         const Partition& partition, int rank, Recompute mode,
                         const KeptNodes* kept = nullptr);
Program compile_scoring(Graph graph, const ModelDefinition& model, const Partition& partition,
                        int rank);
// Here the ranks of a cp group work on separate sequences, as those of a dp group do. It takes
// whole parts also under FSDP, since gathering them for each token would cost more than the pass.
Program compile_decoding(Graph graph, const Partition& partition, int rank,
                         const KeptNodes* kept = nullptr);

}  // namespace treadle
