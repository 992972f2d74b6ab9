// What the losses on a model's own samples have in common.
#pragma once

#include <functional>

#include "objectives/loss_parts.h"

namespace treadle {

// A sequence for each completion, which `describe` gives its inputs. The metric "entropy" is the
// sampler's mean. With `masks_truncated`, a completion that was cut off has no target.
LossInputs sample_inputs(
    std::span<const Group> groups, bool masks_truncated,
    const std::function<void(const Group&, const Completion&, Sequence&)>& describe);

}  // namespace treadle
