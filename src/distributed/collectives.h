// The collective ops, on a world's process groups.
#pragma once

#include <functional>

#include "backends/backend.h"
#include "distributed/world.h"
#include "ops/collectives.h"

namespace treadle {

// Waits for a collective, and returns its outputs.
using Arrival = std::function<std::vector<Tensor>()>;

// Sets it going. Its operands, which have one dtype, travel as one message.
//
// On the CPU, sums run through the members in order, so an element's result does not depend on its
// place in the message. That keeps the sampler and the trainer equal under tp. On a GPU they are
// NCCL's own. The op must outlive the arrival.
Arrival start_collective(const ops::Collective& op, std::span<const Tensor> in,
                         std::span<const OutputSlot> out, const World& world, Arena& arena);

}  // namespace treadle
