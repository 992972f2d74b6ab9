#include "schedule/checker.h"

#include <array>
#include <numeric>
#include <string>
#include <string_view>

#include "schedule/dependencies.h"

namespace treadle {
namespace {

// What a rank's own list must satisfy, whatever the others do.
class ListChecker {
 public:
  ListChecker(const Pipeline& pipeline, int micro_batches, StepKind kind)
      : pipeline_(pipeline),
        micro_batches_(micro_batches),
        last_pass_(last_pass(pipeline, kind)),
        taken_(pipeline, micro_batches) {}

  void check(int rank, const Actions& list) {
    for (const Action& action : list) {
      if (const std::string_view fault = fault_in(rank, action); !fault.empty()) {
        throw ScheduleError("rank {}: {} {}", rank, action.str(), fault);
      }
      taken(action.kind, action) = true;
    }
    for (int chunk = 0; chunk < pipeline_.chunks(); ++chunk) {
      for (Pass pass : {Pass::forward, Pass::backward, Pass::weights}) {
        if (pass <= last_pass_) require_all(rank, pass, pipeline_.stage_of(rank, chunk));
      }
    }
  }

 private:
  bool& taken(ActionKind kind, const Action& action) {
    return taken_[action][static_cast<size_t>(kind)];
  }
  bool computed(Pass pass, int stage, int micro_batch) {
    return taken(ActionKind::compute, {ActionKind::compute, pass, stage, micro_batch});
  }

  std::string_view fault_in(int rank, const Action& action) {
    if (action.pass > last_pass_ || action.stage < 0 || action.stage >= pipeline_.stages() ||
        action.micro_batch < 0 || action.micro_batch >= micro_batches_) {
      return "is no part of this step";
    }
    if (pipeline_.rank_of(action.stage) != rank) return "belongs to another rank";
    if (taken(action.kind, action)) return "comes twice";
    if (action.kind == ActionKind::compute) return fault_in_compute(rank, action);

    const bool sends = action.kind == ActionKind::send;
    const auto other = sends ? target_stage(pipeline_, action) : source_stage(pipeline_, action);
    if (!other || pipeline_.rank_of(*other) == rank) return "has no other end on another rank";
    if (pipeline_.rank_of(*other) != action.peer) return "names the wrong peer";
    if (sends && !taken(ActionKind::compute, action)) return "comes before its pass";
    return {};
  }

  std::string_view fault_in_compute(int rank, const Action& action) {
    const auto& [kind, pass, stage, micro_batch, peer] = action;
    if (micro_batch > 0 && !computed(pass, stage, micro_batch - 1)) {
      return "comes before an earlier micro-batch";
    }
    if (pass == Pass::backward && !computed(Pass::forward, stage, micro_batch)) {
      return "comes before its forward pass";
    }
    if (pass == Pass::weights && !computed(Pass::backward, stage, micro_batch)) {
      return "comes before its backward pass";
    }
    const auto source = source_stage(pipeline_, action);
    if (!source) return {};
    if (pipeline_.rank_of(*source) == rank) {
      return computed(pass, *source, micro_batch) ? "" : "comes before the stage that feeds it";
    }
    return taken(ActionKind::receive, action) ? "" : "has no receive before it";
  }

  void require_all(int rank, Pass pass, int stage) {
    const auto require = [&](const Action& action) {
      if (!taken(action.kind, action)) {
        throw ScheduleError("rank {}: {} is missing", rank, action.str());
      }
    };
    const auto target = target_stage(pipeline_, {ActionKind::compute, pass, stage});
    const int peer = target ? pipeline_.rank_of(*target) : rank;
    for (int micro_batch = 0; micro_batch < micro_batches_; ++micro_batch) {
      require({ActionKind::compute, pass, stage, micro_batch});
      if (peer != rank) require({ActionKind::send, pass, stage, micro_batch, peer});
    }
  }

  const Pipeline& pipeline_;
  int micro_batches_;
  Pass last_pass_;
  PassTable<std::array<bool, 3>> taken_;  // By kind.
};

// Runs lists that are each sound by themselves against one another.
class LinkChecker {
 public:
  LinkChecker(const Pipeline& pipeline, const std::vector<Actions>& lists, int micro_batches)
      : pipeline_(pipeline),
        lists_(lists),
        next_(lists.size()),
        links_(lists.size()),
        awaited_(pipeline, micro_batches),
        runnable_(lists.size()) {
    std::iota(runnable_.begin(), runnable_.end(), 0);
  }

  std::vector<ScheduleEvent> run() {
    while (!runnable_.empty()) {
      const int rank = runnable_.back();
      runnable_.pop_back();
      advance(rank);
    }
    // Every transfer has a compute that waits for it, so if all ranks end, all links are empty.
    if (const std::string stuck = describe_stuck(); !stuck.empty()) {
      throw ScheduleError("deadlock:{}", stuck);
    }
    return std::move(events_);
  }

 private:
  struct Queue {
    std::array<std::vector<ScheduleEvent>, 2> posted;  // By the lower rank, and by the higher.
    size_t done = 0;
  };

  void advance(int rank) {
    for (; next_[rank] < lists_[rank].size(); ++next_[rank]) {
      const Action& action = lists_[rank][next_[rank]];
      if (action.kind == ActionKind::compute && awaited_[action]) return;
      events_.push_back({&action, rank});
      if (action.kind == ActionKind::compute) continue;
      if (action.kind == ActionKind::receive) awaited_[action] = 1;
      Queue& link = links_[link_between(pipeline_, rank, action.peer)];
      link.posted[rank > action.peer].push_back({&action, rank});
      deliver(link);
    }
  }

  void deliver(Queue& link) {
    if (link.done == link.posted[0].size() || link.done == link.posted[1].size()) return;
    ScheduleEvent from = link.posted[0][link.done], to = link.posted[1][link.done];
    if (from.action->kind == to.action->kind) return;
    if (from.action->kind == ActionKind::receive) std::swap(from, to);
    const Action &send = *from.action, &receive = *to.action;
    if (send.pass != receive.pass || send.micro_batch != receive.micro_batch ||
        target_stage(pipeline_, send) != receive.stage) {
      throw ScheduleError("the ends of a link differ in order: rank {}'s {} meets rank {}'s {}",
                          from.rank, send.str(), to.rank, receive.str());
    }
    ++link.done;
    awaited_[receive] = 0;
    events_.push_back({&send, from.rank, true});
    runnable_.push_back(to.rank);
  }

  std::string describe_stuck() const {
    std::string text;
    for (int rank = 0; rank < pipeline_.ranks(); ++rank) {
      if (next_[rank] == lists_[rank].size()) continue;
      text += fmt::format("\n  rank {} waits to run {}", rank, lists_[rank][next_[rank]].str());
    }
    for (const Queue& link : links_) {
      for (const auto& posted : link.posted) {
        if (link.done == posted.size()) continue;
        const ScheduleEvent& oldest = posted[link.done];
        text += fmt::format("\n  rank {}'s {} is not met", oldest.rank, oldest.action->str());
      }
    }
    return text;
  }

  const Pipeline& pipeline_;
  const std::vector<Actions>& lists_;
  std::vector<size_t> next_;
  std::vector<Queue> links_;
  PassTable<char> awaited_;  // Whether a pass's receive is posted and has not arrived.
  std::vector<int> runnable_;
  std::vector<ScheduleEvent> events_;
};

}  // namespace

std::vector<ScheduleEvent> check_actions(const Pipeline& pipeline,
                                         const std::vector<Actions>& lists, int micro_batches,
                                         StepKind kind) {
  if (std::ssize(lists) != pipeline.ranks() || micro_batches < 0) {
    throw ScheduleError("{} lists for {} micro-batches do not suit a pipeline of {} ranks",
                        lists.size(), micro_batches, pipeline.ranks());
  }
  ListChecker checker(pipeline, micro_batches, kind);
  for (int rank = 0; rank < pipeline.ranks(); ++rank) checker.check(rank, lists[rank]);
  return LinkChecker(pipeline, lists, micro_batches).run();
}

}  // namespace treadle
