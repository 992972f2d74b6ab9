// y = x * w^T, reading w where it lies: no second copy of the weights, and none to refresh after an
// update.
//
// The lanes are tokens. A block of x is packed transposed and stays in cache while the weights
// stream past, each element broadcast; a strip of y^T is then transposed back.
#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/linear_narrow.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/strided_linear.h"
#include "backends/cpu/kernels/simd/tile.h"

TREADLE_SET_BEGIN
namespace {

// Bounds the strip of y^T when rows are short.
constexpr int64_t kMaxBlockTokens = 192;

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

// Rows [first, first + rows) of w in fp32.
const float* weight_rows(const Matrix& w, int64_t first, int64_t rows) {
  if (!w.is_bf16) return static_cast<const float*>(w.data) + first * w.columns;
  thread_local Scratch scratch;
  float* const widened = scratch.reserve(rows * w.columns + kLanes);
  copy_padded(static_cast<const uint16_t*>(w.data) + first * w.columns, rows * w.columns, widened);
  return widened;
}

// sums[rows, stride] = w[first : first + rows] * x^T for one tile of rows. Fetching the next tile
// is spread evenly over the work.
void multiply_rows(const Matrix& w, int64_t first, int64_t rows, const float* packed,
                   int64_t tokens, float* sums, int64_t stride) {
  const int64_t in = w.columns, element_bytes = w.is_bf16 ? 2 : 4;
  Product product{.a = weight_rows(w, first, rows),
                  .a_row_stride = in,
                  .c_stride = stride,
                  .depth = in,
                  .ahead = address_of(w.data) + (first + rows) * in * element_bytes,
                  .ahead_step = ceil_div(2 * kTileRows * element_bytes, ceil_div(tokens, kPanel))};
  for (int64_t token = 0; token < tokens; token += kPanel) {
    product.b = packed + token * in;
    product.b_stride = panel_width(tokens, token);
    product.c = sums + token;
    multiply_tile(product, rows, product.b_stride / kLanes);
    product.ahead += in / 2 * product.ahead_step;
  }
}

// Columns [begin, end) of y, for one block of tokens.
void linear_block(Input x, int64_t tokens, const Matrix& w, int64_t begin, int64_t end,
                  const float* bias, Output y) {
  if (tokens <= kMaxNarrowTokens) begin = linear_narrow(x, tokens, w, begin, end, bias, y);
  if (begin == end) return;
  const float* const packed = pack_tokens(x, tokens, w.columns);
  const int64_t stride = round_up(tokens, kLanes);
  thread_local Scratch scratch;
  float* const sums = scratch.reserve(kStrip * stride);
  for (int64_t first = begin; first < end; first += kStrip) {
    const int64_t rows = std::min(kStrip, end - first);
    for (int64_t i = 0; i < rows; i += kTileRows) {
      multiply_rows(w, first + i, std::min(kTileRows, rows - i), packed, tokens, sums + i * stride,
                    stride);
    }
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

}  // namespace

void strided_linear(Input x, int64_t m, const Matrix& w, const float* bias, Output y) {
  const int64_t out = w.rows, in = w.columns, panels = ceil_div(m, kPanel);
  const int64_t block_tokens = std::min(kBlockFloats / std::max<int64_t>(in, 1), kMaxBlockTokens);
  const int64_t blocks = ceil_div(panels, std::max<int64_t>(block_tokens / kPanel, 1));
  parallel_blocks(blocks, ceil_div(out, kStrip), ceil_div(m, kLanes) * out * in,
                  [&](int64_t block, int64_t begin, int64_t end) {
                    const int64_t first = part_begin(panels, blocks, block) * kPanel;
                    const int64_t last =
                        std::min(part_begin(panels, blocks, block + 1) * kPanel, m);
                    linear_block(x.from_row(first), last - first, w, begin * kStrip,
                                 std::min(end * kStrip, out), bias, y.from_row(first));
                  });
}

void linear(const float* x, int64_t m, const Matrix& w, const float* bias, float* y) {
  strided_linear({x, w.columns}, m, w, bias, {y, w.rows});
}

TREADLE_SET_END
