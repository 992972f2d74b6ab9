// Flash attention over sequences of different lengths that lie one after another. On the CPU it is
// ATen's flash kernel for the CPU, a sequence at a time.
#pragma once

#include <array>

#include "backends/tensor.h"

namespace treadle::aten {

// q is [T, H, D], k and v are [S, G, D], and lse is [H, T]. D is a multiple of 8.
struct Flash {
  // i32: where each sequence begins, and then where the last ends. None is empty.
  Tensor query_starts, key_starts;
  int64_t max_queries = 0, max_keys = 0;  // No sequence has more.
  bool causal = false;                    // If so, a sequence's last query sees all its keys.
  int64_t window = 0;      // With `causal`, a query sees only its last so many; 0 for all.
  bool is_square = false;  // Whether each sequence has as many keys as queries.

  static bool takes(const Tensor& q, int64_t head_dim);

  // Returns out and lse.
  std::array<Tensor, 2> forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                double scale) const;
  // Returns dq, dk and dv. `out` and `lse` may be those of attention over more keys than these.
  std::array<Tensor, 3> backward(const Tensor& dout, const Tensor& q, const Tensor& k,
                                 const Tensor& v, const Tensor& out, const Tensor& lse,
                                 double scale) const;
};

// Makes out [T, H * D] and lse [T, H], of attention over keys alone, count each head's sink too.
void add_sinks(const Tensor& out, const Tensor& lse, const Tensor& sinks);

}  // namespace treadle::aten
