// Scores become integers of the same order, called ranks. Bisection finds the rank at the cut, by
// counting whole vectors, so that no branch depends on a single score.
//
// A long row is thinned first. It is dealt into 2k groups; k of their maxima reach some bound, so
// no winner lies below it, and of shuffled scores only about 1.4k reach it.
#include "backends/cpu/kernels/simd/top_k.h"

#include <algorithm>
#include <bit>
#include <limits>
#include <vector>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN
namespace {

using Ranks = int32_t __attribute__((vector_size(kLanes * 4)));

// Rows of ranks are padded to whole words, for which a comparison gives one 64-bit mask.
constexpr int64_t kWord = 64;
constexpr int32_t kPadding = std::numeric_limits<int32_t>::min(), kNanRank = kPadding + 1;

Ranks load_ranks(const int32_t* from) {
  Ranks ranks;
  std::memcpy(&ranks, from, sizeof(ranks));
  return ranks;
}

void store_ranks(int32_t* to, Ranks ranks) { std::memcpy(to, &ranks, sizeof(ranks)); }

Ranks larger(Ranks a, Ranks b) { return a > b ? a : b; }

Ranks to_ranks(Vec scores) {
  const auto bits = reinterpret_cast<Ranks>(scores);
  const Ranks magnitude = bits & 0x7fffffff;
  return magnitude > 0x7f800000 ? kNanRank : bits < 0 ? -magnitude : magnitude;
}

// Bit i says whether lane i exceeds `floor`.
uint64_t lanes_above(Ranks ranks, int32_t floor) {
#if defined(TREADLE_AVX512)
  return _mm512_cmpgt_epi32_mask(reinterpret_cast<__m512i>(ranks), _mm512_set1_epi32(floor));
#elif defined(TREADLE_AVX2)
  return _mm256_movemask_ps(reinterpret_cast<Vec>(ranks > floor));
#else
  uint64_t mask = 0;
  TREADLE_UNROLL
  for (int i = 0; i < kLanes; ++i) mask |= uint64_t{ranks[i] > floor} << i;
  return mask;
#endif
}

template <int kDistance = kLanes / 2>
int32_t sum_of_counts(Ranks counts) {
  if constexpr (kDistance == 0) {
    return counts[0];
  } else {
    const Vec swapped = swap_lanes<kDistance>(reinterpret_cast<Vec>(counts));
    return sum_of_counts<kDistance / 2>(counts + reinterpret_cast<Ranks>(swapped));
  }
}

int64_t count_above(const int32_t* ranks, int64_t n, int32_t floor) {
  Ranks counts = {};
  for (int64_t word = 0; word < n; word += kWord) {
    TREADLE_UNROLL
    for (int64_t i = 0; i < kWord; i += kLanes) counts -= load_ranks(ranks + word + i) > floor;
  }
  return sum_of_counts(counts);
}

// At least k ranks reach `rank`, and `above` of them, at most k, exceed it.
struct Cut {
  int32_t rank;
  int64_t above;
};

// At least k of the ranks must reach `low`.
Cut find_cut(const int32_t* ranks, int64_t n, int64_t k, int32_t low) {
  Ranks peaks = Ranks{} + low;
  for (int64_t i = 0; i < n; i += kLanes) peaks = larger(peaks, load_ranks(ranks + i));
  Cut high{low, 0};
  for (int i = 0; i < kLanes; ++i) high.rank = std::max(high.rank, peaks[i]);
  while (low < high.rank) {
    auto probe = static_cast<int32_t>((int64_t{low} + high.rank) >> 1);
    // The ReLU makes many scores zero, and bisection would take 32 steps to find a tie.
    if (low <= 0 && high.rank >= 0) probe = high.rank > 0 ? 0 : -1;
    const int64_t above = count_above(ranks, n, probe);
    if (above == k) return {probe, above};
    low = above > k ? probe + 1 : low;
    high = above > k ? high : Cut{probe, above};
  }
  return high;
}

// A rank that at least k ranks reach.
int32_t find_bound(const int32_t* ranks, int64_t n, int64_t k) {
  const int64_t groups = round_up(2 * k, kWord);
  if (n < 2 * groups) return kNanRank;
  thread_local std::vector<int32_t> buffer;
  buffer.assign(ranks, ranks + groups);
  int32_t* const maxima = buffer.data();
  for (int64_t first = groups; first < n; first += groups) {
    const int64_t length = std::min(groups, n - first);
    for (int64_t i = 0; i < length; i += kLanes) {
      store_ranks(maxima + i, larger(load_ranks(maxima + i), load_ranks(ranks + first + i)));
    }
  }
  return find_cut(maxima, groups, k, kNanRank).rank;
}

// Moves the ranks that can still win to the front, notes their indices, and returns their number.
int64_t keep_candidates(int32_t* ranks, int64_t n, int64_t k, int32_t bound, int32_t* indices) {
  int64_t kept = 0;
  for (int64_t word = 0; word < n; word += kWord) {
    // After k that reach the bound, one that only equals it has lost.
    const int32_t floor = kept < k ? bound - 1 : bound;
    uint64_t mask = 0;
    TREADLE_UNROLL
    for (int64_t i = 0; i < kWord; i += kLanes) {
      mask |= lanes_above(load_ranks(ranks + word + i), floor) << i;
    }
    for (; mask != 0; mask &= mask - 1, ++kept) {
      const int64_t index = word + std::countr_zero(mask);
      ranks[kept] = ranks[index];
      indices[kept] = static_cast<int32_t>(index);
    }
  }
  return kept;
}

void pad(int32_t* ranks, int64_t n) { std::fill(ranks + n, ranks + round_up(n, kWord), kPadding); }

}  // namespace

void select_top_k(const float* scores, int64_t n, float scale, int64_t k, int32_t* indices) {
  const int64_t padded = round_up(n, kWord);
  thread_local std::vector<int32_t> buffer;
  if (std::ssize(buffer) < 2 * padded) buffer.resize(2 * padded);
  int32_t *const ranks = buffer.data(), *const candidates = ranks + padded;
  for_each_vector(0, n, [=](int64_t i, auto count) {
    store_ranks(ranks + i, to_ranks(load(scores + i, count) * scale));
  });
  pad(ranks, n);

  const int32_t bound = find_bound(ranks, padded, k);
  const int64_t kept = keep_candidates(ranks, padded, k, bound, candidates);
  pad(ranks, kept);
  const Cut cut = find_cut(ranks, round_up(kept, kWord), k, bound);
  for (int64_t i = 0, taken = 0, ties_left = k - cut.above; taken < k; ++i) {
    const int64_t takes_tie = int64_t{ranks[i] == cut.rank} & int64_t{ties_left > 0};
    indices[taken] = candidates[i];
    taken += int64_t{ranks[i] > cut.rank} | takes_tie;
    ties_left -= takes_tie;
  }
}

TREADLE_SET_END
