#pragma once

#include <optional>

#include "batch/forest.h"

namespace treadle {

struct SamplingOptions {
  int64_t n = 1;  // Completions of each prompt.
  int64_t max_tokens = 256;
  double temperature = 1;  // 0 is greedy, and reports log-probabilities at temperature 1.
  int64_t top_k = 0;       // 0 keeps every token.
  double top_p = 1;
  Tokens stop_tokens;

  // A sample's randomness depends on these two, its prompt's index and its place in the group.
  uint64_t seed = 0;
  uint64_t step = 0;
  int64_t first_index = 0;  // Of the first prompt.

  // These bound the work in flight, and change no result.
  int64_t micro_batch_tokens = 4096;
  int64_t max_sequences = 256;
  // Exceeded only if one sequence needs more. By default 2 GiB, or a quarter of a GPU's memory.
  std::optional<int64_t> cache_bytes;

  bool record_routing = false;  // Whether each group gets its `routing`.
};

}  // namespace treadle
