#include "train/evaluate.h"

#include "base/settings.h"
#include "engine/score.h"
#include "train/feeding.h"

namespace treadle {

LossStats evaluate(Model& model, const LossInputs& inputs, const Loss& loss,
                   int64_t micro_batch_tokens) {
  require_positive("micro_batch_tokens", micro_batch_tokens);
  model.check(inputs.sequences);
  LossGraph own = loss_graph(model.definition(), loss);
  std::vector<RankBatch> batches = pack_batches(
      model.placement(), inputs.sequences, {micro_batch_tokens, Coverage::targets, own.together});
  const TargetInputs target_inputs(own.graph);
  for (RankBatch& batch : batches) target_inputs.feed(batch, inputs.sequences);
  Tally tally;
  tally.count(inputs);
  run_forward(
      model, std::move(own.graph), batches,
      [&](const RankBatch& batch, const TensorMap& results) { tally.record(batch, results); });
  return tally.finish(model.placement(), own.terms);
}

}  // namespace treadle
