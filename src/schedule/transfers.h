// Turns the order in which ranks compute into lists that also send and receive.
#pragma once

#include <vector>

#include "schedule/actions.h"

namespace treadle {

// A receive is posted this many computes before the one that needs it. The order of transfers may
// put it later, behind a send, or earlier, ahead of one.
inline constexpr int kReceiveLookahead = 2;

// Each send follows its compute at once. All ranks post their transfers in one order: that in which
// a step with equal passes produces them. Whatever precedes a transfer is then posted by the time
// that its two ends need it, so with any other timing too no compute waits for a compute that it
// does not depend on.
//
// NCCL needs that one order across its communicators. A posted transfer occupies a GPU until its
// other end is posted, and CUDA may wait for the whole device at any time.
std::vector<Actions> add_transfers(const Pipeline& pipeline, const std::vector<Actions>& computes,
                                   int micro_batches);

}  // namespace treadle
