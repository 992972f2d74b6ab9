#include "schedule/simulator.h"

#include <algorithm>

#include "schedule/checker.h"
#include "schedule/dependencies.h"

namespace treadle {

SimulatedStep simulate_step(const Pipeline& pipeline, const std::vector<Actions>& lists,
                            int micro_batches, const PassCosts& costs, StepKind kind) {
  const std::vector<ScheduleEvent> events = check_actions(pipeline, lists, micro_batches, kind);
  const Pass last = last_pass(pipeline, kind);

  struct Progress {
    double clock = 0;
    double activations = 0;
    int receives = 0;
  };
  struct Inputs {
    double ready = 0;  // When both ends have posted them, and later when they have arrived.
    bool received = false;
  };
  std::vector<Progress> ranks(lists.size());
  std::vector<double> link_clocks(lists.size());
  PassTable<Inputs> inputs(pipeline, micro_batches);
  SimulatedStep step{.ranks = std::vector<SimulatedRank>(lists.size())};

  for (const auto& [action, rank, is_arrival] : events) {
    const auto& [kind, pass, stage, micro_batch, peer] = *action;
    Progress& now = ranks[rank];
    SimulatedRank& total = step.ranks[rank];
    const int consumer =
        kind == ActionKind::send ? target_stage(pipeline, *action).value_or(0) : stage;
    Inputs& in = inputs(pass, consumer, micro_batch);

    if (is_arrival) {
      double& link = link_clocks[link_between(pipeline, rank, peer)];
      link = std::max(link, in.ready);
      if (costs.transfer_time) link += costs.transfer_time(pass, stage, micro_batch);
      in.ready = link;
    } else if (kind != ActionKind::compute) {
      in.ready = std::max(in.ready, now.clock);
      if (kind == ActionKind::receive) {
        in.received = true;
        total.peak_receives = std::max(total.peak_receives, ++now.receives);
      }
    } else {
      double time = costs.time(pass, stage, micro_batch);
      if (pass == Pass::backward && pass == last) {
        time += costs.time(Pass::weights, stage, micro_batch);
      }
      now.clock = std::max(now.clock, in.ready) + time;
      total.busy += time;
      step.time = std::max(step.time, now.clock);

      if (in.received) --now.receives;
      const double held = costs.activations ? costs.activations(stage, micro_batch) : 0;
      if (pass == Pass::forward) now.activations += held;
      total.peak_activations = std::max(total.peak_activations, now.activations);
      if (pass == last) now.activations -= held;
    }
  }
  for (SimulatedRank& rank : step.ranks) rank.idle = step.time - rank.busy;
  return step;
}

SimulatedStep simulate_step(const Pipeline& pipeline, int micro_batches, const PassCosts& costs) {
  return simulate_step(pipeline, training_actions(pipeline, micro_batches), micro_batches, costs);
}

}  // namespace treadle
