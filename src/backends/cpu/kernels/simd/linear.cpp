// y = x * w^T, reading w where it lies: no second copy of the weights, and none to refresh after an
// update.
//
// The lanes are tokens. A block of x is packed transposed and stays in cache while the weights
// stream past, each element broadcast; a strip of y^T is then transposed back. Where rows are so
// long that the block would not fit, a strip takes it a slice of the columns at a time.
#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/linear_narrow.h"
#include "backends/cpu/kernels/simd/lookahead.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/strided_linear.h"
#include "backends/cpu/kernels/simd/tile.h"
#include "backends/cpu/kernels/simd/widen.h"

TREADLE_SET_BEGIN
namespace {

// The first makes reading and widening a weight a small part of its use, and the second bounds the
// strip of y^T.
constexpr int64_t kLeastBlockTokens = 96, kMaxBlockTokens = 192;
constexpr int64_t kSliceUnit = 64;  // Whole blocks of any dtype.

// The tokens in the panel that begins at `first`, padded to whole vectors.
int64_t panel_width(int64_t tokens, int64_t first) {
  return std::min(kPanel, round_up(tokens - first, kLanes));
}

// Panels of [in, panel_width], one after another.
const float* pack_tokens(Input x, int64_t tokens, int64_t in) {
  thread_local Scratch scratch;
  float* const packed = scratch.reserve(round_up(tokens, kLanes) * in);
  for (int64_t first = 0; first < tokens; first += kPanel) {
    transpose([&](int64_t i) { return x.row(first + i); }, std::min(kPanel, tokens - first), in,
              packed + first * in, panel_width(tokens, first));
  }
  return packed;
}

// A rectangle of w in fp32.
Input weight_tile(const Matrix& w, Span rows, Span columns) {
  const int64_t first = rows.begin * w.columns + columns.begin;
  if (w.dtype == DType::f32) return {static_cast<const float*>(w.data) + first, w.columns};
  thread_local Scratch scratch;
  const int64_t stride = odd_lines(columns.length);
  float* const widened = scratch.reserve(rows.length * stride);
  for (int64_t i = 0; i < rows.length; ++i)
    widen_run(w, first + i * w.columns, columns.length, widened + i * stride);
  return {widened, stride};
}

// Extends sums[rows, stride] by w[rows, columns] * x[:, columns]^T, for one tile of rows. Fetching
// the next tile is spread evenly over the work.
void multiply_rows(const Matrix& w, Span rows, Span columns, const float* packed, int64_t tokens,
                   Output sums, Lookahead next) {
  const int64_t in = w.columns;
  const Input a = weight_tile(w, rows, columns);
  Product product{.a = a.data,
                  .a_row_stride = a.stride,
                  .c_stride = sums.stride,
                  .depth = columns.length,
                  .chain = columns.begin == 0 ? Chain::overwrite : Chain::extend};
  const bool next_follows = columns.length == in;
  if (next_follows) {
    product.ahead = address_of(w.data) + byte_size(w.dtype, (rows.begin + rows.length) * in);
    product.ahead_step = ceil_div(2 * kTileRows * dtype_bytes(w.dtype),
                                  ceil_div(tokens, kPanel) * block_size(w.dtype));
  }
  for (int64_t token = 0; token < tokens; token += kPanel) {
    if (!next_follows) next.step();
    product.b_stride = panel_width(tokens, token);
    product.b = packed + token * in + columns.begin * product.b_stride;
    product.c = sums.data + token;
    multiply_tile(product, rows.length, product.b_stride / kLanes);
    product.ahead += in / 2 * product.ahead_step;
  }
}

// sums[rows, stride] = w[rows] * x^T.
void multiply_strip(const Matrix& w, Span rows, const float* packed, int64_t tokens, Output sums) {
  const int64_t in = w.columns, panels = ceil_div(tokens, kPanel);
  // Few tokens wait for the weights, which come fastest in order.
  const int64_t slices =
      panels < 3 ? 1 : ceil_div(in * sums.stride, kBlockFloats + kBlockFloats / 8);
  const int64_t width = round_up(ceil_div(in, std::max<int64_t>(slices, 1)), kSliceUnit);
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
      multiply_rows(w, {rows.begin + i, std::min(kTileRows, rows.length - i)}, columns, packed,
                    tokens, sums.from_row(i),
                    {w.data, w.dtype, in, next_rows, next_columns, panels});
    }
  } while (column < in);
}

// Columns [begin, end) of y, for one block of tokens, which it packs unless that has been done.
void linear_block(Input x, int64_t tokens, const float*& packed, const Matrix& w, int64_t begin,
                  int64_t end, const float* bias, Output y) {
  if (tokens <= kMaxNarrowTokens) begin = linear_narrow(x, tokens, w, begin, end, bias, y);
  if (begin == end) return;
  if (packed == nullptr) packed = pack_tokens(x, tokens, w.columns);
  const int64_t stride = round_up(tokens, kLanes);
  thread_local Scratch scratch;
  float* const sums = scratch.reserve(kStrip * stride);
  for (int64_t first = begin; first < end; first += kStrip) {
    const int64_t rows = std::min(kStrip, end - first);
    multiply_strip(w, {first, rows}, packed, tokens, {sums, stride});
    for (int64_t i = 0; bias != nullptr && i < rows; ++i) {
      for (float* at = sums + i * stride; at < sums + (i + 1) * stride; at += kLanes) {
        store(at, load(at) + bias[first + i]);
      }
    }
    const int64_t whole = rows / kLanes * kLanes;
    transpose([&](int64_t i) { return sums + i * stride; }, whole, tokens, y.data + first,
              y.stride);
    for (int64_t i = whole; i < rows; ++i) {
      for (int64_t t = 0; t < tokens; ++t) y.row(t)[first + i] = sums[i * stride + t];
    }
  }
}

// The strips of all the matrices are shared out as one list. A y_stride of 0 means dense outputs.
void project(Input x, int64_t m, std::span<const Projection> projections, int64_t y_stride) {
  const int64_t in = projections[0].w.columns, panels = ceil_div(m, kPanel);
  const int64_t block_tokens =
      std::clamp(kBlockFloats / std::max<int64_t>(in, 1), kLeastBlockTokens, kMaxBlockTokens);
  const int64_t blocks = ceil_div(panels, std::max<int64_t>(block_tokens / kPanel, 1));
  int64_t strips = 0;
  for (const Projection& each : projections) strips += ceil_div(each.w.rows, kStrip);
  const int64_t cost = ceil_div(m, kLanes) * strips * kStrip * in;
  parallel_blocks(blocks, strips, cost, [&](int64_t block, int64_t begin, int64_t end) {
    const int64_t first = part_begin(panels, blocks, block) * kPanel;
    const int64_t last = std::min(part_begin(panels, blocks, block + 1) * kPanel, m);
    const float* packed = nullptr;
    for (const auto& [w, bias, y] : projections) {
      const int64_t from = std::max<int64_t>(begin, 0) * kStrip,
                    to = std::min(end * kStrip, w.rows);
      const Output all{y, y_stride == 0 ? w.rows : y_stride};
      if (from < to)
        linear_block(x.from_row(first), last - first, packed, w, from, to, bias,
                     all.from_row(first));
      begin -= ceil_div(w.rows, kStrip);
      end -= ceil_div(w.rows, kStrip);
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
