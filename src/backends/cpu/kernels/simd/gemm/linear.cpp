// y = x * w^T, reading w where it lies: no second copy of the weights, and none to refresh after an
// update.
//
// The lanes are tokens. A block of x is packed transposed and stays in cache while the weights
// stream past, each element broadcast; a strip of y^T is then transposed back. Where rows are so
// long that the block would not fit, a strip takes it a slice of the columns at a time.
#include <algorithm>
#include <optional>
#include <utility>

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
// With many tokens: the rows of w that use a slice of the block before the next one replaces it in
// cache, and the length of a run in y.
constexpr int64_t kTallStrip = 4 * kStrip;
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
    return rows_as_words(x_.from_row(first), count, in_, scratch);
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

// sums[w.rows, stride] = w * x^T, for as many tokens as the stride holds.
void multiply_strip(const Matrix& w, TokenBlock& x, Output sums) {
  const int64_t in = w.columns, width = slice_width(sums.stride, in);
  int64_t column = 0;
  do {
    const Span columns{column, std::min(width, in - column)};
    column += width;
    for (int64_t i = 0; i < w.rows; i += kTileRows) {
      Span next_rows{i + kTileRows, kTileRows}, next_columns = columns;
      if (i + kTileRows >= w.rows) {
        if (column < in) next_rows.begin = 0;
        next_columns = {column < in ? column : 0, width};
      }
      multiply_rows(w, {i, std::min(kTileRows, w.rows - i)}, columns, x, sums.from_row(i),
                    {w.data, w.dtype, in, next_rows, next_columns, ceil_div(sums.stride, kPanel)});
    }
  } while (column < in);
}

// Where the sums of a strip go, and what is added to them on the way.
struct Epilogue {
  Output y;
  const float* bias;
  const float* addend;  // Laid out like y.

  Epilogue from(int64_t token, int64_t row) const {
    const int64_t at = token * y.stride + row;
    return {{y.data + at, y.stride}, bias ? bias + row : nullptr, addend ? addend + at : nullptr};
  }
  void write(int64_t token, int64_t row, Vec sums, int64_t count) const {
    if (bias) sums += load(bias + row, count);
    if (addend) sums += load(addend + token * y.stride + row, count);
    store(y.row(token) + row, sums, count);
  }
};

// A few tokens at a time, so that y is written in long runs.
void linear_strip(TokenBlock& x, int64_t tokens, const Matrix& w, const Epilogue out) {
  const int64_t stride = round_up(tokens, kLanes);
  thread_local Scratch scratch;
  float* const sums = scratch.reserve(round_up(w.rows, kLanes) * stride);
  multiply_strip(w, x, {sums, stride});
  for (int64_t token = 0; token < tokens; token += kColumnsAtOnce) {
    for_each_vector(0, w.rows, [&](int64_t row, auto count) {
      Vec columns[kColumnsAtOnce];
      load_columns([=](int i) { return sums + (row + i) * stride + token; }, columns);
      TREADLE_UNROLL
      for (int64_t t = 0; t < kColumnsAtOnce; ++t) {
        if (token + t < tokens) out.write(token + t, row, columns[t], count);
      }
    });
  }
}

// The tokens that are left for the narrow kernel.
void narrow_strip(TokenBlock& x, const Matrix& w, const Epilogue& out) {
  if constexpr (kMaxNarrowTokens > 0) linear_narrow(x.narrow_words(), x.narrow_tokens(), w, out.y);
  for (int64_t token = 0; (out.bias || out.addend) && token < x.narrow_tokens(); ++token) {
    for (int64_t row = 0; row < w.rows; row += kLanes)
      out.write(token, row, load(out.y.row(token) + row), kLanes);
  }
}

void project_strip(TokenBlock& x, const Matrix& w, const Epilogue& out) {
  const int64_t tiled = x.tokens() - (w.rows % kLanes == 0 ? x.narrow_tokens() : 0);
  if (tiled > 0) linear_strip(x, tiled, w, out);
  if (tiled < x.tokens()) narrow_strip(x, w, out.from(tiled, 0));
}

// The rows of all the matrices, for each block of tokens in turn, are shared out as one list. A
// y_stride of 0 means dense outputs.
void project(Input x, int64_t m, std::span<const Projection> projections, int64_t y_stride) {
  const int64_t in = projections[0].w.columns, panels = ceil_div(m, kPanel);
  const int64_t blocks = ceil_div(panels, kBlockTokens / kPanel);
  const auto first_token = [&](int64_t block) {
    return std::min(part_begin(panels, blocks, block) * kPanel, m);
  };
  const auto pieces_of = [](const Projection& each) { return ceil_div(each.w.rows, kPieceRows); };
  int64_t pieces = 0;
  for (const Projection& each : projections) pieces += pieces_of(each);
  const int64_t cost = ceil_div(m, kLanes) * pieces * kPieceRows * in;
  const int64_t strip_pieces = (m <= kMaxNarrowTokens ? kNarrowStrip
                                : m <= kPanel         ? kStrip
                                                      : kTallStrip) /
                               kPieceRows;
  parallel_stealing(blocks * pieces, cost, [&](const auto& take) {
    std::optional<TokenBlock> tokens;
    int64_t current = -1;
    for (Span taken; (taken = take(strip_pieces)).length > 0;) {
      for (int64_t next = taken.begin; next < taken.end();) {
        const int64_t block = next / pieces, first = first_token(block);
        if (std::exchange(current, block) != block)
          tokens.emplace(x.from_row(first), first_token(block + 1) - first, in);
        const Projection* own = projections.data();
        int64_t piece = next % pieces;
        while (piece >= pieces_of(*own)) piece -= pieces_of(*own++);
        const int64_t row = piece * kPieceRows;
        const int64_t rows = std::min((taken.end() - next) * kPieceRows, own->w.rows - row);
        const Epilogue all{
            {own->y, y_stride == 0 ? own->w.rows : y_stride}, own->bias, own->addend};
        project_strip(*tokens, row_block(own->w, row, rows), all.from(first, row));
        next += ceil_div(rows, kPieceRows);
      }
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
