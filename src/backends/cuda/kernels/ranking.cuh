// The best of many values, without sorting them. Each gets a rank of its own, and a block finds the
// last rank that it needs digit by digit, from histograms. Weights are integers, so their sums do
// not depend on the order of the atomics.
#pragma once

#include "backends/cuda/kernels/reductions.cuh"

namespace treadle::cuda::TREADLE_TARGET {

// Lower for a greater value. The zeros are equal, and NaN is as -infinity.
DEVICE uint32_t rank_of(float value) {
  const uint32_t bits = __float_as_uint(value == 0 ? 0.0F : fmaxf(value, -kInfinity));
  return bits >> 31 != 0 ? bits : bits ^ 0x7fffffff;
}

// Orders a row's elements by value and then by place, in as few bits as that takes.
class Ranking {
 public:
  DEVICE Ranking(int count, bool is_bf16) : dropped_(is_bf16 ? 16 : 0), places_(bits_for(count)) {}

  DEVICE int bits() const { return 32 - dropped_ + places_; }
  DEVICE uint64_t rank(float value, int place) const {
    return uint64_t{rank_of(value) >> dropped_} << places_ | static_cast<uint32_t>(place);
  }
  DEVICE int place(uint64_t rank) const {
    return static_cast<int>(rank & ((uint64_t{1} << places_) - 1));
  }

 private:
  int dropped_, places_;
};

// Lies in shared memory. The block's size is a power of two.
class Histogram {
 public:
  static constexpr int kBits = 12, kBins = 1 << kBits;

  // The first bin at which the running weight reaches what is needed, or bin 0 if there is none.
  struct Found {
    int bin;
    uint64_t weight;
    uint64_t needed;  // From this bin.
  };

  Exchange exchange;

  DEVICE void clear() {
    for (int bin = thread_index(); bin < kBins; bin += block_threads()) low_[bin] = high_[bin] = 0;
    __syncthreads();
  }

  // In halves, because shared memory adds only 32 bits in one step.
  DEVICE void add(int bin, uint64_t weight) {
    if (weight == 0) return;
    const auto low = static_cast<uint32_t>(weight);
    const bool carries = atomicAdd(&low_[bin], low) > ~low;
    const uint32_t high = static_cast<uint32_t>(weight >> 32) + (carries ? 1 : 0);
    if (high != 0) atomicAdd(&high_[bin], high);
  }

  // need(the total weight) is at least 1.
  template <typename Need>
  DEVICE Found find(Need need) {
    __syncthreads();
    const int bins = kBins / block_threads(), first = thread_index() * bins;
    uint64_t own = 0;
    for (int bin = first; bin < first + bins; ++bin) own += weight(bin);
    const Scan<uint64_t> scan = block_scan(own, exchange);
    const uint64_t needed = need(scan.total);
    if (needed > scan.total) {
      if (thread_index() == 0) found_ = {0, needed, needed};
    } else if (scan.before < needed && needed <= scan.before + own) {
      int bin = first;
      uint64_t left = needed - scan.before;
      for (; weight(bin) < left; ++bin) left -= weight(bin);
      found_ = {bin, weight(bin), left};
    }
    __syncthreads();
    return found_;
  }

 private:
  DEVICE uint64_t weight(int bin) const { return uint64_t{high_[bin]} << 32 | low_[bin]; }

  uint32_t low_[kBins], high_[kBins];
  Found found_;
};

// A rank such that the elements up to it are the fewest best ones that weigh need(total) together,
// give or take some without weight. An element weighs weigh(value, rank). If V does not divide
// `count`, the row must be padded.
template <int V, typename Weigh, typename Need>
DEVICE uint64_t last_needed_rank(In row, int count, const Ranking& ranking, Weigh weigh, Need need,
                                 Histogram& histogram) {
  uint64_t prefix = 0, needed = 0;  // The digits so far, and the weight to be found under them.
  for (int unknown = ranking.bits();;) {
    const int digit_bits = lesser(unknown, int{Histogram::kBits}), rest = unknown - digit_bits;
    histogram.clear();
    for_each_pack<V>(row, count, [&](int first, const Pack<V>& values) {
#pragma unroll
      for (int i = 0; i < V; ++i) {
        const uint64_t rank = ranking.rank(values[i], first + i);
        if (rank >> unknown != prefix || first + i >= count) continue;
        histogram.add(static_cast<int>(rank >> rest) & ((1 << digit_bits) - 1),
                      weigh(values[i], rank));
      }
    });
    const Histogram::Found found =
        histogram.find([&](uint64_t total) { return needed == 0 ? need(total) : needed; });
    prefix = prefix << digit_bits | static_cast<uint32_t>(found.bin);
    if (rest == 0 || found.needed == found.weight) return ((prefix + 1) << rest) - 1;
    needed = found.needed;
    unknown = rest;
  }
}

template <int V>
DEVICE uint64_t kth_rank(In row, int count, const Ranking& ranking, uint64_t k,
                         Histogram& histogram) {
  return last_needed_rank<V>(
      row, count, ranking, [](float, uint64_t) { return uint64_t{1}; }, [=](uint64_t) { return k; },
      histogram);
}

}  // namespace treadle::cuda::TREADLE_TARGET
