#include "schedule/orders.h"

#include <algorithm>
#include <array>
#include <deque>

namespace treadle {
namespace {

// Writes one rank's passes, each on its chunk's next micro-batch.
//
// Passes beyond the last micro-batch are left out. Micro-batches do not depend on each other, so
// what remains of a sound order is sound, and is no slower and no larger. A pattern that needs many
// micro-batches therefore serves for few.
class OrderWriter {
 public:
  OrderWriter(const Pipeline& pipeline, int rank, int micro_batches)
      : pipeline_(pipeline), rank_(rank), micro_batches_(micro_batches), next_(pipeline.chunks()) {}

  void forward(int chunk) { write(Pass::forward, chunk); }

  void backward(int chunk) {
    write(Pass::backward, chunk);
    if (pipeline_.splits_backward()) owed_.push_back(chunk);
  }

  // The weight gradients that have waited longest.
  void weights() {
    if (owed_.empty()) return;
    write(Pass::weights, owed_.front());
    owed_.pop_front();
  }

  // A backward pass, after which at most `delay` weight gradients still wait.
  void backward_and_weights(int chunk, int delay = 0) {
    backward(chunk);
    if (std::ssize(owed_) > delay) weights();
  }

  Actions finish() {
    while (!owed_.empty()) weights();
    return std::move(actions_);
  }

 private:
  void write(Pass pass, int chunk) {
    const int micro_batch = next_[chunk][static_cast<size_t>(pass)]++;
    if (micro_batch >= micro_batches_) return;
    actions_.push_back({ActionKind::compute, pass, pipeline_.stage_of(rank_, chunk), micro_batch});
  }

  const Pipeline& pipeline_;
  int rank_;
  int micro_batches_;
  std::vector<std::array<int, 3>> next_;  // By chunk and pass.
  std::deque<int> owed_;                  // Chunks, one for each weight gradient that waits.
  Actions actions_;
};

// Below, p counts ranks, r is this rank, v counts its chunks and m counts micro-batches.

// Micro-batches go round the ranks in groups, a whole group through one chunk before the next. A
// group below p would leave the ring partly empty, so the remainder is spread over the groups.
struct Laps {
  std::vector<int> chunks;  // Of each forward pass.
  int largest_group = 0;
};

Laps laps_in_groups(int p, int v, int m) {
  const int groups = std::max(m / p, 1);
  Laps laps;
  for (int group = 0; group < groups; ++group) {
    const int size = m / groups + (group < m % groups ? 1 : 0);
    laps.largest_group = std::max(laps.largest_group, size);
    for (int chunk = 0; chunk < v; ++chunk) laps.chunks.insert(laps.chunks.end(), size, chunk);
  }
  return laps;
}

void gpipe(OrderWriter& out, int v, int m) {
  for (int i = 0; i < v * m; ++i) out.forward(i / m);
  for (int i = 0; i < v * m; ++i) out.backward(v - 1 - i / m);
}

// With a split backward pass this is ZB-H1: the memory that 1F1B leaves unused on rank r holds r
// delayed weight gradients.
void one_f_one_b(OrderWriter& out, int p, int r, int m) {
  for (int i = 0; i < p - r - 1; ++i) out.forward(0);
  for (int i = 0; i < m; ++i) {
    out.forward(0);
    out.backward_and_weights(0, r);
  }
}

void interleaved(OrderWriter& out, int p, int r, int v, int m) {
  const Laps laps = laps_in_groups(p, v, m);
  const int passes = v * m;
  const int warm_up = std::min(2 * (p - r - 1) + (v - 1) * laps.largest_group, passes);
  for (int i = 0; i < warm_up + passes; ++i) {
    if (i < passes) out.forward(laps.chunks[i]);
    if (i >= warm_up) out.backward(v - 1 - laps.chunks[i - warm_up]);
  }
}

// The chunks of a V: one on the way down the ranks, one on the way back up.
constexpr int kDown = 0, kUp = 1;

void zbv(OrderWriter& out, int p, int r, int m) {
  for (int i = 0; i < 2 * (p - r) - 1; ++i) out.forward(kDown);
  for (int i = 0; i < r; ++i) {
    out.forward(kUp);
    out.forward(kDown);
  }
  // The rank is now one pass short of its peak, and releases one for each that it adds.
  for (int i = 0; i < std::max(m, 2 * p - 1) - r; ++i) {
    if (i >= p - r) {
      out.forward(kDown);
      out.backward_and_weights(kDown);
    }
    out.forward(kUp);
    out.backward_and_weights(kUp);
  }
  // Input gradients go first, since other ranks wait for them.
  for (int i = 0; i < r; ++i) {
    out.backward(kDown);
    out.backward(kUp);
  }
  for (int i = 0; i < p - r; ++i) out.backward_and_weights(kDown);
}

// DualPipe runs a forward pass of one chunk together with a backward pass of the other. Here they
// take turns, and each sends its output as soon as it has it.
void dualpipe_v(OrderWriter& out, int p, int r, int m) {
  const int below = p - r - 1;
  for (int i = 0; i < 2 * below; ++i) out.forward(kDown);
  for (int i = 0; i <= r; ++i) {
    out.forward(kDown);
    out.forward(kUp);
  }
  for (int i = 0; i < below; ++i) {
    out.backward_and_weights(kUp);
    out.forward(kUp);
  }
  for (int i = 0; i < std::max(m, 2 * p) - p; ++i) {
    out.forward(kDown);
    out.backward_and_weights(kUp);
    out.forward(kUp);
    out.backward_and_weights(kDown);
  }
  // No forward pass is left. The later half of these delay their weight gradients.
  for (int i = 0; i < 2 * (r + 1); ++i) {
    const int chunk = i % 2 == 0 ? kUp : kDown;
    out.backward(chunk);
    if (i <= r) out.weights();
  }
  for (int i = 0; i < below; ++i) {
    out.weights();
    out.backward(kDown);
  }
}

void forward_only(OrderWriter& out, const Pipeline& pipeline, int r, int m) {
  const int p = pipeline.ranks();
  if (!pipeline.is_v_shaped()) {
    for (int chunk : laps_in_groups(p, pipeline.chunks(), m).chunks) out.forward(chunk);
    return;
  }
  // A micro-batch enters on every second beat, and the two arms of the V fill each other's gaps.
  for (int i = 0; i < p - r - 1; ++i) out.forward(kDown);
  for (int i = 0; i < m; ++i) {
    out.forward(kDown);
    out.forward(kUp);
  }
}

}  // namespace

Actions compute_order(const Pipeline& pipeline, int rank, int micro_batches, StepKind kind) {
  const int p = pipeline.ranks(), v = pipeline.chunks(), m = micro_batches;
  OrderWriter out(pipeline, rank, m);
  if (kind == StepKind::forward_only) {
    forward_only(out, pipeline, rank, m);
    return out.finish();
  }
  switch (pipeline.schedule()) {
    case Schedule::gpipe: gpipe(out, v, m); break;
    case Schedule::one_f_one_b:
    case Schedule::zb_h1: one_f_one_b(out, p, rank, m); break;
    case Schedule::interleaved: interleaved(out, p, rank, v, m); break;
    case Schedule::zbv: zbv(out, p, rank, m); break;
    case Schedule::dualpipe_v: dualpipe_v(out, p, rank, m); break;
  }
  return out.finish();
}

}  // namespace treadle
