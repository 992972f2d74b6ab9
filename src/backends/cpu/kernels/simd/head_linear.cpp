// A GEMM for each head, on that head's columns of the activations.
#include <algorithm>

#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/gemm/strided_linear.h"
#include "backends/cpu/kernels/simd/set.h"

TREADLE_SET_BEGIN
namespace {

// The heads take turns on a block of tokens, so that memory is read and written roughly in order.
constexpr int64_t kBlockTokens = 192;

}  // namespace

void head_linear(const float* x, int64_t m, const Matrix& w, const HeadBlocks& blocks,
                 bool transposed, float* y) {
  const int64_t heads = blocks.heads;
  const int64_t in = transposed ? blocks.rows : w.columns;
  const int64_t out = transposed ? w.columns : blocks.rows;
  const int64_t cost = ceil_div(m, kLanes) * heads * in * out;
  parallel_tasks(ceil_div(m, kBlockTokens) * heads, cost, [&](int64_t task) {
    const int64_t head = task % heads, first = task / heads * kBlockTokens;
    const int64_t tokens = std::min(kBlockTokens, m - first);
    const Matrix block = row_block(w, head * (w.rows / heads) + blocks.first_row, blocks.rows);
    const Input from{x + (first * heads + head) * in, heads * in};
    const Output to{y + (first * heads + head) * out, heads * out};
    if (transposed) {
      strided_linear_input_grad(from, tokens, block, nullptr, to);
    } else {
      strided_linear(from, tokens, block, nullptr, to);
    }
  });
}

void head_linear_weight_grad(const float* a, const float* b, int64_t m, const HeadBlocks& blocks,
                             int64_t all_rows, int64_t columns, float* dw) {
  if (m == 0) return;
  const int64_t heads = blocks.heads, rows = blocks.rows;
  parallel_tasks(heads, m * heads * rows * ceil_div(columns, kLanes), [&](int64_t head) {
    strided_linear_weight_grad({a + head * rows, heads * rows},
                               {b + head * columns, heads * columns}, m, rows, columns,
                               dw + (head * (all_rows / heads) + blocks.first_row) * columns);
  });
}

TREADLE_SET_END
