// Sums a gradient in the keys over all queries, in an order that the number of threads fixes.
//
// Any query may add to any key, so each thread takes one stretch of the queries and sums into a
// buffer of its own, and a second pass adds the buffers up.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/selected_keys.h"
#include "backends/cpu/kernels/simd/gathered.h"

TREADLE_SET_BEGIN

class KeyGradient {
 public:
  KeyGradient(std::span<const AttentionSegment> layout, const Selection& selection,
              int64_t cost_per_pair);

  int64_t shares() const { return std::ssize(shares_); }

  // Calls body(share, its runs, the KeySums to add to) for each share, in parallel, and overwrites
  // gradient[key_rows, width] with the total.
  template <class Body>
  void compute(int64_t key_rows, int64_t width, float* gradient, const Body& body) {
    give_buffers(width);
    parallel_tasks(shares(), cost_, [&](int64_t i) {
      set_zero(shares_[i]);
      body(i, shares_[i].runs, shares_[i].sums);
    });
    add_up(key_rows, width, gradient);
  }

 private:
  struct Share {
    std::span<const QueryRun> runs;
    RowRange keys;
    KeySums sums;
  };

  void give_buffers(int64_t width);
  static void set_zero(const Share& share);
  void add_up(int64_t key_rows, int64_t width, float* gradient) const;

  std::vector<QueryRun> runs_;
  std::vector<Share> shares_;
  int64_t cost_ = 0;
};

TREADLE_SET_END
