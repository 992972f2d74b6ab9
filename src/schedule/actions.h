// A schedule as data: the list of actions that each rank takes, in order.
#pragma once

#include <string>
#include <vector>

#include "schedule/pipeline.h"

namespace treadle {

enum class Pass { forward, backward, weights };

enum class ActionKind {
  compute,
  send,     // Posts the outputs of a pass that this rank has computed.
  receive,  // Posts room for the inputs of a pass that this rank will compute. That pass waits.
};

// A transfer goes by the pass and stage of the rank that takes the action. Stages that are
// neighbours on one rank need none.
struct Action {
  ActionKind kind = ActionKind::compute;
  Pass pass = Pass::forward;
  int stage = 0;
  int micro_batch = 0;
  int peer = -1;  // Of a transfer.

  std::string str() const;
  bool operator==(const Action&) const = default;
};
using Actions = std::vector<Action>;

// Which passes a step has.
enum class StepKind { training, forward_only };

// By rank, for any number of micro-batches, 0 included. A stage takes its micro-batches in order,
// in every pass. Both ends of a link post its transfers in the same order.
std::vector<Actions> training_actions(const Pipeline& pipeline, int micro_batches);
// Forward passes alone, for scoring and sampling.
std::vector<Actions> forward_actions(const Pipeline& pipeline, int micro_batches);

}  // namespace treadle
