#include "train/feeding.h"

#include "batch/symbols.h"
#include "ops/sources.h"

namespace treadle {
namespace {

Tensor sequence_numbers(const RankBatch& batch) {
  std::map<int32_t, int32_t> numbers;
  for (const Origin& origin : batch.whole.origins) numbers[origin.sequence];
  for (int32_t next = 0; auto& [sequence, number] : numbers) number = next++;
  std::vector<int32_t> own;
  for (int32_t target : batch.targets())
    own.push_back(numbers[batch.whole.origins[target].sequence]);
  return to_tensor(own);
}

}  // namespace

TargetInputs::TargetInputs(const Graph& graph) {
  for (const Node& node : graph.nodes()) {
    const auto* input = node.as<ops::Input>();
    if (input && input->type.dtype() == DType::f32 && input->type.rank() > 0 &&
        input->type.dim(0) == Dim::symbol(symbols::kTargets)) {
      types_.emplace(input->key, input->type);
    }
  }
}

void TargetInputs::feed(RankBatch& batch, std::span<const Sequence> sequences) const {
  batch.feed.inputs[kSequenceNumbers] = sequence_numbers(batch);
  for (const auto& [name, type] : types_) {
    const int64_t width = type.rank() == 1 ? 1 : type.width();
    const Tensor values = at::empty(type.shape(batch.feed.sizes), at::kFloat);
    float* next = values.data_ptr<float>();
    for (int32_t target : batch.targets()) {
      const auto [sequence, index] = batch.whole.origins[target];
      next = std::copy_n(&sequences[sequence].inputs.at(name)[index * width], width, next);
    }
    batch.feed.inputs[name] = values;
  }
}

void check_routing(std::span<const Sequence> sequences, const Routers& routers) {
  const std::vector<int16_t>* checked = nullptr;
  for (const Sequence& sequence : sequences) {
    const std::vector<int16_t>* choices = sequence.routing.choices.get();
    if (!choices || std::exchange(checked, choices) == choices) continue;
    const int64_t expected = sequence.routing.tokens * routers.width();
    if (std::ssize(*choices) != expected) {
      throw InputError("{} has a routing of {} choices, but its tokens make {} in this model",
                       sequence.name, choices->size(), expected);
    }
    for (int64_t i = 0; i < expected; ++i) {
      const int least = i % routers.k == 0 ? 0 : (*choices)[i - 1] + 1;
      if ((*choices)[i] < least || (*choices)[i] >= routers.experts) {
        throw InputError("{} has a routing that is no choice among {} experts", sequence.name,
                         routers.experts);
      }
    }
  }
}

void feed_routing(RankBatch& batch, std::span<const Sequence> sequences, const Routers& routers) {
  const Tensor choices =
      at::full({std::ssize(batch.rows()), routers.count, routers.k}, -1, at::kInt);
  for (size_t own = 0; own < batch.rows().size(); ++own) {
    auto [sequence, position] = batch.whole.row_origins[batch.rows()[own]];
    const RecordedRouting& routing = sequences[sequence].routing;
    for (RowRange range : routing.own) {
      if (position < range.length) {
        std::copy_n(&(*routing.choices)[(range.begin + position) * routers.width()],
                    routers.width(), choices.data_ptr<int32_t>() + own * routers.width());
        break;
      }
      position -= range.length;
    }
  }
  for (int64_t router = 0; router < routers.count; ++router) {
    batch.feed.inputs[routing_name(router)] = choices.select(1, router).contiguous();
  }
}

void feed_auxiliary(RankBatch& batch) {
  const MicroBatch& whole = batch.whole;
  batch.feed_by_row(inputs::kNextTokens, whole.next_tokens);
  batch.feed_by_row(inputs::kMultiplicity, whole.multiplicity);
  batch.feed_targets(whole.second_targets, kSecond);
  batch.feed.inputs[inputs::kMemberRows] = to_tensor(whole.member_rows);
  batch.feed.inputs[inputs::kMemberSequences] = to_tensor(whole.member_sequences);
  batch.feed.sizes[symbols::kMembers] = std::ssize(whole.member_rows);
}

}  // namespace treadle
