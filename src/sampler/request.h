// What a sampler is asked, and what it answers.
#pragma once

#include "batch/rows.h"

namespace treadle {

struct SamplingSettings {
  int64_t n = 1;  // Completions of the prompt.
  int64_t max_tokens = 256;
  double temperature = 1;  // 0 is greedy, and reports log-probabilities at temperature 1.
  int64_t top_k = 0;       // 0 keeps every token.
  double top_p = 1;
  double min_p = 0;
  Tokens stop_tokens;
  uint64_t seed = 0;
  uint64_t step = 0;
};

// A token's randomness depends on the seed, the step, `index`, its completion's number, counted
// from `first_member`, and its own, counted from `first_token`.
struct Request {
  Tokens prompt;
  SamplingSettings settings;
  int64_t index = 0;
  int64_t first_member = 0;
  uint64_t first_token = 0;
  uint64_t affinity = 0;  // Requests with the same one go to the same replica, and so its cache.
};

struct Draw {
  int64_t request = 0;
  int64_t member = 0;  // From 0 within the request.
  int32_t token = 0;
  float logprob = 0;
  float entropy = 0;
  std::vector<std::pair<int32_t, float>> top;  // The likeliest tokens, with log-probabilities.
  std::optional<FinishReason> finish;
  // With the last draw: the recorded choices of experts, for the prompt and every earlier draw.
  std::vector<int16_t> routing;
};

// None of these changes a sample.
struct SamplerOptions {
  int64_t micro_batch_tokens = 4096;
  int64_t max_sequences = 256;
  // Exceeded only if one sequence needs more. By default 2 GiB, or a quarter of a GPU's memory.
  std::optional<int64_t> cache_bytes;
  bool record_routing = false;
  int64_t top_tokens = 0;  // In each draw's `top`.

  bool operator==(const SamplerOptions&) const = default;
};

}  // namespace treadle
