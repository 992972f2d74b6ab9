#include "backends/cpu/kernels/simd/gathered.h"

#include <algorithm>
#include <cstring>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/register_tile.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kLineFloats = kLineBytes / 4;

// The processor fetches the rest of a longer row by itself.
constexpr int64_t kShortRow = 8 * kLineFloats;

void copy_scaled(const float* from, int64_t n, float scale, float* to) {
  for_each_vector(
      0, n, [=](int64_t i, auto count) { store(to + i, load(from + i, count) * scale, count); });
}

void locate_rows(const float* matrix, int64_t width, const int32_t* rows, int64_t count,
                 const float** to) {
  const auto narrow_width = static_cast<int32_t>(width);  // AVX2 cannot multiply 64-bit lanes.
#pragma omp simd
  for (int64_t s = 0; s < count; ++s) to[s] = matrix + int64_t{rows[s]} * narrow_width;
}

// from[0] in the even lanes and from[1] in the odd ones.
Vec broadcast_pair(const float* from) {
  using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
  uint64_t pair = 0;
  std::memcpy(&pair, from, sizeof(pair));
  return reinterpret_cast<Vec>(Pairs{} + pair);
}

template <int kParity>
constexpr int every_other_lane(int lane) {
  return 2 * lane + kParity;
}

// The kLanes heads from `first` on, or with one vector half as many, which are then repeated. A
// last tile repeats the last key.
template <int kVectors>
void dot_panel(const KeyChunk& keys, const HeadPairs& heads, int64_t first, float* by_pair) {
  // Eight chains hide the latency of a multiply-add.
  constexpr int kRows = kVectors == 1 ? 8 : kTileRows;
  const int64_t count = keys.size(), stride = heads.padded_heads(), depth = heads.pairs();
  const float* const panel = heads.panel(first);
  for (int64_t s = 0; s < count; s += kRows) {
    const float* rows[kRows];
    TREADLE_UNROLL
    for (int i = 0; i < kRows; ++i) rows[i] = keys.rows()[std::min(s + i, count - 1)];
    Vec sums[kRows][kVectors];
    clear(sums);
    accumulate(
        depth, [&](int i, int64_t k) { return broadcast_pair(rows[i] + 2 * k); },
        [=](int64_t k) { return panel + k * 2 * kLanes; }, sums);
    TREADLE_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Vec low = sums[i][0], high = sums[i][kVectors - 1];
      const Vec dots = shuffle<every_other_lane<0>>(low, high, kEachLane) +
                       shuffle<every_other_lane<1>>(low, high, kEachLane);
      if (s + i < count) store(by_pair + (s + i) * stride + first, dots);
    }
  }
}

// kVectors vectors of channels, from channel `first` on. Each tile fetches one cache line of each
// of the next rows, and `fetched` counts their channels.
template <int kVectors>
void mix_panel(const float* by_pair, const KeyChunk& keys, const float* keep, int64_t first,
               const HeadRows& heads, int64_t& fetched) {
  const float *const *const rows = keys.rows(), *const *const next_rows = keys.next_rows();
  const int64_t pair_stride = round_up(heads.heads(), kLanes), stride = heads.stride();
  for (int64_t h = 0; h < heads.heads(); h += kFlatRows) {
    Vec sums[kFlatRows][kVectors];
    clear(sums);
    const auto factor = [=](int i, int64_t s) {
      return broadcast((by_pair + h + s * pair_stride)[i]);
    };
    if (keys.width() <= kShortRow && fetched < keys.width()) {
      const auto row = [=](int64_t s) {
        __builtin_prefetch(next_rows[s] + fetched, 0, 2);
        return rows[s] + first;
      };
      accumulate(keys.size(), factor, row, sums);
      fetched += kLineFloats;
    } else {
      accumulate(
          keys.size(), factor, [=](int64_t s) { return rows[s] + first; }, sums);
    }
    float* const tile = heads.row(h) + first;
    for_each_sum(sums, [=](int i, int j, Vec sum) {
      float* const to = tile + i * stride + j * kLanes;
      store(to, keep == nullptr ? load(to) + sum : fma(load(to), broadcast(keep[h + i]), sum));
    });
  }
}

// kVectors vectors of channels, from channel `first` on.
template <int kVectors>
void add_panel(std::span<const KeyTerm> terms, std::span<const int32_t> rows, int64_t first,
               KeySums key_sums) {
  const int64_t count = std::ssize(rows), heads = terms[0].heads->heads();
  const int64_t pair_stride = round_up(heads, kLanes);
  for (int64_t s = 0; s < count; s += kFlatRows) {
    int64_t pairs[kFlatRows];
    float* to[kFlatRows];
    TREADLE_UNROLL
    for (int i = 0; i < kFlatRows; ++i) {
      const int64_t key = std::min(s + i, count - 1);
      pairs[i] = key * pair_stride;
      to[i] = key_sums.row(rows[key]) + first;
      // For the next panel.
      TREADLE_UNROLL
      for (int64_t j = kVectors * kLanes; j < kLanes * kVectors * 2; j += kLineFloats)
        prefetch(address_of(to[i]) + j * 4 + kLineBytes / 2);
    }
    Vec sums[kFlatRows][kVectors];
    clear(sums);
    for (const KeyTerm& term : terms) {
      const float* const columns = term.heads->row(0) + first;
      const int64_t stride = term.heads->stride();
      accumulate(
          heads, [&](int i, int64_t h) { return broadcast((term.by_pair + pairs[i])[h]); },
          [=](int64_t h) { return columns + h * stride; }, sums);
    }
    for_each_sum(sums, [&](int i, int j, Vec sum) {
      if (s + i < count) store(to[i] + j * kLanes, load(to[i] + j * kLanes) + sum);
    });
  }
}

}  // namespace

HeadRows::HeadRows(int64_t heads, int64_t width, Scratch& scratch)
    : heads_(heads),
      width_(width),
      stride_(odd_lines(width)),
      data_(scratch.reserve(round_up(heads, kFlatRows) * stride_)) {}

void HeadRows::set_zero() { std::fill_n(data_, round_up(heads_, kFlatRows) * stride_, 0.0f); }

void HeadRows::read(const float* from, float scale) {
  for (int64_t h = 0; h < heads_; ++h, from += width_) {
    float* const to = row(h);
    for_each_vector(0, width_,
                    [=](int64_t i, auto count) { store(to + i, load(from + i, count) * scale); });
  }
}

void HeadRows::write(float* to, float scale) const {
  for (int64_t h = 0; h < heads_; ++h) copy_scaled(row(h), width_, scale, to + h * width_);
}

HeadPairs::HeadPairs(int64_t heads, int64_t width, Scratch& scratch)
    : heads_(heads),
      width_(width),
      pairs_(ceil_div(width, 2)),
      padded_heads_(round_up(heads, kLanes)),
      data_(scratch.reserve(2 * pairs_ * padded_heads_)) {
  std::fill_n(data_, 2 * pairs_ * padded_heads_, 0.0f);
}

void HeadPairs::read(const float* from, float scale) {
  using Pair = float __attribute__((vector_size(8)));
  const int64_t width = width_;
  for (int64_t h = 0; h < heads_; ++h, from += width) {
    float* const to = data_ + 2 * (h / kLanes * kLanes * pairs_ + h % kLanes);
    TREADLE_PRAGMA(GCC unroll 4)
    for (int64_t c = 0; c < width - 1; c += 2) {
      Pair pair;
      std::memcpy(&pair, from + c, sizeof(pair));
      pair *= scale;
      std::memcpy(to + c * kLanes, &pair, sizeof(pair));
    }
    if (width % 2 == 1) to[(width - 1) * kLanes] = from[width - 1] * scale;
  }
}

KeyChunk::KeyChunk(const float* matrix, int64_t width, Scratch& scratch)
    : matrix_(matrix),
      width_(width),
      copies_(width % kLanes == 0 ? nullptr
                                  : scratch.reserve(kChunkKeys * round_up(width, kLanes))) {}

void KeyChunk::gather(const Chunk& chunk) {
  size_ = std::ssize(chunk.rows);
  const int64_t next = std::min(size_, std::ssize(chunk.next_rows));
  locate_rows(matrix_, width_, chunk.rows.data(), size_, rows_);
  locate_rows(matrix_, width_, chunk.next_rows.data(), next, next_rows_);
  std::fill(next_rows_ + next, next_rows_ + size_, matrix_);
  for (int64_t s = 0; copies_ != nullptr && s < size_; ++s) {
    float* const copy = copies_ + s * round_up(width_, kLanes);
    copy_padded(rows_[s], width_, copy);
    rows_[s] = copy;
  }
}

void dot_with_keys(const KeyChunk& keys, const HeadPairs& heads, float* by_pair) {
  for (int64_t first = 0; first < heads.heads(); first += kLanes) {
    if (heads.heads() - first > kLanes / 2) {
      dot_panel<2>(keys, heads, first, by_pair);
    } else {
      dot_panel<1>(keys, heads, first, by_pair);
    }
  }
}

void mix_keys(const float* by_pair, const KeyChunk& keys, const float* keep, HeadRows& sums) {
  int64_t fetched = 0;
  for_each_panel<kFlatVectors>(ceil_div(sums.width(), kLanes), [&](int64_t first, auto vectors) {
    mix_panel<vectors>(by_pair, keys, keep, first, sums, fetched);
  });
}

void add_to_keys(std::span<const KeyTerm> terms, std::span<const int32_t> rows,
                 const KeySums& sums) {
  for (int64_t done = 0; !terms.empty(); terms = terms.first(terms.size() - 1)) {
    const int64_t end = ceil_div(terms.back().heads->width(), kLanes);
    for_each_panel<kFlatVectors>(end - done, [&](int64_t first, auto vectors) {
      add_panel<vectors>(terms, rows, done * kLanes + first, sums);
    });
    done = end;
  }
}

TREADLE_SET_END
