#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>
#include <sstream>

#include "schedule/actions.h"
#include "schedule/checker.h"
#include "schedule/simulator.h"
#include "schedule/transfers.h"

namespace treadle {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;
using enum Schedule;

constexpr Schedule kSchedules[] = {gpipe, one_f_one_b, interleaved, zb_h1, zbv, dualpipe_v};

// Times are over all of a rank's layers, and a micro-batch's activations there are 1.
PassCosts equal_costs(const Pipeline& pipeline, double f = 1, double b = 1, double w = 1) {
  const double v = pipeline.chunks();
  return {.time =
              [=](Pass pass, int, int) {
                return std::array{f, b, w}[static_cast<size_t>(pass)] / v;
              },
          .activations = [=](int, int) { return 1 / v; }};
}

double peak(const SimulatedStep& step) {
  return std::ranges::max(step.ranks, {}, &SimulatedRank::peak_activations).peak_activations;
}

std::string describe(const Pipeline& pipeline, int m) {
  return fmt::format("{} p={} v={} m={}", schedule_name(pipeline.schedule()), pipeline.ranks(),
                     pipeline.chunks(), m);
}

// Every schedule on up to `ranks` ranks, with up to `chunks` chunks where it has the choice.
std::vector<Pipeline> pipelines(int ranks, int chunks) {
  std::vector<Pipeline> all;
  for (int p = 1; p <= ranks; ++p) {
    for (Schedule schedule : kSchedules) all.emplace_back(schedule, p);
    for (int v = 2; v <= chunks; ++v) all.emplace_back(gpipe, p, v);
    for (int v = 3; v <= chunks; ++v) all.emplace_back(interleaved, p, v);
  }
  return all;
}

// Reads words such as "0F1", stage 0's forward pass of micro-batch 1, "0F1>2", its send to rank 2,
// and "0B1<2", a receive.
Actions actions(const std::string& text) {
  Actions list;
  std::istringstream in(text);
  for (Action action; in >> action.stage; action = {}) {
    action.pass = static_cast<Pass>(std::string_view("FBW").find(static_cast<char>(in.get())));
    in >> action.micro_batch;
    if (const int arrow = in.peek(); arrow == '>' || arrow == '<') {
      action.kind = arrow == '>' ? ActionKind::send : ActionKind::receive;
      in.ignore() >> action.peer;
    }
    list.push_back(action);
  }
  return list;
}

Actions computes(Actions list) {
  std::erase_if(list, [](const Action& action) { return action.kind != ActionKind::compute; });
  return list;
}

TEST(Pipeline, NamesRoundTrip) {
  for (Schedule schedule : kSchedules) EXPECT_EQ(parse_schedule(schedule_name(schedule)), schedule);
  EXPECT_EQ(parse_schedule("1f1b"), one_f_one_b);
  EXPECT_THAT([] { parse_schedule("zb"); },
              ThrowsMessage<InputError>(AllOf(HasSubstr("parallel.schedule=\"zb\""),
                                              HasSubstr("zb_h1, zbv, dualpipe_v"))));
}

TEST(Pipeline, ChunksFollowTheSchedule) {
  for (Schedule schedule : {gpipe, one_f_one_b, zb_h1})
    EXPECT_EQ(Pipeline(schedule, 3).stages(), 3);
  for (Schedule schedule : {interleaved, zbv, dualpipe_v}) {
    EXPECT_EQ(Pipeline(schedule, 3).stages(), 6);
  }
  EXPECT_EQ(Pipeline(one_f_one_b, 3, 4).schedule(), interleaved);
  EXPECT_EQ(Pipeline(interleaved, 3).rank_of(3), 0);
  EXPECT_EQ(Pipeline(zbv, 3).rank_of(3), 2);
  EXPECT_EQ(Pipeline(dualpipe_v, 3).rank_of(5), 0);

  const auto refused = [](Schedule schedule, int ranks, int chunks, const char* key) {
    EXPECT_THAT([&] { Pipeline(schedule, ranks, chunks); },
                ThrowsMessage<InputError>(HasSubstr(key)));
  };
  refused(zb_h1, 2, 2, "parallel.schedule=zb_h1 runs one stage on each rank, but parallel.vpp=2");
  refused(zbv, 2, 3, "parallel.vpp=3");
  refused(dualpipe_v, 2, 4, "parallel.schedule=dualpipe_v");
  refused(gpipe, 0, 1, "parallel.pp=0");
  refused(gpipe, 2, -1, "parallel.vpp=-1");
  refused(gpipe, 1 << 20, 1 << 20, "more than 4096 stages");
}

TEST(Schedules, MatchThePublishedTimesAndPeaks) {
  const std::tuple<Schedule, double, double> rows[] = {
      {gpipe, 33, 8}, {one_f_one_b, 33, 4}, {interleaved, 28.5, 5.5},
      {zb_h1, 27, 4}, {zbv, 25.5, 4},       {dualpipe_v, 25.5, 4.5}};
  for (const auto& [schedule, time, activations] : rows) {
    SCOPED_TRACE(schedule_name(schedule));
    const Pipeline pipeline(schedule, 4);
    const SimulatedStep step = simulate_step(pipeline, 8, equal_costs(pipeline));
    EXPECT_EQ(step.time, time);
    EXPECT_EQ(peak(step), activations);
    for (const SimulatedRank& rank : step.ranks) {
      EXPECT_EQ(rank.busy, 24);
      EXPECT_EQ(rank.idle, time - 24);
    }
  }
}

TEST(Schedules, FollowTheBubbleFormulas) {
  for (const Pipeline& pipeline : pipelines(7, 4)) {
    const int p = pipeline.ranks(), v = pipeline.chunks();
    for (int m = 1; m <= 3 * p + 1; ++m) {
      SCOPED_TRACE(describe(pipeline, m));
      const double f = 3, b = pipeline.is_v_shaped() ? 3 : 4, w = pipeline.is_v_shaped() ? 3 : 2;
      const SimulatedStep step = simulate_step(pipeline, m, equal_costs(pipeline, f, b, w));
      const auto expect_bubble = [&](bool applies, double bubble) {
        if (applies) {
          EXPECT_NEAR(step.time - m * (f + b + w), bubble, 1e-9);
        }
      };
      switch (pipeline.schedule()) {
        case gpipe:
          expect_bubble(v == 1 || m >= p, (p - 1) * (f + b + w) / v);
          EXPECT_NEAR(peak(step), m, 1e-9);
          break;
        case one_f_one_b:
          expect_bubble(true, (p - 1) * (f + b + w));
          for (int r = 0; r < p; ++r) EXPECT_EQ(step.ranks[r].peak_activations, std::min(p - r, m));
          break;
        case interleaved: {
          expect_bubble(m >= p, (p - 1) * (f + b + w) / v);
          const int groups = std::max(m / p, 1), group = (m + groups - 1) / groups;
          EXPECT_NEAR(peak(step) * v, std::min((v - 1) * group + 2 * p - 1, m * v), 1e-9);
          break;
        }
        case zb_h1:
          expect_bubble(m >= p, (p - 1) * (f + b - w));
          EXPECT_EQ(peak(step), std::min(p, m));
          break;
        case zbv:
          expect_bubble(m >= 2 * p - 1, (p - 1) * f / 2);
          EXPECT_EQ(peak(step), std::min(p, m));
          break;
        case dualpipe_v:
          expect_bubble(m >= 2 * p, (p - 1) * f / 2);
          EXPECT_EQ(peak(step), std::min<double>(p + 0.5, m));
          break;
      }
    }
  }
}

TEST(Schedules, ForwardPassesKeepThePipelineFull) {
  for (const Pipeline& pipeline : pipelines(5, 3)) {
    const int p = pipeline.ranks(), v = pipeline.chunks();
    for (int m = 1; m <= 3 * p; ++m) {
      SCOPED_TRACE(describe(pipeline, m));
      const SimulatedStep step = simulate_step(pipeline, forward_actions(pipeline, m), m,
                                               equal_costs(pipeline, v), StepKind::forward_only);
      // No order does better: the last rank of a V can neither start nor end the step.
      EXPECT_EQ(step.time, pipeline.is_v_shaped() ? 2 * m + 2 * (p - 1)
                                                  : std::max(v * m + p - 1, v * p + m - 1));
      EXPECT_EQ(peak(step), 1.0 / v);
    }
  }
}

TEST(Schedules, SoundForEveryCountOfMicroBatches) {
  for (const Pipeline& pipeline : pipelines(6, 4)) {
    for (int m = 0; m <= 4 * pipeline.ranks() + 1; ++m) {
      SCOPED_TRACE(describe(pipeline, m));
      const auto count = [](const std::vector<Actions>& lists) {
        size_t sum = 0;
        for (const Actions& list : lists) sum += computes(list).size();
        return sum;
      };
      const int passes = pipeline.splits_backward() ? 3 : 2;
      EXPECT_EQ(count(training_actions(pipeline, m)), passes * pipeline.stages() * m);
      EXPECT_EQ(count(forward_actions(pipeline, m)), pipeline.stages() * m);
    }
  }
}

// Whether the lists end if each compute first waits for all of its rank's posted transfers.
bool ends_despite_waits_for_the_device(const std::vector<Actions>& lists) {
  std::map<std::pair<int, int>, int> posted;
  std::vector<size_t> next(lists.size());
  const int ranks = static_cast<int>(lists.size());
  const auto all_are_met = [&](int rank) {
    for (int peer = 0; peer < ranks; ++peer) {
      if (posted[{rank, peer}] > posted[{peer, rank}]) return false;
    }
    return true;
  };
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < ranks; ++rank) {
      for (; next[rank] < lists[rank].size(); ++next[rank], moved = true) {
        const Action& action = lists[rank][next[rank]];
        if (action.kind != ActionKind::compute) {
          ++posted[{rank, action.peer}];
        } else if (!all_are_met(rank)) {
          break;
        }
      }
    }
  }
  return std::ranges::equal(next, lists, {}, {}, &Actions::size);
}

TEST(Schedules, EndEvenIfEveryComputeWaitsForTheWholeDevice) {
  for (const Pipeline& pipeline : pipelines(6, 4)) {
    for (int m = 0; m <= 3 * pipeline.ranks() + 1; ++m) {
      SCOPED_TRACE(describe(pipeline, m));
      EXPECT_TRUE(ends_despite_waits_for_the_device(training_actions(pipeline, m)));
      EXPECT_TRUE(ends_despite_waits_for_the_device(forward_actions(pipeline, m)));
    }
  }
}

// As if a rank could do nothing else from posting a transfer until its other end is posted.
bool ends_with_one_transfer_at_a_time(std::vector<Actions> lists) {
  for (Actions& list : lists) {
    std::erase_if(list, [](const Action& action) { return action.kind == ActionKind::compute; });
    std::ranges::reverse(list);
  }
  for (bool moved = true; moved;) {
    moved = false;
    for (int rank = 0; rank < std::ssize(lists); ++rank) {
      if (lists[rank].empty()) continue;
      Actions& other = lists[lists[rank].back().peer];
      if (other.empty() || other.back().peer != rank) continue;
      other.pop_back();
      lists[rank].pop_back();
      moved = true;
    }
  }
  return std::ranges::all_of(lists, &Actions::empty);
}

TEST(Schedules, AllRanksPostTheirTransfersInOneOrder) {
  for (const Pipeline& pipeline : pipelines(6, 4)) {
    for (int m = 0; m <= 3 * pipeline.ranks() + 1; ++m) {
      SCOPED_TRACE(describe(pipeline, m));
      EXPECT_TRUE(ends_with_one_transfer_at_a_time(training_actions(pipeline, m)));
      EXPECT_TRUE(ends_with_one_transfer_at_a_time(forward_actions(pipeline, m)));
    }
  }
}

// The step's time if data were simply there once computed, with no links at all.
double time_without_links(const Pipeline& pipeline, const std::vector<Actions>& lists,
                          const PassCosts& costs) {
  std::map<std::tuple<Pass, int, int>, double> ends;
  std::vector<double> clocks(lists.size());
  std::vector<size_t> next(lists.size());
  for (bool moved = true; moved;) {
    moved = false;
    for (size_t rank = 0; rank < lists.size(); ++rank) {
      for (; next[rank] < lists[rank].size(); ++next[rank], moved = true) {
        const auto& [kind, pass, stage, micro_batch, peer] = lists[rank][next[rank]];
        if (kind != ActionKind::compute) continue;
        const int source = pass == Pass::forward ? stage - 1 : stage + 1;
        if (pass != Pass::weights && source >= 0 && source < pipeline.stages()) {
          const auto found = ends.find({pass, source, micro_batch});
          if (found == ends.end()) break;
          clocks[rank] = std::max(clocks[rank], found->second);
        }
        clocks[rank] += costs.time(pass, stage, micro_batch);
        if (pass == Pass::backward && !pipeline.splits_backward()) {
          clocks[rank] += costs.time(Pass::weights, stage, micro_batch);
        }
        ends[{pass, stage, micro_batch}] = clocks[rank];
      }
    }
  }
  return std::ranges::max(clocks);
}

TEST(Schedules, LinksAgreeAndDelayNothingWhateverThePassesCost) {
  for (uint32_t seed = 0; seed < 300; ++seed) {
    std::mt19937 random(seed);
    const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
    const Schedule schedule = kSchedules[below(6)];
    const int p = 1 + below(12), m = below(4 * p + 2);
    const Pipeline pipeline(schedule, p, Pipeline(schedule).splits_backward() ? 1 : 1 + below(4));
    const StepKind kind = below(4) == 0 ? StepKind::forward_only : StepKind::training;
    SCOPED_TRACE(describe(pipeline, m));
    const auto lists =
        kind == StepKind::training ? training_actions(pipeline, m) : forward_actions(pipeline, m);

    // What each rank expects on each link, in the sender's words.
    std::map<std::pair<int, int>, std::vector<std::tuple<Pass, int, int>>> links;
    for (int rank = 0; rank < p; ++rank) {
      for (const auto& [kind, pass, stage, micro_batch, peer] : lists[rank]) {
        if (kind == ActionKind::compute) continue;
        const int sender =
            kind == ActionKind::send ? stage : stage + (pass == Pass::forward ? -1 : 1);
        links[{rank, peer}].emplace_back(pass, sender, micro_batch);
      }
    }
    for (const auto& [ends, order] : links) EXPECT_EQ(order, links.at({ends.second, ends.first}));

    std::vector<double> times(997);
    for (double& time : times) time = 1 + below(300);
    const PassCosts costs{.time = [&](Pass pass, int stage, int micro_batch) {
      return times[(static_cast<int>(pass) + 3 * stage + 149 * micro_batch) % times.size()];
    }};
    EXPECT_EQ(simulate_step(pipeline, lists, m, costs, kind).time,
              time_without_links(pipeline, lists, costs));
  }
}

TEST(Schedules, TakeThousandsOfPassesOnEachRank) {
  const Pipeline pipeline(interleaved, 32, 4);
  EXPECT_EQ(simulate_step(pipeline, 512, equal_costs(pipeline)).time, 3 * (512 + 31 / 4.0));
}

TEST(Simulator, ATransferTakesItsTurnOnTheLink) {
  const Pipeline pipeline(gpipe, 2);
  PassCosts costs = equal_costs(pipeline);
  // Transfers hide behind computes but for the first in each direction...
  costs.transfer_time = [](Pass, int, int) { return 0.5; };
  EXPECT_EQ(simulate_step(pipeline, 8, costs).time, 27 + 2 * 0.5);
  // ...until the link is the slowest part: 16 transfers, and both ranks' passes at either end.
  costs.transfer_time = [](Pass, int, int) { return 10; };
  EXPECT_EQ(simulate_step(pipeline, 8, costs).time, 160 + 2 * 3);
}

TEST(Simulator, MicroBatchesHoldWhatTheyWeigh) {
  const Pipeline pipeline(one_f_one_b, 2);
  PassCosts costs = equal_costs(pipeline);
  costs.activations = [](int, int micro_batch) { return std::array{7, 300, 1, 302}[micro_batch]; };
  const SimulatedStep step = simulate_step(pipeline, 4, costs);
  EXPECT_EQ(step.ranks[0].peak_activations, 307);
  EXPECT_EQ(step.ranks[1].peak_activations, 302);
}

void expect_rejected(const Pipeline& pipeline, int m, const std::vector<std::string>& texts,
                     const std::string& message) {
  std::vector<Actions> lists(texts.size());
  std::ranges::transform(texts, lists.begin(), actions);
  EXPECT_THAT([&] { check_actions(pipeline, lists, m); },
              ThrowsMessage<ScheduleError>(HasSubstr(message)));
}

TEST(Checker, RejectsTheSendFirstSplit) {
  const Pipeline pipeline(one_f_one_b, 2);
  const std::string first = "0F0 0F0>1 0F1 0F1>1 0B0<1 0B0 0B1<1 0B1";
  EXPECT_NO_THROW(check_actions(
      pipeline, {actions(first), actions("1F0<0 1F0 1B0 1F1<0 1B0>0 1F1 1B1 1B1>0")}, 2));
  expect_rejected(pipeline, 2, {first, "1F0<0 1F0 1B0 1B0>0 1F1<0 1F1 1B1 1B1>0"},
                  "deadlock:\n"
                  "  rank 0 waits to run backward(stage 0, micro-batch 0)\n"
                  "  rank 1 waits to run forward(stage 1, micro-batch 1)\n"
                  "  rank 0's send forward(stage 0, micro-batch 1) to rank 1 is not met\n"
                  "  rank 1's send backward(stage 1, micro-batch 0) to rank 0 is not met");
}

TEST(Checker, RejectsWhatOnlyTagsOrBuffersWouldAllow) {
  const Pipeline pipeline(gpipe, 2);
  const std::string last = "1F0<0 1F1<0 1F0 1F1 1B0 1B0>0 1B1 1B1>0";
  expect_rejected(pipeline, 2, {"0F0 0F1 0F1>1 0F0>1 0B0<1 0B1<1 0B0 0B1", last},
                  "rank 0's send forward(stage 0, micro-batch 1) to rank 1 meets rank 1's receive "
                  "for forward(stage 1, micro-batch 0) from rank 0");
  // A receive that is posted too early blocks the send behind it.
  expect_rejected(pipeline, 2, {"0B0<1 0F0 0F0>1 0F1 0F1>1 0B1<1 0B0 0B1", last}, "deadlock");
  // Both ends agree on the link, but each waits for a pass that the other has yet to reach.
  expect_rejected(pipeline, 2, {"0F0 0F0>1 0B0<1 0B0 0F1 0F1>1 0B1<1 0B1", last}, "deadlock");
}

TEST(Checker, NamesTheFaultInAList) {
  const std::pair<const char*, const char*> cases[] = {
      {"0F0 0F0>1 0B0<1 0B0", "rank 0: weights(stage 0, micro-batch 0) is missing"},
      {"0F0 0B0<1 0B0 0W0", "send forward(stage 0, micro-batch 0) to rank 1 is missing"},
      {"0F0 0F0", "comes twice"},
      {"0F1", "is no part of this step"},
      {"2F0", "is no part of this step"},
      {"1F0", "belongs to another rank"},
      {"0F0>1", "comes before its pass"},
      {"0F0 0F0>2", "names the wrong peer"},
      {"0F0<1", "has no other end"},
      {"0F0 0B0", "has no receive before it"},
      {"0B0<1 0B0", "comes before its forward pass"},
      {"0F0 0W0", "comes before its backward pass"}};
  for (const auto& [first, message] : cases) {
    expect_rejected(Pipeline(zb_h1, 2), 1, {first, "1F0<0 1F0 1B0 1B0>0 1W0"}, message);
  }
  expect_rejected(Pipeline(gpipe, 1), 2, {"0F1"}, "comes before an earlier micro-batch");
  expect_rejected(Pipeline(gpipe, 1), 1, {"0F0 0B0 0W0"}, "is no part of this step");
  expect_rejected(Pipeline(zbv, 1), 1, {"1F0"}, "comes before the stage that feeds it");
  expect_rejected(Pipeline(gpipe, 2), 0, {""}, "2 ranks");
}

TEST(Checker, MissesNoLostRepeatedOrCrossedAction) {
  for (const Pipeline& pipeline : pipelines(3, 2)) {
    const int m = 3;
    SCOPED_TRACE(describe(pipeline, m));
    const std::vector<Actions> sound = training_actions(pipeline, m);
    for (size_t rank = 0; rank < sound.size(); ++rank) {
      for (int i = 0; i < std::ssize(sound[rank]); ++i) {
        const auto expect_rejected_after = [&](const auto& edit) {
          std::vector<Actions> lists = sound;
          edit(lists[rank]);
          EXPECT_THROW(check_actions(pipeline, lists, m), ScheduleError);
        };
        const Action& action = sound[rank][i];
        expect_rejected_after([&](Actions& list) { list.erase(list.begin() + i); });
        expect_rejected_after([&](Actions& list) { list.push_back(action); });
        for (int j = 0; j < i && action.kind != ActionKind::compute; ++j) {
          if (sound[rank][j].peer != action.peer) continue;
          expect_rejected_after([&](Actions& list) { std::swap(list[i], list[j]); });
        }
      }
    }
  }
}

}  // namespace
}  // namespace treadle
