// A model laid over ranks: which of them has which layers, and which part of each parameter.
#pragma once

#include "batch/packer.h"
#include "models/definition.h"
#include "schedule/stages.h"

namespace treadle {

// The recipe's `parallel` keys.
struct Parallel {
  Mesh mesh;
  int vpp = 1;
  Schedule schedule = Schedule::one_f_one_b;
  std::string layout;    // Empty balances the stages by cost.
  bool simplify = true;  // Without it, the collectives that the mesh makes trivial are run.
  bool fsdp = false;     // Whether a replica holds only its share of each matrix and its gradient.

  // The data that costs are estimated for: a sequence's length, and the share of it that is scored.
  int64_t typical_length = 1024;
  double target_share = 1;
};

class Partition {
 public:
  static constexpr int kMaxRanks = 1 << 16;

  // Throws InputError, with the sizes that would work, unless the layout fits the model.
  explicit Partition(const ModelDefinition& model, const Parallel& parallel = {});

  const Mesh& mesh() const { return parallel_.mesh; }
  bool simplifies() const { return parallel_.simplify; }
  const Pipeline& pipeline() const { return pipeline_; }
  const StageLayout& layout() const { return layout_; }
  const TokenCosts& token_costs() const { return token_costs_; }

  // Ascending.
  std::vector<int> stages_of(int rank) const;
  // The places on the pp axis whose stages read the parameter: several, for a tied embedding.
  const std::vector<int>& holders(const std::string& parameter) const;
  bool holds(const std::string& parameter, int rank) const;
  Shard part(const ParameterSpec& parameter, int rank) const;
  // The elements of its part whose optimizer state the rank keeps.
  Interval share(const ParameterSpec& parameter, int rank) const;
  // The length to which collectives pad a share.
  int64_t share_length(const ParameterSpec& parameter, int rank) const;
  bool uses_fsdp() const { return parallel_.fsdp && mesh().size(Axis::replicas) > 1; }
  bool holds_only_share(const ParameterSpec& parameter) const;
  // The tensor that a rank holds between the parameter's uses: its part, or its share, flat and
  // padded.
  Type held_type(const ParameterSpec& parameter, int rank) const;
  // The elements of its part that this has.
  Interval held(const ParameterSpec& parameter, int rank) const;
  // The shares of the ranks for which this holds make up the parameter, each element once.
  bool answers_for(const ParameterSpec& parameter, int rank) const;
  // Joins the ranks that hold copies of the parameter in different stages.
  SharedGroups copies(const std::string& parameter) const;

  // Every set of ranks that communicates, in an order in which to connect them.
  std::vector<Ranks> process_groups() const;

 private:
  void find_holders(const ModelDefinition& model);

  Parallel parallel_;
  Pipeline pipeline_;
  StageLayout layout_;
  TokenCosts token_costs_;
  bool has_experts_ = false;
  std::map<std::string, std::vector<int>> holders_;
};

}  // namespace treadle
