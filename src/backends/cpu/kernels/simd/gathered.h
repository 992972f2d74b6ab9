// Products of one query's heads with key rows that lie anywhere, read and written in place.
//
// No two queries select the same keys, so a copy of the rows would serve one query only and cost
// nearly as much as the product. What is computed for each (key, head) pair therefore lies as
// [keys, padded heads], with the heads in the lanes: then no key has to be transposed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/selected_keys.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

// How many keys to take at a time: whole tiles, which stay in cache from one product to the next.
constexpr int64_t kChunkKeys = 48;

struct Chunk {
  int64_t first = 0;  // Among the query's selected keys.
  std::span<const int32_t> rows;
  std::span<const int32_t> next_rows;  // Begins with those of the chunk after it, if there is one.
};

// Calls body(Chunk) for each chunk of a query's keys.
template <class Body>
void for_each_chunk(const SelectedKeys& keys, const Body& body) {
  const int64_t count = std::ssize(keys.rows);
  for (int64_t first = 0; first < count; first += kChunkKeys) {
    const int64_t end = std::min(first + kChunkKeys, count);
    body(Chunk{first, keys.rows.subspan(first, end - first),
               end < count ? keys.rows.subspan(end) : keys.next_rows});
  }
}

// Fetches the `floats` that follow an array of as many, over `steps` calls: the next query's row.
class NextRow {
 public:
  NextRow(const float* row, int64_t floats, int64_t steps)
      : at_(address_of(row + floats)), step_(std::min(4 * floats / (steps + 1) + 1, kLineBytes)) {}

  void step() {
    prefetch(at_);
    at_ += step_;
  }

 private:
  uintptr_t at_;
  int64_t step_;
};

// A [heads, width] matrix, padded to whole tiles.
class HeadRows {
 public:
  // Its contents are undefined. It lives in `scratch`.
  HeadRows(int64_t heads, int64_t width, Scratch& scratch);

  int64_t heads() const { return heads_; }
  int64_t width() const { return width_; }
  int64_t stride() const { return stride_; }
  float* row(int64_t head) const { return data_ + head * stride_; }

  void set_zero();
  // From and to a dense matrix, multiplied by `scale`.
  void read(const float* from, float scale);
  void write(float* to, float scale) const;

 private:
  int64_t heads_, width_, stride_;
  float* data_;
};

// A [heads, width] matrix as dot_with_keys reads it: for each kLanes heads and each pair of
// channels, two vectors with one head's pair after another. Zeros pad it.
//
// Two channels of a key then take one load, and even a few heads fill a vector.
class HeadPairs {
 public:
  // It lives in `scratch`.
  HeadPairs(int64_t heads, int64_t width, Scratch& scratch);

  int64_t heads() const { return heads_; }
  int64_t pairs() const { return pairs_; }
  int64_t padded_heads() const { return padded_heads_; }
  // For the heads from `first` on, a multiple of kLanes.
  const float* panel(int64_t first) const { return data_ + first * 2 * pairs_; }

  // From a dense matrix, multiplied by `scale`.
  void read(const float* from, float scale);

 private:
  int64_t heads_, width_, pairs_, padded_heads_;
  float* data_;
};

// Up to kChunkKeys rows of a matrix, each readable up to a whole number of vectors.
class KeyChunk {
 public:
  // Rows that end inside a vector are copied to `scratch`.
  KeyChunk(const float* matrix, int64_t width, Scratch& scratch);

  void gather(const Chunk& chunk);

  int64_t size() const { return size_; }
  int64_t width() const { return width_; }
  const float* const* rows() const { return rows_; }
  // As many rows again, which are needed next. They lie too far apart for the processor to foresee.
  const float* const* next_rows() const { return next_rows_; }

 private:
  const float* matrix_;
  int64_t width_;
  float* copies_;
  int64_t size_ = 0;
  const float* rows_[kChunkKeys];
  const float* next_rows_[kChunkKeys];
};

// Rows of a gradient, padded to whole vectors, from `first_row` on.
struct KeySums {
  float* data = nullptr;
  int64_t first_row = 0;
  int64_t stride = 0;

  float* row(int64_t index) const { return data + (index - first_row) * stride; }
};

// by_pair[s, h] = keys[s] . head h, over the heads' width.
void dot_with_keys(const KeyChunk& keys, const HeadPairs& heads, float* by_pair);

// Head h of `sums` = keep[h] * itself + the sum over s of by_pair[s, h] * keys[s]. A null `keep`
// is all ones. Meanwhile it fetches the next chunk.
void mix_keys(const float* by_pair, const KeyChunk& keys, const float* keep, HeadRows& sums);

struct KeyTerm {
  const float* by_pair = nullptr;
  const HeadRows* heads = nullptr;
};

// Row rows[s] of `sums` += the sum over the terms and over h of by_pair[s, h] * head h. The terms
// come in order of falling width.
void add_to_keys(std::span<const KeyTerm> terms, std::span<const int32_t> rows,
                 const KeySums& sums);

TREADLE_SET_END
