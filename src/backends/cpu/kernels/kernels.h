// The tuned CPU kernels: fp32 activations behind raw pointers, threaded with OpenMP, compiled once
// for each instruction set.
//
// Tensors are dense and row-major, with no alignment promised. Any count of rows may be zero.
// An output never overlaps an input, unless its comment allows that. On x86, denormal inputs and
// results count as zero.
//
// A kernel marked "invariant" gives each row a result that depends on that row's inputs alone, bit
// for bit: not on the number of rows, its place among them, the split of its keys into ranges or
// the number of threads. That is why the sampler and the trainer agree. All other kernels repeat
// their result bit for bit given the same arguments and number of threads.
#pragma once

#include <cstdint>
#include <span>
#include <string_view>

#include "backends/cpu/kernels/recurrent_kernels.h"
#include "backends/cpu/kernels/sparse_kernels.h"
#include "batch/attention_layout.h"
#include "graph/type.h"

namespace treadle::cpu {

// A weight matrix as checkpoints store it, [out, in]. It is widened or unpacked as it is read, and
// gives the same bits as its values would in the dtype that the set multiplies in.
struct Matrix {
  const void* data = nullptr;
  DType dtype = DType::f32;
  int64_t rows = 0;
  int64_t columns = 0;
};

// y[m, out] = x[m, in] * w^T + bias + addend[m, out], for some x. The last two may be null.
struct Projection {
  Matrix w;
  const float* bias = nullptr;
  float* y = nullptr;
  const float* addend = nullptr;
};

// Query head h reads key head h / (heads / kv_heads).
struct AttentionShape {
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int64_t head_dim = 0;
  int64_t key_rows = 0;  // Rows in k and v.
  float scale = 1;
  int32_t window = 0;            // A query sees only its last so many keys; 0 for all.
  const float* sinks = nullptr;  // If any: one more score for each head, whose value is zero.
};

// In each head, channels [offset, offset + width) turn in pairs and the others are copied. A pair
// is (j, j + width / 2), or (2j, 2j + 1) when interleaved.
struct RopeShape {
  int64_t heads = 0;
  int64_t head_dim = 0;
  int64_t offset = 0;
  int64_t width = 0;
  bool interleaved = false;
};

// y = (x - mean) / sqrt(variance + eps) * weight + bias along each row. Without `centered` the mean
// is taken as zero, which is RMS norm.
struct NormShape {
  int64_t rows = 0;
  int64_t width = 0;
  float eps = 0;
  bool centered = false;
};

enum class Activation { silu, gelu, gelu_tanh, relu, sigmoid };

// As ops::ClampedSwiglu.
struct Swiglu {
  float alpha = 1;
  float limit = 0;
};

// The distribution that a token is drawn from: softmax(logits * inverse_temperature), cut to the
// top_k likeliest (0: all), then to the fewest likeliest that hold top_p of what is left, then to
// those at least min_p times as likely as the likeliest. Ties go to the lower id.
struct SamplingRule {
  float inverse_temperature = 1;
  int64_t top_k = 0;
  float top_p = 1;
  float min_p = 0;

  bool operator==(const SamplingRule&) const = default;
};

struct AdamWStep {
  double lr = 0;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
  double grad_scale = 1;  // Multiplies each gradient first.
  int64_t step = 1;       // From 1.
};

struct Kernels {
  std::string_view name;  // "amx", "avx512_bf16", "avx512", "avx2" or "portable".
  // Whether its GEMMs round both operands to bf16: those with a matrix that is not in fp32, and all
  // gradients of weights. The sums are in fp32 all the same.
  bool multiplies_in_bf16 = false;

  // y[m, out] = x[m, in] * w^T + bias. `bias` may be null. Invariant.
  void (*linear)(const float* x, int64_t m, const Matrix& w, const float* bias, float* y);
  // The same bits for several matrices, which share the work of reading x.
  void (*linears)(const float* x, int64_t m, std::span<const Projection> projections);
  // dx[m, in] = dy[m, out] * w + addend, with the bits of a separate `add`. `addend` may be null.
  void (*linear_input_grad)(const float* dy, int64_t m, const Matrix& w, const float* addend,
                            float* dx);
  // dw[out, in] += dy[m, out]^T * x[m, in].
  void (*linear_weight_grad)(const float* dy, const float* x, int64_t m, int64_t out, int64_t in,
                             float* dw);
  // y[out, in] = w.
  void (*widen)(const Matrix& w, float* y);
  // sums[width] += the sum of the rows of x[m, width].
  void (*column_sum)(const float* x, int64_t m, int64_t width, float* sums);
  // y = a + b; y may be either of them.
  void (*add)(const float* a, const float* b, int64_t n, float* y);

  // q and out are [T, heads * head_dim], k and v [key_rows, kv_heads * head_dim], and lse, the
  // log-sum-exp of the scaled scores, [T, heads]. Rows of k and v outside the layout may hold
  // anything and are not read. Invariant.
  void (*attention)(const float* q, const float* k, const float* v, const AttentionShape& shape,
                    std::span<const AttentionSegment> layout, float* out, float* lse);
  // Overwrites all of dq, dk and dv. A key that several segments see gets their sum.
  void (*attention_grad)(const float* dout, const float* q, const float* k, const float* v,
                         const float* out, const float* lse, const AttentionShape& shape,
                         std::span<const AttentionSegment> layout, float* dq, float* dk, float* dv);

  // `bias` may be null. Invariant.
  void (*norm)(const float* x, const float* weight, const float* bias, const NormShape& shape,
               float* y);
  // Overwrites dx and adds to dweight; either may be null.
  void (*norm_grad)(const float* dy, const float* x, const float* weight, const NormShape& shape,
                    float* dx, float* dweight);

  // x and y are [rows, heads * head_dim]; `table` is [rows, width], each row's cosines and then its
  // sines. `inverse` negates the sines, which is the backward rule. Invariant.
  void (*rope)(const float* x, const float* table, int64_t rows, const RopeShape& shape,
               bool inverse, float* y);

  // y = f(x) * up, or f(x) when `up` is null. Invariant in each element.
  void (*activation)(Activation f, const float* x, const float* up, int64_t n, float* y);
  // `dup` is null when `up` is.
  void (*activation_grad)(Activation f, const float* dy, const float* x, const float* up, int64_t n,
                          float* dx, float* dup);
  // x has 2n elements. Invariant in each pair.
  void (*clamped_swiglu)(Swiglu f, const float* x, int64_t n, float* y);
  void (*clamped_swiglu_grad)(Swiglu f, const float* dy, const float* x, int64_t n, float* dx);
  // y = cap * tanh(x / cap); y may be x. Invariant in each element.
  void (*soft_cap)(const float* x, int64_t n, float cap, float* y);
  // Turns the gradient of y into that of x, in place.
  void (*soft_cap_grad)(const float* y, int64_t n, float cap, float* grad);

  // For each row of z = logits[rows, width] * inverse_temperature: its log-sum-exp, and the entropy
  // of softmax(z). A row holding NaN gives NaN. Invariant.
  void (*softmax_stats)(const float* logits, int64_t rows, int64_t width, float inverse_temperature,
                        float* lse, float* entropy);
  // y[r] = scales[r] * exp(logits[r] * inverse_temperature - lse[r]); y may be `logits`.
  void (*scaled_softmax)(const float* logits, int64_t rows, int64_t width,
                         float inverse_temperature, const float* lse, const float* scales,
                         float* y);
  // tokens[i] is drawn from row rows[i] of logits, whose log-sum-exp is lse[rows[i]]: going through
  // the tokens that the rule keeps in order of id, the first whose running share exceeds
  // uniforms[i], which lies in [0, 1). top_k = 1 is greedy. Always in [0, width). Invariant.
  void (*sample)(const float* logits, int64_t width, const float* lse, const SamplingRule& rule,
                 const int32_t* rows, const double* uniforms, int64_t draws, int32_t* tokens);

  // Accumulated in fp64; the same for any number of threads.
  double (*sum_of_squares)(const float* x, int64_t n);
  // One update as torch.optim.AdamW computes it, after which `grad` is zero. `rounded` may be null,
  // or receives the new weights as bf16, rounded to nearest even.
  void (*adamw)(const AdamWStep& step, int64_t n, float* weight, float* grad, float* exp_avg,
                float* exp_avg_sq, uint16_t* rounded);

  SparseKernels sparse;
  RecurrentKernels recurrent;
};

// The kernel sets that this machine can run, fastest first. The last is always "portable".
std::span<const Kernels* const> available_kernels();

}  // namespace treadle::cpu
