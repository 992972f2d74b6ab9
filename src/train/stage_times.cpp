#include "train/stage_times.h"

namespace treadle {
namespace {

enum Column { kRun, kKind, kStage, kMicroBatch, kBegin, kEnd, kColumns };

// By member, as rows of equal length.
Tensor gather_rows(const RankPlacement& placement, const Ranks& ranks,
                   const std::vector<double>& own) {
  Tensor all = at::empty({std::ssize(ranks), std::ssize(own)}, at::kDouble);
  placement.world.all_gather(ranks, all, to_tensor(own)).wait("collecting the stages' times");
  return all;
}

// What to add to a rank's times, given when it and the first rank entered and left a collective.
// Nobody leaves before all have entered, and if that allows it, the clocks are taken to be one.
double clock_offset(std::span<const double> first, std::span<const double> own) {
  return first[0] <= own[1] && own[0] <= first[1] ? 0 : first[1] - own[1];
}

}  // namespace

void StageTimes::add(std::span<const PassSpan> spans, int micro_batches) {
  for (const PassSpan& span : spans) {
    rows_.insert(rows_.end(), {1.0 * runs_, static_cast<double>(span.kind), 1.0 * span.stage,
                               1.0 * (micro_batches_ + span.micro_batch), span.begin, span.end});
  }
  ++runs_;
  micro_batches_ += micro_batches;
}

PipelineTimes StageTimes::gather(const RankPlacement& placement) const {
  if (placement.mesh().pp == 1) return {};
  const Ranks ranks = placement.group(Axis::pp);
  const double entered = monotonic_seconds();
  const Tensor lengths = gather_rows(placement, ranks, {static_cast<double>(rows_.size())});
  std::vector<double> own = {entered, monotonic_seconds()};
  own.insert(own.end(), rows_.begin(), rows_.end());
  own.resize(2 + lengths.max().item<int64_t>());
  const Tensor all = gather_rows(placement, ranks, own);

  PipelineTimes times;
  std::map<double, std::pair<double, double>> runs;
  double busy = 0, total = 0;
  for (int member = 0; member < std::ssize(ranks); ++member) {
    const std::span<const double> list =
        elements<double>(all[member]).first(2 + lengths[member].item<int64_t>());
    const double offset = clock_offset(elements<double>(all[0]), list);
    for (auto row = list.subspan(2); !row.empty(); row = row.subspan(kColumns)) {
      const PassSpan span{static_cast<PassSpan::Kind>(row[kKind]),
                          ranks[member],
                          static_cast<int>(row[kStage]),
                          static_cast<int>(row[kMicroBatch]),
                          row[kBegin] + offset,
                          row[kEnd] + offset};
      times.spans.push_back(span);
      if (span.kind == PassSpan::Kind::wait) continue;
      busy += span.end - span.begin;
      auto& [begin, end] = runs.try_emplace(row[kRun], span.begin, span.end).first->second;
      begin = std::min(begin, span.begin);
      end = std::max(end, span.end);
    }
  }
  for (const auto& [run, window] : runs)
    total += (window.second - window.first) * placement.mesh().pp;
  if (total > 0) times.idle_share = 1 - busy / total;
  return times;
}

}  // namespace treadle
