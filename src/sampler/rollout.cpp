#include "sampler/rollout.h"

#include <algorithm>

namespace treadle {

Rollout::Rollout(std::shared_ptr<Model> model, std::vector<Tokens> prompts,
                 const SamplingSettings& settings, const SamplerOptions& options,
                 int64_t first_index)
    : model_(std::move(model)),
      sampler_(Sampler::of(*model_, options)),
      revision_(model_->revision) {
  model_->require_whole();
  Recorder::Extent extent{std::ssize(prompts)};
  for (size_t i = 0; i < prompts.size(); ++i) {
    sampler_->check({prompts[i], settings}, fmt::format("prompt {}", first_index + i));
    extent.prompt_tokens += std::ssize(prompts[i]);
    extent.most_drawn += 1.0 * settings.n * settings.max_tokens;
  }
  sampler_->keep_activations(extent);
  for (size_t i = 0; i < prompts.size(); ++i) {
    const int64_t index = first_index + static_cast<int64_t>(i);
    open_[index] = {{prompts[i], std::vector<Completion>(settings.n), index, model_->version},
                    settings.n};
    sampler_->submit(
        index,
        {.prompt = std::move(prompts[i]), .settings = settings, .index = index, .affinity = i});
  }
}

void Rollout::take(Draw draw) {
  Open& open = open_.at(draw.request);
  Group& group = open.group;
  Completion& completion = group.completions[draw.member];
  completion.ids.push_back(draw.token);
  completion.logprobs.push_back(draw.logprob);
  completion.entropy.push_back(draw.entropy);
  if (!draw.finish) return;
  completion.finish_reason = *draw.finish;
  if (!draw.routing.empty()) open.routing[draw.member] = std::move(draw.routing);
  if (--open.unfinished > 0) return;
  for (const auto& [member, routing] : open.routing) {
    const int64_t fed = std::ssize(group.prompt) + std::ssize(group.completions[member].ids) - 1;
    const int64_t of_prompt =
        member == 0 ? 0 : std::ssize(routing) / fed * std::ssize(group.prompt);
    group.routing.insert(group.routing.end(), routing.begin() + of_prompt, routing.end());
  }
  finished_.push_back(std::move(group));
  open_.erase(draw.request);
}

std::optional<Group> Rollout::next() {
  while (finished_.empty() && !open_.empty()) {
    if (model_->revision != revision_)
      throw InputError("the weights changed while sampling; finish the rollout before optim_step");
    const double began = monotonic_seconds();
    for (Draw& draw : sampler_->step()) take(std::move(draw));
    if (sampler_->only_decoded()) decode_seconds_ += monotonic_seconds() - began;
    replayed_steps_ += sampler_->was_replayed();
  }
  if (open_.empty()) sampler_.reset();
  if (finished_.empty()) return std::nullopt;
  Group group = std::move(finished_.front());
  finished_.pop_front();
  return group;
}

std::vector<Group> Rollout::finish() {
  std::vector<Group> groups;
  while (std::optional<Group> group = next()) groups.push_back(std::move(*group));
  std::ranges::sort(groups, {}, &Group::index);
  return groups;
}

}  // namespace treadle
