#include "sampler/batcher.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace treadle {
namespace {

using Place = PrefixCache::Place;

// Each run before this one, from the first on, as far as it is used.
std::vector<Place> path_to(const PrefixCache::Run& run) {
  std::vector<Place> path;
  for (Place place = run.parent; place.run; place = place.run->parent) path.push_back(place);
  std::ranges::reverse(path);
  return path;
}

bool is_computed(Place place) { return !place.run || place.run->held.length >= place.length; }

std::vector<int16_t> routing_of(const PrefixCache::Run& run) {
  std::vector<int16_t> routing;
  const int64_t width = std::ssize(run.routing) / run.held.length;
  for (const auto& [earlier, length] : path_to(run))
    routing.insert(routing.end(), earlier->routing.begin(),
                   earlier->routing.begin() + length * width);
  routing.insert(routing.end(), run.routing.begin(), run.routing.end());
  return routing;
}

}  // namespace

Batcher::Batcher(const SamplerOptions& options, int64_t position_limit, CacheSlots slots)
    : options_(options),
      position_limit_(position_limit),
      cache_(std::move(slots)),
      wanted_(cache_.slots.pages_for(0, 0)),
      least_(wanted_) {}

void Batcher::submit(int64_t id, Request request) {
  const int64_t length = std::ssize(request.prompt), n = request.settings.n;
  int64_t& max_tokens = request.settings.max_tokens;
  max_tokens = std::min(max_tokens, position_limit_ - length);
  const CacheSlots& slots = cache_.slots;
  CacheSlots::Pages most = slots.pages_for(length - 1, options_.micro_batch_tokens);
  const CacheSlots::Pages each = slots.pages_for(max_tokens, 1);
  // Once it has been set aside, its shared run has the drawn tokens too.
  const CacheSlots::Pages again = slots.pages_for(length + max_tokens, options_.micro_batch_tokens);
  for (size_t pool = 0; pool < most.size(); ++pool) {
    const int64_t alone = pool == 0 ? again[pool] + 1 : again[pool] + each[pool];
    least_[pool] = std::max(least_[pool], alone);
    wanted_[pool] += most[pool] += n * each[pool];
  }
  jobs_[id] = {std::move(request), next_number_, n, std::move(most)};
  for (int64_t member = 0; member < n; ++member) {
    sequences_[next_number_] = {id};
    waiting_.insert(next_number_++);
  }
}

void Batcher::abort(int64_t id) {
  if (!jobs_.contains(id)) return;
  const int64_t first = jobs_.at(id).first_sequence, n = jobs_.at(id).request.settings.n;
  for (int64_t number = first; number < first + n; ++number) {
    if (sequences_.contains(number)) remove(number);
  }
}

void Batcher::start(int64_t number) {
  Sequence& sequence = sequences_.at(number);
  Tokens tokens = jobs_.at(sequence.job).request.prompt;
  tokens.insert(tokens.end(), sequence.drawn.begin(), sequence.drawn.end());
  const auto earlier = std::span(tokens).first(tokens.size() - 1), last = std::span(tokens).last(1);
  const Place found = cache_.find(earlier);
  if (found.position() == std::ssize(earlier)) {
    sequence.own = &cache_.add(found, last);
  } else {
    Run& rest = cache_.add(found, earlier.subspan(found.position()));
    cache_.share(rest);
    sequence.own = &cache_.add({&rest, std::ssize(rest.tokens)}, last);
    cache_.release(rest);
  }
  running_.insert(waiting_.extract(number));
}

void Batcher::set_aside(int64_t number) {
  Run& own = *std::exchange(sequences_.at(number).own, nullptr);
  cache_.share(own);
  cache_.release(own);
  waiting_.insert(running_.extract(number));
}

void Batcher::remove(int64_t number) {
  if (running_.contains(number)) set_aside(number);
  waiting_.erase(number);
  is_full_ = false;
  const auto job = jobs_.find(sequences_.extract(number).mapped().job);
  if (--job->second.unfinished > 0) return;
  for (size_t pool = 0; pool < wanted_.size(); ++pool) wanted_[pool] -= job->second.most[pool];
  jobs_.erase(job);
}

void Batcher::clear_cache() {
  segments_.clear();
  drawing_.clear();
  while (!running_.empty()) set_aside(*running_.begin());
  cache_.drop_unused();
}

bool Batcher::add_tokens(Place end, DecodeBatch& batch) {
  Run& run = *end.run;
  const int64_t first = run.held.length + run.planned;
  if (first >= end.length) return true;
  // A state is handed on only from one pass to the next.
  if (cache_.slots.has_states() && (run.planned > 0 || !is_computed(run.parent))) return false;
  const int64_t count =
      std::min(end.length - first, options_.micro_batch_tokens - std::ssize(batch.tokens));
  if (count == 0) return false;
  if (!cache_.cover(run, first + count)) {
    is_full_ = true;
    return false;
  }

  std::vector<CacheSlots::Part> path;
  for (const auto& [earlier, length] : path_to(run)) path.push_back({&earlier->held, length});
  const RowRange rows{static_cast<int32_t>(batch.tokens.size()), static_cast<int32_t>(count)};
  cache_.slots.add_segment(rows, path, run.held, first, batch);
  for (int64_t index = first; index < first + count; ++index) {
    batch.tokens.push_back(run.tokens[index]);
    batch.positions.push_back(static_cast<int32_t>(run.start + index));
  }
  run.planned += count;
  segments_.emplace_back(&run, count);
  return first + count == end.length;
}

bool Batcher::add_draw(int64_t number, DecodeBatch& batch) {
  const Sequence& sequence = sequences_.at(number);
  if (!add_tokens({sequence.own, std::ssize(sequence.own->tokens)}, batch)) return false;
  const Job& job = jobs_.at(sequence.job);
  const Request& request = job.request;
  const SamplingSettings& s = request.settings;
  const auto member = static_cast<uint64_t>(request.first_member + number - job.first_sequence);
  batch.draws.add(static_cast<int32_t>(batch.tokens.size()) - 1, 0);
  batch.uniforms.push_back(uniform_for({s.seed, s.step, static_cast<uint64_t>(request.index),
                                        member, request.first_token + sequence.drawn.size()}));
  const bool is_greedy = s.temperature == 0;
  batch.rules.insert(batch.rules.end(),
                     {is_greedy ? 1 : s.temperature, is_greedy ? 1 : static_cast<double>(s.top_k),
                      s.top_p, s.min_p});
  drawing_.push_back(number);
  return true;
}

bool Batcher::add_prefill(int64_t number, DecodeBatch& batch) {
  const size_t before = batch.tokens.size();
  const bool is_whole = std::ranges::all_of(path_to(*sequences_.at(number).own),
                                            [&](Place place) { return add_tokens(place, batch); });
  batch.has_prefill |= batch.tokens.size() > before;
  return is_whole && add_draw(number, batch);
}

void Batcher::fill(DecodeBatch& batch) {
  const auto has_room = [&] { return std::ssize(batch.tokens) < options_.micro_batch_tokens; };
  std::vector<int64_t> prefilling;
  for (auto next = running_.begin(); next != running_.end(); ++next) {
    if (!is_computed(sequences_.at(*next).own->parent)) {
      prefilling.push_back(*next);
      continue;
    }
    while (has_room() && !add_draw(*next, batch) && *next != *running_.rbegin())
      set_aside(*running_.rbegin());
  }
  for (int64_t number : prefilling) add_prefill(number, batch);
  const int64_t most = std::min(options_.max_sequences, options_.micro_batch_tokens);
  while (!waiting_.empty() && std::ssize(running_) < most && has_room() &&
         (!is_full_ || running_.empty())) {
    const int64_t number = *waiting_.begin();
    start(number);
    add_prefill(number, batch);
  }
}

DecodeBatch Batcher::next_batch() {
  cache_.slots.reserve(wanted_, least_);
  DecodeBatch batch;
  cache_.slots.begin(batch);
  fill(batch);
  if (batch.tokens.empty() && has_work()) {
    // Each holds pages that another needs. The oldest has room if it starts afresh, alone.
    clear_cache();
    is_full_ = true;
    fill(batch);
  }
  return batch;
}

void Batcher::accept(std::span<Draw> draws, std::span<const int32_t> routing) {
  int64_t tokens = 0;
  for (const auto& [run, count] : segments_) tokens += count;
  auto next = routing.begin();
  for (const auto& [run, count] : std::exchange(segments_, {})) {
    for (const auto end = next + count * std::ssize(routing) / tokens; next != end; ++next)
      run->routing.push_back(static_cast<int16_t>(*next));
    // A window's pages go back only once all of the run's segments are counted.
    if (run->planned > 0) cache_.slots.advance(run->held, std::exchange(run->planned, 0));
  }
  Draw* draw = draws.data();
  for (int64_t number : std::exchange(drawing_, {})) {
    Sequence& sequence = sequences_.at(number);
    const Job& job = jobs_.at(sequence.job);
    draw->request = sequence.job;
    draw->member = number - job.first_sequence;
    sequence.drawn.push_back(draw->token);
    sequence.own->tokens.push_back(draw->token);
    if (std::ranges::count(job.request.settings.stop_tokens, draw->token) > 0) {
      draw->finish = FinishReason::stop;
    } else if (std::ssize(sequence.drawn) == job.request.settings.max_tokens) {
      draw->finish = FinishReason::length;
    }
    if (draw->finish) {
      draw->routing = routing_of(*sequence.own);
      remove(number);
    }
    ++draw;
  }
}

}  // namespace treadle
