#include "batch/sequence.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"

namespace treadle {
namespace {

int32_t routed_tokens(const Completion& completion) {
  return std::max(static_cast<int32_t>(completion.ids.size()) - 1, 0);
}

RecordedRouting routing_of(const Group& group) {
  if (group.routing.empty()) return {};
  RecordedRouting routing{std::make_shared<const std::vector<int16_t>>(group.routing),
                          std::ssize(group.prompt)};
  for (const Completion& completion : group.completions)
    routing.tokens += routed_tokens(completion);
  return routing;
}

}  // namespace

int64_t Sequence::targets() const {
  if (labels.empty()) return 0;
  return std::ssize(labels) - 1 - std::count(labels.begin() + 1, labels.end(), kMasked);
}

std::vector<float> Sequence::at_targets(const std::vector<float>& values, int64_t width) const {
  std::vector<float> own;
  const int64_t first = std::ssize(ids) - std::ssize(values) / width;
  for (int64_t place = std::max<int64_t>(first, 1); place < std::ssize(ids); ++place) {
    if (labels[place] == kMasked) continue;
    const auto begin = values.begin() + (place - first) * width;
    own.insert(own.end(), begin, begin + width);
  }
  return own;
}

void require_one_each(const std::vector<float>& values, size_t count, std::string_view list,
                      const Sequence& owner, bool is_finite) {
  if (values.size() != count)
    throw InputError("{} has {} tokens and {} {}", owner.name, count, values.size(), list);
  if (is_finite && !std::ranges::all_of(values, [](float value) { return std::isfinite(value); }))
    throw InputError("{} has {} that are not finite", owner.name, list);
}

Sequence sequence_of(const Example& example, std::string name) {
  if (example.labels.size() != example.ids.size()) {
    throw InputError("{} has {} ids and {} labels", name, example.ids.size(),
                     example.labels.size());
  }
  return {std::move(name), example.ids, example.labels};
}

Sequences sequences_of(std::span<const Example> examples) {
  Sequences sequences;
  for (const Example& example : examples)
    sequences.push_back(sequence_of(example, fmt::format("row {}", sequences.size())));
  return sequences;
}

Sequences sequences_of(std::span<const Group> groups, bool heeds_masks) {
  Sequences sequences;
  for (size_t number = 0; number < groups.size(); ++number) {
    const Group& group = groups[number];
    if (group.prompt.empty()) throw InputError("group {} has an empty prompt", number);
    const RecordedRouting routing = routing_of(group);
    const RowRange prompt{0, static_cast<int32_t>(group.prompt.size())};
    RowRange routed = prompt;
    for (const Completion& completion : group.completions) {
      if (!completion.mask.empty() && completion.mask.size() != completion.ids.size()) {
        throw InputError("a completion of group {} has {} tokens and a mask of {}", number,
                         completion.ids.size(), completion.mask.size());
      }
      Sequence& own = sequences.emplace_back(Sequence{.name = fmt::format("group {}", number),
                                                      .ids = group.prompt,
                                                      .labels = Tokens(prompt.length, kMasked),
                                                      .routing = routing});
      for (size_t i = 0; i < completion.ids.size(); ++i) {
        own.ids.push_back(completion.ids[i]);
        own.labels.push_back(!heeds_masks || completion.is_sampled(i) ? own.ids.back() : kMasked);
      }
      routed = {routed.end(), routed_tokens(completion)};
      if (routing.choices) own.routing.own = {prompt, routed};
    }
  }
  return sequences;
}

}  // namespace treadle
