// The two backward GEMMs. Both are c = a * b with the lanes along the rows of b, and differ in
// whether a lies transposed. A block of b is packed and stays in cache while strips of a pass.
#include <algorithm>
#include <cstring>
#include <utility>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/scratch.h"
#include "backends/cpu/kernels/simd/gemm/lookahead.h"
#include "backends/cpu/kernels/simd/gemm/strided_linear.h"
#include "backends/cpu/kernels/simd/gemm/tile.h"
#include "backends/cpu/kernels/simd/gemm/words.h"
#include "backends/cpu/kernels/simd/pack.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

constexpr int64_t kBlockWords = 192;  // Of depth.

// c[rows, b.columns] = a[rows, b.rows] * b.
struct Gemm {
  const float* a = nullptr;
  int64_t a_stride = 0;
  bool a_is_transposed = false;
  int64_t rows = 0;
  Matrix b;
  int64_t b_stride = 0;
  Output c;
  bool adds_to_c = false;
  const float* addend = nullptr;  // Laid out like c, and added last.

  bool has_few_rows() const {
    return kWordDepth == 1 && !a_is_transposed && rows <= 4 && !is_packed(b.dtype);
  }
};

// One word's row of each of the panels, which have `words` of them. `depth` rows are left.
template <class Element>
void pack_row(const Element* row, int64_t stride, int64_t depth, int64_t columns, int64_t words,
              float* packed) {
  int64_t j = 0;
  for (; depth >= kWordDepth && j + kPanel <= columns; j += kPanel) {
    TREADLE_UNROLL
    for (int64_t i = 0; i < kPanel; i += kLanes)
      store(packed + j * words + i, load_across(row + j + i, stride, kWordDepth, kLanes));
  }
  for (; j < columns; j += kLanes) {
    store(packed + j / kPanel * kPanel * words + j % kPanel,
          load_across(row + j, stride, depth, std::min(kLanes, columns - j)));
  }
}

// Panels of [words, kPanel], one after another.
void pack_panels(const Gemm& g, Span depth, Span columns, float* packed) {
  const int64_t block = block_size(g.b.dtype), before = columns.begin % block;
  const int64_t covering = round_up(before + columns.length, block);
  const int64_t words = words_for(depth.length);
  thread_local Scratch scratch;
  for (int64_t word = 0; word < words; ++word, packed += kPanel) {
    const int64_t k = std::min(word * kWordDepth, depth.length), left = depth.length - k;
    const int64_t first = (depth.begin + k) * g.b_stride + columns.begin;
    const auto pack = [&](const auto* row, int64_t stride) {
      pack_row(row, stride, left, columns.length, words, packed);
    };
    if (g.b.dtype == DType::f32) {
      pack(static_cast<const float*>(g.b.data) + first, g.b_stride);
    } else if (g.b.dtype == DType::bf16) {
      pack(static_cast<const uint16_t*>(g.b.data) + first, g.b_stride);
    } else {
      float* const rows = scratch.reserve(covering);
      for (int64_t i = 0; i < std::min(left, kWordDepth); ++i)
        read_words(g.b, first + i * g.b_stride - before, covering, rows + i * words_for(covering));
      pack(reinterpret_cast<const Operand*>(rows) + before, covering);
    }
  }
}

// The words of a strip of a: those of the tile from row i on begin at data + i * stride.
struct Strip {
  const float* data = nullptr;
  int64_t stride = 0;
  int64_t row_stride = stride, depth_stride = 1;
};

Strip strip_of_rows(const Gemm& g, Span rows, Span depth) {
  thread_local Scratch scratch;
  const Input words = rows_as_words({g.a + rows.begin * g.a_stride + depth.begin, g.a_stride},
                                    rows.length, depth.length, scratch);
  return {words.data, words.stride};
}

// Tiles of [words, kTileRows], one after another. AMX reads rows, so for it they are transposed.
Strip strip_of_columns(const Gemm& g, Span rows, Span depth) {
  const int64_t words = words_for(depth.length);
  thread_local Scratch scratch;
  float* const tiles = scratch.reserve(2 * kStrip * kBlockWords);
  for (int64_t word = 0; word < words; ++word) {
    const int64_t k = std::min(word * kWordDepth, depth.length), left = depth.length - k;
    const float* const from = g.a + (depth.begin + k) * g.a_stride + rows.begin;
    float own[kStrip];
    TREADLE_UNROLL
    for (int64_t i = 0; i < kStrip; i += kLanes) {
      store(own + i, rows.length == kStrip && left >= kWordDepth
                         ? load_across(from + i, g.a_stride, kWordDepth, kLanes)
                     : i < rows.length ? load_across(from + i, g.a_stride, left,
                                                     std::min(kLanes, rows.length - i))
                                       : Vec{});
    }
    TREADLE_UNROLL
    for (int64_t i = 0; i < kStrip; i += kTileRows)
      std::memcpy(tiles + i * words + word * kTileRows, own + i, kTileRows * sizeof(float));
  }
  if (kLeastWords == 1) return {tiles, words, 1, kTileRows};
  float* const transposed = tiles + kStrip * kBlockWords;
  for (int64_t i = 0; i < rows.length; i += kTileRows) {
    transpose([&](int64_t word) { return tiles + i * words + word * kTileRows; }, words, kTileRows,
              transposed + i * words, words);
  }
  return {transposed, words};
}

// A tile whose last vector would reach past the end of c's rows.
void multiply_edge(Product product, int64_t rows, int64_t columns) {
  float sums[kTileRows * kPanel];
  float* const c = std::exchange(product.c, sums);
  const int64_t c_stride = std::exchange(product.c_stride, kPanel);
  const bool adds = std::exchange(product.chain, Chain::overwrite) == Chain::add;
  multiply_tile(product, rows, ceil_div(columns, kLanes));
  for (int64_t i = 0; i < rows; ++i) {
    for (int64_t j = 0; j < columns; ++j) {
      float& to = c[i * c_stride + j];
      to = adds ? to + sums[i * kPanel + j] : sums[i * kPanel + j];
    }
  }
}

// Once the depth is done, while these rows of c are still in cache.
void add_addend(const Gemm& g, Span rows, Span columns, Span depth) {
  if (g.addend == nullptr || depth.end() < g.b.rows) return;
  for (int64_t i = rows.begin; i < rows.end(); ++i) {
    const float* const from = g.addend + i * g.c.stride;
    float* const to = g.c.row(i);
    for_each_vector(columns.begin, columns.end(), [=](int64_t j, auto count) {
      store(to + j, load(to + j, count) + load(from + j, count), count);
    });
  }
}

void multiply_strip(const Gemm& g, Span rows, Span columns, Span depth, const float* panels,
                    Lookahead next_a, Lookahead& next_b) {
  const Strip a = (g.a_is_transposed ? strip_of_columns : strip_of_rows)(g, rows, depth);
  Product product{.a_row_stride = a.row_stride,
                  .a_depth_stride = a.depth_stride,
                  .b_stride = kPanel,
                  .c_stride = g.c.stride,
                  .depth = words_for(depth.length),
                  .chain = g.adds_to_c || depth.begin > 0 ? Chain::add : Chain::overwrite};
  for (int64_t i = 0; i < rows.length; i += kTileRows) {
    const int64_t height = std::min(kTileRows, rows.length - i);
    product.a = a.data + i * a.stride;
    for (int64_t j = 0; j < columns.length; j += kPanel) {
      const int64_t width = std::min(kPanel, columns.length - j);
      product.b = panels + j * product.depth;
      product.c = g.c.row(rows.begin + i) + columns.begin + j;
      next_a.step();
      next_b.step();
      if (width % kLanes == 0) {
        multiply_tile(product, height, width / kLanes);
      } else {
        multiply_edge(product, height, width);
      }
    }
    add_addend(g, {rows.begin + i, height}, columns, depth);
  }
}

Lookahead look_at_a(const Gemm& g, Span rows, Span depth, int64_t steps) {
  if (g.a_is_transposed) return {g.a, DType::f32, g.a_stride, depth, rows, steps};
  return {g.a, DType::f32, g.a_stride, rows, depth, steps};
}

// Extends sums[rows, stride] by kDepth rows of b, from row `first` on.
template <int kDepth, class Element>
void extend_sums(const Gemm& g, Span rows, Span columns, int64_t first, float* sums,
                 int64_t stride) {
  const int64_t b_stride = g.b_stride;
  const Element* const b = static_cast<const Element*>(g.b.data) + first * b_stride + columns.begin;
  for (int64_t i = 0; i < rows.length; ++i, sums += stride) {
    Vec factors[kDepth];
    TREADLE_UNROLL
    for (int k = 0; k < kDepth; ++k)
      factors[k] = broadcast(g.a[(rows.begin + i) * g.a_stride + first + k]);
    for_each_vector(0, columns.length, [&](int64_t j, auto count) {
      Vec sum = load(sums + j);
      TREADLE_UNROLL
      for (int k = 0; k < kDepth; ++k)
        sum = fma(factors[k], load(b + k * b_stride + j, count), sum);
      store(sums + j, sum);
    });
  }
}

// So few rows would use a packed block only once, so b is read where it lies, in order. The chains
// are those of multiply_strip.
template <class Element>
void multiply_few_rows(const Gemm& g, Span rows, Span columns, Span depth) {
  constexpr int kDepth = 4;
  const int64_t stride = round_up(columns.length, kLanes), end = depth.begin + depth.length;
  thread_local Scratch scratch;
  float* const sums = scratch.reserve(rows.length * stride);
  std::fill_n(sums, rows.length * stride, 0.0f);
  int64_t k = depth.begin;
  for (; k + kDepth <= end; k += kDepth)
    extend_sums<kDepth, Element>(g, rows, columns, k, sums, stride);
  for (; k < end; ++k) extend_sums<1, Element>(g, rows, columns, k, sums, stride);
  const bool adds = g.adds_to_c || depth.begin > 0;
  for (int64_t i = 0; i < rows.length; ++i) {
    const float* const from = sums + i * stride;
    float* const to = g.c.row(rows.begin + i) + columns.begin;
    for_each_vector(0, columns.length, [=](int64_t j, auto count) {
      store(to + j, adds ? load(to + j, count) + load(from + j) : load(from + j), count);
    });
  }
  add_addend(g, rows, columns, depth);
}

void multiply_block(const Gemm& g, Span rows, Span columns) {
  thread_local Scratch scratch;
  float* const panels =
      g.has_few_rows() ? nullptr : scratch.reserve(kBlockWords * round_up(columns.length, kPanel));
  const int64_t tiles_across = ceil_div(columns.length, kPanel);
  const int64_t steps = ceil_div(g.b.rows, kBlockWords * kWordDepth);
  // Empty after the last.
  const auto depth_at = [&](int64_t step) {
    const int64_t begin = part_begin(g.b.rows, steps, step);
    return Span{begin, part_begin(g.b.rows, steps, std::min(step + 1, steps)) - begin};
  };
  const auto strip_at = [&](int64_t i) {
    return Span{rows.begin + i, std::min(kStrip, rows.length - i)};
  };
  for (int64_t step = 0; step < steps; ++step) {
    const Span depth = depth_at(step), next_depth = depth_at(step + 1);
    if (g.has_few_rows()) {
      (g.b.dtype == DType::bf16 ? multiply_few_rows<uint16_t>
                                : multiply_few_rows<float>)(g, rows, columns, depth);
      continue;
    }
    pack_panels(g, depth, columns, panels);
    Lookahead next_b(g.b.data, g.b.dtype, g.b_stride, next_depth, columns,
                     ceil_div(rows.length, kTileRows) * tiles_across);
    for (int64_t i = 0; i < rows.length; i += kStrip) {
      const Span strip = strip_at(i);
      const int64_t tiles = ceil_div(strip.length, kTileRows) * tiles_across;
      const Lookahead next_a = i + kStrip < rows.length
                                   ? look_at_a(g, strip_at(i + kStrip), depth, tiles)
                                   : look_at_a(g, strip_at(0), next_depth, tiles);
      multiply_strip(g, strip, columns, depth, panels, next_a, next_b);
    }
  }
}

void run(const Gemm& g) {
  const int64_t panels = ceil_div(g.b.columns, kPanel);
  const int64_t cost = g.rows * g.b.rows * ceil_div(g.b.columns, kLanes);
  const int64_t blocks = g.has_few_rows() ? std::min(panels, threads_for(cost))
                                          : ceil_div(panels, kBlockFloats / kBlockWords / kPanel);
  parallel_blocks(
      blocks, ceil_div(g.rows, kTileRows), cost, [&](int64_t block, int64_t begin, int64_t end) {
        const int64_t top = begin * kTileRows, bottom = std::min(end * kTileRows, g.rows);
        const int64_t left = part_begin(panels, blocks, block) * kPanel;
        const int64_t right = std::min(part_begin(panels, blocks, block + 1) * kPanel, g.b.columns);
        multiply_block(g, {top, bottom - top}, {left, right - left});
      });
}

}  // namespace

void strided_linear_input_grad(Input dy, int64_t m, const Matrix& w, const float* addend,
                               Output dx) {
  const Gemm g{.a = dy.data,
               .a_stride = dy.stride,
               .rows = m,
               .b = w,
               .b_stride = w.columns,
               .c = dx,
               .addend = addend};
  if (w.rows > 0) return run(g);
  for (int64_t i = 0; i < m; ++i) std::fill_n(dx.row(i), w.columns, 0.0f);
  add_addend(g, {0, m}, {0, w.columns}, {});
}

void strided_linear_weight_grad(Input dy, Input x, int64_t m, int64_t out, int64_t in, float* dw) {
  run({.a = dy.data,
       .a_stride = dy.stride,
       .a_is_transposed = true,
       .rows = out,
       .b = {.data = x.data, .rows = m, .columns = in},
       .b_stride = x.stride,
       .c = {dw, in},
       .adds_to_c = true});
}

void linear_input_grad(const float* dy, int64_t m, const Matrix& w, const float* addend,
                       float* dx) {
  strided_linear_input_grad({dy, w.rows}, m, w, addend, {dx, w.columns});
}

void linear_weight_grad(const float* dy, const float* x, int64_t m, int64_t out, int64_t in,
                        float* dw) {
  strided_linear_weight_grad({dy, out}, {x, in}, m, out, in, dw);
}

TREADLE_SET_END
