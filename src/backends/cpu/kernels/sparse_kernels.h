// The CPU kernels of latent attention, the indexer and experts. The conventions of kernels.h hold,
// "invariant" among them. No kernel here holds anything of size tokens x tokens.
#pragma once

#include <cstdint>
#include <span>

#include "batch/attention_layout.h"

namespace treadle::cpu {

struct Matrix;

// A matrix's rows are cut into `heads` equal runs, and block h is `rows` rows of run h, from its
// row `first_row`.
struct HeadBlocks {
  int64_t heads = 0;
  int64_t first_row = 0;
  int64_t rows = 0;
};

// The keys that each query attends to: positions[T, width] in its own sequence, ascending, with -1
// filling the end of a row. With null positions, every key that it sees.
struct Selection {
  const int32_t* positions = nullptr;
  int64_t width = 0;
};

// All heads share one key row of `key_width`, whose first `value_width` channels are its value.
struct LatentShape {
  int64_t heads = 0;
  int64_t key_width = 0;
  int64_t value_width = 0;
  int64_t key_rows = 0;
  float scale = 1;
};

// The index score of key s for query t is scale * sum_j w[t, j] * relu(q[t, j] . k[s]), with
// q [T, heads * head_dim], k [key_rows, head_dim] and w [T, heads].
struct Indexer {
  const float* q = nullptr;
  const float* k = nullptr;
  const float* w = nullptr;
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t key_rows = 0;
  float scale = 1;
};

struct SparseKernels {
  // `w` is the first of offsets.size() - 1 matrices that lie one after another. Rows
  // [offsets[e], offsets[e + 1]) of x go through matrix e, as in Kernels::linear. Invariant.
  void (*grouped_linear)(const float* x, std::span<const int32_t> offsets, const Matrix& w,
                         float* y);
  void (*grouped_linear_input_grad)(const float* dy, std::span<const int32_t> offsets,
                                    const Matrix& w, float* dx);
  // Adds to dw[groups, out, in]; the matrix of an empty group is not touched.
  void (*grouped_linear_weight_grad)(const float* dy, const float* x,
                                     std::span<const int32_t> offsets, int64_t out, int64_t in,
                                     float* dw);

  // For each head, y[m, heads * rows] = x[m, heads * columns] * block^T, or when `transposed`,
  // y[m, heads * columns] = x[m, heads * rows] * block. Invariant both ways.
  void (*head_linear)(const float* x, int64_t m, const Matrix& w, const HeadBlocks& blocks,
                      bool transposed, float* y);
  // Block h of dw[all_rows, columns] += a[m, heads * rows]_h^T * b[m, heads * columns]_h.
  void (*head_linear_weight_grad)(const float* a, const float* b, int64_t m,
                                  const HeadBlocks& blocks, int64_t all_rows, int64_t columns,
                                  float* dw);

  // Writes a Selection of `width`: for each query, the positions of the best-scoring keys that it
  // sees. Ties go to the lower position, -0 equals +0, and NaN ranks last. Invariant.
  void (*index_top_k)(const Indexer& indexer, std::span<const AttentionSegment> layout,
                      int64_t width, int32_t* positions);

  // q is [T, heads * key_width], kv [key_rows, key_width], out [T, heads * value_width] and lse
  // [T, heads]. Work grows with the selected keys alone. Invariant.
  void (*latent_attention)(const float* q, const float* kv, const LatentShape& shape,
                           std::span<const AttentionSegment> layout, const Selection& selection,
                           float* out, float* lse);
  // Overwrites all of dq and dkv.
  void (*latent_attention_grad)(const float* dout, const float* q, const float* kv,
                                const float* out, const float* lse, const LatentShape& shape,
                                std::span<const AttentionSegment> layout,
                                const Selection& selection, float* dq, float* dkv);

  // Returns sum_t weights[t] * sum_s p * (log max(p, 1e-10) - log softmax(index scores)), over the
  // selected keys s, where p is the mean over the heads of latent attention's probabilities on
  // those keys. Overwrites all of dq, dk and dw with its gradient in the indexer's q, k and w.
  double (*indexer_loss)(const Indexer& indexer, const float* q, const float* kv,
                         const LatentShape& shape, std::span<const AttentionSegment> layout,
                         const Selection& selection, const float* weights, float* dq, float* dk,
                         float* dw);
};

}  // namespace treadle::cpu
