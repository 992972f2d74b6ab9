// y = x * w^T, reading w where it lies: no second copy of the weights, and none to refresh after an
// update.
//
// The lanes are tokens. A block of x is packed transposed and stays in cache while the weights
// stream past, each element broadcast; a strip of y^T is then transposed back. Where rows are so
// long that the block would not fit, a strip takes it a slice of the columns at a time.
#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/gemm/linear_narrow.h"
#include "backends/cpu/kernels/simd/gemm/lookahead.h"
#include "backends/cpu/kernels/simd/gemm/strided_linear.h"
#include "backends/cpu/kernels/simd/gemm/tile.h"
#include "backends/cpu/kernels/simd/gemm/words.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

// Enough to make reading and converting a weight a small part of its use.
constexpr int64_t kBlockTokens = 192;
// The rows of w that use a slice of the block before the next one replaces it in cache.
constexpr int64_t kSlicedStrip = 4 * kStrip;
constexpr int64_t kSliceUnit = 64;  // Whole blocks of any dtype, and whole steps of any tile.
// Threads share out the rows of w in pieces of so many.
constexpr int64_t kPieceRows = kLanes;

// A block of x in the forms that the kernels read, each made when it is first needed.
class TokenBlock {
 public:
  TokenBlock(Input x, int64_t tokens, int64_t in) : x_(x), tokens_(tokens), in_(in) {}

  int64_t tokens() const { return tokens_; }
  // Those after the last whole vector, if they are few enough for the narrow kernel.
  int64_t narrow_tokens() const {
    return tokens_ % kLanes <= kMaxNarrowTokens ? tokens_ % kLanes : 0;
  }
  Input narrow_words() {
    thread_local Scratch scratch;
    if (!narrow_.data) narrow_ = words_of(tokens_ - narrow_tokens(), narrow_tokens(), scratch);
    return narrow_;
  }

  // The words of the kPanel tokens from `first` on, transposed and padded to whole vectors.
  Input panel(int64_t first) {
    if (panels_ == nullptr) pack();
    return {panels_ + first * words_for(in_), panel_width(first)};
  }

 private:
  int64_t panel_width(int64_t first) const {
    return std::min(kPanel, round_up(tokens_ - first, kLanes));
  }

  Input words_of(int64_t first, int64_t count, Scratch& scratch) const {
    if (kOperandDType == DType::f32) return x_.from_row(first);
    const int64_t stride = odd_lines(words_for(in_));
    float* const words = scratch.reserve(count * stride);
    for (int64_t i = 0; i < count; ++i) read_words(x_.row(first + i), in_, words + i * stride);
    return {words, stride};
  }

  void pack() {
    thread_local Scratch scratch, rows;
    const int64_t words = words_for(in_);
    panels_ = scratch.reserve(round_up(tokens_, kLanes) * words);
    for (int64_t first = 0; first < tokens_; first += kLanes) {
      const int64_t count = std::min(kLanes, tokens_ - first), place = first % kPanel;
      const Input own = words_of(first, count, rows);
      transpose([&](int64_t i) { return own.row(i); }, count, words,
                panels_ + (first - place) * words + place, panel_width(first - place));
    }
  }

  Input x_, narrow_;
  int64_t tokens_, in_;
  float* panels_ = nullptr;
};

// A rectangle of w as words.
Input weight_tile(const Matrix& w, Span rows, Span columns) {
  const int64_t first = rows.begin * w.columns + columns.begin, words = words_for(columns.length);
  if (w.dtype == kOperandDType && words_for(w.columns) * kWordDepth == w.columns)
    return {static_cast<const float*>(w.data) + first / kWordDepth, w.columns / kWordDepth};
  thread_local Scratch scratch;
  const int64_t stride = odd_lines(words);
  float* const tile = scratch.reserve(rows.length * stride);
  for (int64_t i = 0; i < rows.length; ++i)
    read_words(w, first + i * w.columns, columns.length, tile + i * stride);
  return {tile, stride};
}

// Extends sums[rows, stride] by w[rows, columns] * x[:, columns]^T, for one tile of rows. Fetching
// the next tile is spread evenly over the work.
void multiply_rows(const Matrix& w, Span rows, Span columns, TokenBlock& x, Output sums,
                   Lookahead next) {
  const int64_t in = w.columns, tokens = sums.stride;
  const Input a = weight_tile(w, rows, columns);
  Product product{.a = a.data,
                  .a_row_stride = a.stride,
                  .c_stride = sums.stride,
                  .depth = words_for(columns.length),
                  .chain = columns.begin == 0 ? Chain::overwrite : Chain::extend};
  const bool next_follows = columns.length == in;
  if (next_follows) {
    product.ahead = address_of(w.data) + byte_size(w.dtype, (rows.begin + rows.length) * in);
    product.ahead_step = ceil_div(2 * kWordDepth * kTileRows * dtype_bytes(w.dtype),
                                  ceil_div(tokens, kPanel) * block_size(w.dtype));
  }
  for (int64_t token = 0; token < tokens; token += kPanel) {
    if (!next_follows) next.step();
    const Input panel = x.panel(token);
    product.b = panel.row(columns.begin / kWordDepth);
    product.b_stride = panel.stride;
    product.c = sums.data + token;
    multiply_tile(product, rows.length, std::min(kPanel, tokens - token) / kLanes);
    product.ahead += product.depth / 2 * product.ahead_step;
  }
}

// How many columns of a block stay in cache together.
int64_t slice_width(int64_t tokens, int64_t in) {
  // Few tokens wait for the weights, which come fastest in order.
  const int64_t slices =
      tokens <= kPanel ? 1 : ceil_div(words_for(in) * tokens, kBlockFloats + kBlockFloats / 8);
  return round_up(ceil_div(in, std::max<int64_t>(slices, 1)), kSliceUnit);
}

// sums[rows, stride] = w[rows] * x^T, for as many tokens as the stride holds.
void multiply_strip(const Matrix& w, Span rows, TokenBlock& x, Output sums) {
  const int64_t in = w.columns, width = slice_width(sums.stride, in);
  int64_t column = 0;
  do {
    const Span columns{column, std::min(width, in - column)};
    column += width;
    for (int64_t i = 0; i < rows.length; i += kTileRows) {
      Span next_rows{rows.begin + i + kTileRows, kTileRows}, next_columns = columns;
      if (i + kTileRows >= rows.length) {
        if (column < in) next_rows.begin = rows.begin;
        next_columns = {column < in ? column : 0, width};
      }
      multiply_rows(w, {rows.begin + i, std::min(kTileRows, rows.length - i)}, columns, x,
                    sums.from_row(i),
                    {w.data, w.dtype, in, next_rows, next_columns, ceil_div(sums.stride, kPanel)});
    }
  } while (column < in);
}

// All of y = x * w^T + bias for the first `tokens` tokens, where w is a strip.
void linear_strip(TokenBlock& x, int64_t tokens, const Matrix& w, const float* bias, Output y) {
  const int64_t stride = round_up(tokens, kLanes), whole = w.rows / kLanes * kLanes;
  thread_local Scratch scratch;
  float* const sums = scratch.reserve(w.rows * stride);
  multiply_strip(w, {0, w.rows}, x, {sums, stride});
  for (int64_t i = 0; bias != nullptr && i < w.rows; ++i) {
    for (float* at = sums + i * stride; at < sums + (i + 1) * stride; at += kLanes)
      store(at, load(at) + bias[i]);
  }
  transpose([&](int64_t i) { return sums + i * stride; }, whole, tokens, y.data, y.stride);
  for (int64_t i = whole; i < w.rows; ++i) {
    for (int64_t t = 0; t < tokens; ++t) y.row(t)[i] = sums[i * stride + t];
  }
}

// Columns [begin, end) of y, for one block of tokens.
void linear_block(TokenBlock& x, const Matrix& w, int64_t begin, int64_t end, const float* bias,
                  Output y) {
  const int64_t height = slice_width(x.tokens(), w.columns) < w.columns ? kSlicedStrip : kStrip;
  for (int64_t first = begin; first < end; first += height) {
    const Matrix strip = row_block(w, first, std::min(height, end - first));
    const float* const own_bias = bias == nullptr ? nullptr : bias + first;
    const Output own{y.data + first, y.stride};
    const int64_t narrow = strip.rows % kLanes == 0 ? x.narrow_tokens() : 0;
    const int64_t tiled = x.tokens() - narrow;
    if (tiled > 0) linear_strip(x, tiled, strip, own_bias, own);
    if constexpr (kMaxNarrowTokens > 0) {
      if (narrow > 0) linear_narrow(x.narrow_words(), narrow, strip, own_bias, own.from_row(tiled));
    }
  }
}

// The rows of all the matrices are shared out as one list. A y_stride of 0 means dense outputs.
void project(Input x, int64_t m, std::span<const Projection> projections, int64_t y_stride) {
  const int64_t in = projections[0].w.columns, panels = ceil_div(m, kPanel);
  const int64_t blocks = ceil_div(panels, kBlockTokens / kPanel);
  int64_t pieces = 0;
  for (const Projection& each : projections) pieces += ceil_div(each.w.rows, kPieceRows);
  const int64_t cost = ceil_div(m, kLanes) * pieces * kPieceRows * in;
  parallel_blocks(blocks, pieces, cost, [&](int64_t block, int64_t begin, int64_t end) {
    const int64_t first = part_begin(panels, blocks, block) * kPanel;
    const int64_t last = std::min(part_begin(panels, blocks, block + 1) * kPanel, m);
    TokenBlock tokens(x.from_row(first), last - first, in);
    for (const auto& [w, bias, y] : projections) {
      const Output all{y, y_stride == 0 ? w.rows : y_stride};
      linear_block(tokens, w, std::max<int64_t>(begin, 0) * kPieceRows,
                   std::min(end * kPieceRows, w.rows), bias, all.from_row(first));
      begin -= ceil_div(w.rows, kPieceRows);
      end -= ceil_div(w.rows, kPieceRows);
    }
  });
}

}  // namespace

void strided_linear(Input x, int64_t m, const Matrix& w, const float* bias, Output y) {
  const Projection only{w, bias, y.data};
  project(x, m, {&only, 1}, y.stride);
}

void linear(const float* x, int64_t m, const Matrix& w, const float* bias, float* y) {
  strided_linear({x, w.columns}, m, w, bias, {y, w.rows});
}

void linears(const float* x, int64_t m, std::span<const Projection> projections) {
  project({x, projections[0].w.columns}, m, projections, 0);
}

TREADLE_SET_END
