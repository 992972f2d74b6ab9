// The tuned kernels of recurrent layers. The conventions are those of kernels.h.
#pragma once

#include <cstdint>
#include <span>

#include "batch/attention_layout.h"

namespace treadle::cpu {

struct ShortConv {
  // For each row of the output, the row of input under each tap. Null stands for zeros.
  std::span<const float* const> rows;
  int64_t taps = 0;
  int64_t channels = 0;
  const float* w = nullptr;  // [taps, channels]
};

// A segment whose first row is t starts from the state from[t], or from zeros if that is -1, and
// leaves its own in to[t]. No other segment reads that one. Within a state, the order is the
// kernel's.
struct StateSlots {
  float* states = nullptr;
  const int32_t* from = nullptr;
  const int32_t* to = nullptr;
};

// As ops::DeltaRule.
struct DeltaRule {
  int64_t key_heads = 0;
  int64_t heads = 0;
  int64_t key_dim = 0;
  int64_t value_dim = 0;
  const float *q = nullptr, *k = nullptr, *v = nullptr, *g = nullptr, *beta = nullptr;
  std::span<const AttentionSegment> layout;  // Only its queries are read.
  // One of the two. A parent comes before its children, and a root has -1.
  std::span<const int32_t> parents;
  StateSlots slots;
};

struct DeltaRuleGrads {
  float *dq, *dk, *dv, *dg, *dbeta;
};

struct RecurrentKernels {
  // `bias` may be null. Invariant.
  void (*short_conv)(const ShortConv& conv, const float* bias, float* y);
  // Every row of `conv` lies in x. Adds to dx, which is like x, and to dw, which is like w.
  void (*short_conv_grad)(const ShortConv& conv, const float* dy, const float* x, float* dx,
                          float* dw);

  // Invariant, however a sequence is cut into segments.
  void (*delta_rule)(const DeltaRule& rule, float* out);
  // With `parents`. Overwrites dv, and adds to the others.
  void (*delta_rule_grad)(const DeltaRule& rule, const float* dout, const DeltaRuleGrads& grads);
};

}  // namespace treadle::cpu
