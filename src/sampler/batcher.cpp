#include "sampler/batcher.h"

#include <algorithm>
#include <utility>

#include "base/random.h"

namespace treadle {

Batcher::Batcher(std::vector<Tokens> prompts, SamplingOptions options, int64_t position_limit,
                 const SlotBytes& slot_bytes, double cache_bytes, int64_t index_step)
    : prompts_(std::move(prompts)),
      options_(std::move(options)),
      position_limit_(position_limit),
      index_step_(index_step),
      cache_(slot_bytes, cache_bytes, all_needs()) {}

int64_t Batcher::max_tokens_after(const Tokens& prompt) const {
  return std::min(options_.max_tokens, position_limit_ - std::ssize(prompt));
}

// A completion's last token is never fed back, so it needs no slot.
CacheSlots::GroupNeed Batcher::need_of(const Tokens& prompt) const {
  return {{std::ssize(prompt), options_.micro_batch_tokens},
          {max_tokens_after(prompt) - 1, 1},
          options_.n};
}

std::vector<CacheSlots::GroupNeed> Batcher::all_needs() const {
  std::vector<CacheSlots::GroupNeed> needs;
  needs.reserve(prompts_.size());
  for (const Tokens& prompt : prompts_) needs.push_back(need_of(prompt));
  return needs;
}

// Older groups' completions start first. A group enters with one running, so it can always finish.
void Batcher::admit() {
  const int64_t max_running = std::min(options_.max_sequences, options_.micro_batch_tokens);
  const auto start_one = [&](ActiveGroup& active, CacheSlots::Need prompt) {
    if (running_ == max_running || !cache_.promise({active.need.completion, prompt})) return false;
    ++active.running;
    ++running_;
    return true;
  };
  const auto start_waiting = [&](ActiveGroup& active) {
    while (active.running < active.unfinished) {
      if (!start_one(active, {})) return false;
    }
    return true;
  };

  if (!std::ranges::all_of(active_, start_waiting)) return;
  while (next_prompt_ < prompts_.size()) {
    Tokens& prompt = prompts_[next_prompt_];
    ActiveGroup active{
        .max_tokens = max_tokens_after(prompt), .need = need_of(prompt), .unfinished = options_.n};
    if (!start_one(active, active.need.prompt)) return;
    active.group = {std::move(prompt), std::vector<Completion>(options_.n),
                    options_.first_index + index_step_ * static_cast<int64_t>(next_prompt_++)};
    active.sequences.resize(options_.n);
    if (!start_waiting(active_.emplace_back(std::move(active)))) return;
  }
}

void Batcher::add_draw(ActiveGroup& active, int64_t member, DecodeBatch& batch) {
  batch.draws.add(static_cast<int32_t>(batch.tokens.size()) - 1, 0);
  batch.uniforms.push_back(
      uniform_for({options_.seed, options_.step, static_cast<uint64_t>(active.group.index),
                   static_cast<uint64_t>(member), active.group.completions[member].ids.size()}));
  drawing_.emplace_back(&active, member);
}

void Batcher::add_decode(ActiveGroup& active, DecodeBatch& batch) {
  int64_t left = active.running;
  for (int64_t member = 0; member < options_.n && left > 0; ++member) {
    Sequence& sequence = active.sequences[member];
    if (sequence.done) continue;
    --left;
    const Tokens& ids = active.group.completions[member].ids;
    cache_.add_segment({static_cast<int32_t>(batch.tokens.size()), 1}, &active.prompt,
                       sequence.held, batch);
    batch.tokens.push_back(ids.back());
    routes_.push_back(&sequence.routing);
    batch.positions.push_back(static_cast<int32_t>(active.prompt.length + sequence.held.length));
    add_draw(active, member, batch);
  }
}

void Batcher::add_prefill(ActiveGroup& active, DecodeBatch& batch) {
  const Tokens& prompt = active.group.prompt;
  active.prefilling = std::min(std::ssize(prompt) - active.prompt.length,
                               options_.micro_batch_tokens - std::ssize(batch.tokens));
  if (active.prefilling == 0) return;
  batch.has_prefill = true;
  const int64_t end = active.prompt.length + active.prefilling;
  cache_.add_segment(
      {static_cast<int32_t>(batch.tokens.size()), static_cast<int32_t>(active.prefilling)}, nullptr,
      active.prompt, batch);
  for (int64_t position = active.prompt.length; position < end; ++position) {
    batch.tokens.push_back(prompt[position]);
    routes_.push_back(&active.group.routing);
    batch.positions.push_back(static_cast<int32_t>(position));
  }
  if (end < std::ssize(prompt)) return;
  for (int64_t member = 0; member < options_.n; ++member) add_draw(active, member, batch);
}

DecodeBatch Batcher::next_batch() {
  admit();
  drawing_.clear();
  routes_.clear();
  DecodeBatch batch;
  cache_.begin(batch);
  for (ActiveGroup& active : active_) {
    if (active.prompt.length == std::ssize(active.group.prompt)) add_decode(active, batch);
  }
  for (ActiveGroup& active : active_) add_prefill(active, batch);
  return batch;
}

// A prompt that is whole needs no more of a window's cache than the window.
void Batcher::end_prefill_pass(ActiveGroup& active) {
  cache_.advance(active.prompt, std::exchange(active.prefilling, 0));
  if (active.prompt.length < active.need.prompt.tokens) return;
  cache_.withdraw(active.need.prompt);
  active.need.prompt.at_once = 0;
  cache_.promise({active.need.prompt});
}

void Batcher::finish(ActiveGroup& active, int64_t member, FinishReason reason) {
  active.group.completions[member].finish_reason = reason;
  active.sequences[member].done = true;
  cache_.release(active.sequences[member].held);
  if (active.running > --active.unfinished) {
    --active.running;
    --running_;
    cache_.withdraw(active.need.completion);
  }
}

void Batcher::accept(std::span<const int32_t> tokens, std::span<const float> logprobs,
                     std::span<const float> entropy, std::span<const int32_t> routing) {
  for (size_t i = 0; i < routing.size(); ++i) {
    routes_[i / (routing.size() / routes_.size())]->push_back(static_cast<int16_t>(routing[i]));
  }
  for (size_t i = 0; i < drawing_.size(); ++i) {
    const auto [active, member] = drawing_[i];
    Completion& completion = active->group.completions[member];
    if (!completion.ids.empty()) cache_.advance(active->sequences[member].held, 1);
    completion.ids.push_back(tokens[i]);
    completion.logprobs.push_back(logprobs[i]);
    completion.entropy.push_back(entropy[i]);
    if (std::ranges::count(options_.stop_tokens, tokens[i]) > 0) {
      finish(*active, member, FinishReason::stop);
    } else if (std::ssize(completion.ids) == active->max_tokens) {
      finish(*active, member, FinishReason::length);
    }
  }
  drawing_.clear();

  for (auto active = active_.begin(); active != active_.end();) {
    if (active->prefilling > 0) end_prefill_pass(*active);
    if (active->unfinished > 0) {
      ++active;
      continue;
    }
    cache_.release(active->prompt);
    cache_.withdraw(active->need.prompt);
    for (const Sequence& sequence : active->sequences) {
      std::ranges::copy(sequence.routing, std::back_inserter(active->group.routing));
    }
    finished_.push_back(std::move(active->group));
    active = active_.erase(active);
  }
}

std::optional<Group> Batcher::pop_finished() {
  if (finished_.empty()) return std::nullopt;
  Group group = std::move(finished_.front());
  finished_.pop_front();
  return group;
}

}  // namespace treadle
