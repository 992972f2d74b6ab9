#include "schedule/actions.h"

#include <array>
#include <string_view>

#include "base/error.h"
#include "schedule/checker.h"
#include "schedule/orders.h"
#include "schedule/transfers.h"

namespace treadle {
namespace {

std::vector<Actions> checked_actions(const Pipeline& pipeline, int micro_batches, StepKind kind) {
  if (micro_batches < 0) throw ScheduleError("a step cannot have {} micro-batches", micro_batches);
  std::vector<Actions> computes(pipeline.ranks());
  for (int rank = 0; rank < pipeline.ranks(); ++rank) {
    computes[rank] = compute_order(pipeline, rank, micro_batches, kind);
  }
  std::vector<Actions> lists = add_transfers(pipeline, computes, micro_batches);
  check_actions(pipeline, lists, micro_batches, kind);
  return lists;
}

}  // namespace

std::string Action::str() const {
  constexpr std::array<std::string_view, 3> kPasses = {"forward", "backward", "weights"};
  std::string name = fmt::format("{}(stage {}, micro-batch {})", kPasses[static_cast<size_t>(pass)],
                                 stage, micro_batch);
  if (kind == ActionKind::send) return fmt::format("send {} to rank {}", name, peer);
  if (kind == ActionKind::receive) return fmt::format("receive for {} from rank {}", name, peer);
  return name;
}

std::vector<Actions> training_actions(const Pipeline& pipeline, int micro_batches) {
  return checked_actions(pipeline, micro_batches, StepKind::training);
}

std::vector<Actions> forward_actions(const Pipeline& pipeline, int micro_batches) {
  return checked_actions(pipeline, micro_batches, StepKind::forward_only);
}

}  // namespace treadle
