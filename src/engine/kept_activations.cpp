#include "engine/kept_activations.h"

#include <algorithm>

#include "backends/arena.h"

namespace treadle {
namespace {

constexpr int32_t kNoRow = -1;
constexpr double kMostTokens = 1 << 30;  // Slots are 32-bit.

Sizes sizes_of(Tape::Extent room) {
  return {{kept::kTokens, room.tokens + 1}, {kept::kRows, room.rows + 1}};
}

double bytes_of(const KeptNodes& nodes, Tape::Extent room) {
  const Sizes sizes = sizes_of(room);
  double bytes = 0;
  for (const auto& [name, type] : nodes.tables) {
    bytes += 1.0 * type.dim(0).size(sizes) * type.width() * dtype_bytes(type.dtype());
  }
  return bytes;
}

}  // namespace

Tape::Tape(const KeptNodes& nodes, Extent room) : room_(room) {
  const Sizes sizes = sizes_of(room);
  for (const auto& [name, type] : nodes.tables) {
    tables_[name] = Arena::shared()->allocate(type.shape(sizes), scalar_type(type.dtype()));
  }
}

int64_t Tape::bytes() const {
  int64_t total = 0;
  for (const auto& [name, table] : tables_) total += static_cast<int64_t>(table.nbytes());
  return total;
}

void Tape::feed_tables(Feed& feed, const std::vector<int32_t>& slots,
                       const std::vector<int32_t>& row_slots) const {
  for (const auto& [name, table] : tables_) feed.inputs[name] = table;
  for (const auto& [symbol, size] : sizes_of(room_)) feed.sizes[symbol] = size;
  feed.inputs[kept::kSlots] = to_tensor(slots);
  feed.inputs[kept::kRowSlots] = to_tensor(row_slots);
}

void Tape::feed_sampler(Feed& feed, const Tokens& tokens, std::span<const int32_t> cache_slots,
                        const Targets& draws) {
  std::vector<int32_t> slots = index_.add(tokens, cache_slots, feed.layout), row_slots;
  row_of_token_.resize(index_.size(), kNoRow);
  for (int32_t row : draws.rows) {
    int32_t& own = row_of_token_[slots[row]];
    if (own == kNoRow) own = static_cast<int32_t>(rows_++);
    row_slots.push_back(std::min(own, static_cast<int32_t>(room_.rows)));
  }
  for (int32_t& slot : slots) slot = std::min(slot, static_cast<int32_t>(room_.tokens));
  feed_tables(feed, slots, row_slots);
}

bool Tape::feed_trainer(RankBatch& batch) const {
  const std::optional<std::vector<int32_t>> slots = index_.find(batch.whole.forest);
  const auto lie_below = [](const std::vector<int32_t>& list, int64_t end) {
    return std::ranges::all_of(list, [&](int32_t slot) { return slot >= 0 && slot < end; });
  };
  if (!slots || !lie_below(*slots, std::min(room_.tokens, committed_.tokens))) return false;
  std::vector<int32_t> row_slots;
  row_slots.reserve(batch.whole.targets.rows.size());
  for (int32_t row : batch.whole.targets.rows) row_slots.push_back(row_of_token_[(*slots)[row]]);
  if (!lie_below(row_slots, std::min(room_.rows, committed_.rows))) return false;
  feed_tables(batch.feed, *slots, row_slots);
  return true;
}

bool KeptActivations::feed_trainer(int64_t revision, std::span<RankBatch> batches) const {
  return revision == revision_ && std::ranges::all_of(batches, [&](RankBatch& batch) {
           return std::ranges::any_of(tapes_,
                                      [&](const auto& tape) { return tape->feed_trainer(batch); });
         });
}

Recorder::Recorder(const std::weak_ptr<KeptActivations>& kept, int64_t revision,
                   const Extent& extent)
    : kept_(kept.lock()), most_drawn_(extent.most_drawn) {
  if (!kept_ || extent.prompts == 0) return;
  if (std::exchange(kept_->revision_, revision) != revision) kept_->clear();
  const auto room_for = [&](int64_t drawn) {
    return Tape::Extent{extent.prompt_tokens + drawn, extent.prompts + drawn};
  };
  const double budget = kept_->budget_bytes_, fixed = bytes_of(kept_->nodes_, room_for(0));
  const double affordable =
      std::min((budget - fixed) / (bytes_of(kept_->nodes_, room_for(1)) - fixed), kMostTokens);
  if (affordable < kept_->drawn_share_ * most_drawn_) return;
  const Tape::Extent room = room_for(static_cast<int64_t>(std::min(most_drawn_, affordable)));

  // Older tapes make way: they may be an evaluation's.
  std::deque<std::shared_ptr<Tape>>& tapes = kept_->tapes_;
  double total = bytes_of(kept_->nodes_, room);
  for (const auto& tape : tapes) total += tape->bytes();
  for (; total > budget && !tapes.empty(); tapes.pop_front()) total -= tapes.front()->bytes();
  tape_ = tapes.emplace_back(std::make_shared<Tape>(kept_->nodes_, room));
}

void Recorder::feed(Feed& feed, const Tokens& tokens, std::span<const int32_t> cache_slots,
                    const Targets& draws) {
  if (tape_) tape_->feed_sampler(feed, tokens, cache_slots, draws);
}

void Recorder::commit(int64_t drawn) {
  drawn_ += drawn;
  if (tape_) tape_->commit();
}

void Recorder::finish() {
  if (kept_ && most_drawn_ > 0) kept_->drawn_share_ = std::min(drawn_ / most_drawn_, 1.0);
  *this = {};
}

}  // namespace treadle
