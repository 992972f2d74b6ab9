// The CUDA kernels: fp32 arithmetic on raw device pointers. They compute what the ops of the same
// names do, and docs/internals/cuda-kernels.md says how.
//
// Arrays are dense and row-major, aligned only to their elements, and may have no rows. A call
// queues its work and returns. One that returns false has queued nothing, because the shape is more
// than the kernel can hold. Results repeat bit for bit, except where a comment says otherwise.
#pragma once

#include <cstdint>

namespace treadle::cuda {

// What the kernels fit themselves to. These are an H100's.
struct Limits {
  int multiprocessors = 132;
  int64_t shared_bytes = int64_t{227} * 1024;  // For a block. An A100 has 163 KiB, an RTX card 99.

  // Enough to keep every multiprocessor busy.
  int64_t blocks_to_fill() const { return int64_t{4} * multiprocessors; }
};

// Where a call's work goes.
class Queue {
 public:
  void* stream = nullptr;
  int device = 0;
  Limits limits;

  // Device memory, aligned to 16 bytes, that lasts until the work of this call is done.
  virtual void* scratch(int64_t bytes) = 0;

 protected:
  ~Queue() = default;
};

// Arrays of fp32 or bf16, which is rounded to nearest even. Null stands for an absent one.
struct In {
  const void* data = nullptr;
  bool is_bf16 = false;
};
struct Out {
  void* data = nullptr;
  bool is_bf16 = false;
};

struct NormShape {
  int64_t rows = 0;
  int width = 0;
  float eps = 0;
  bool centered = false;
};

// With a residual, sum = x + residual, and y is the norm of that sum as it is stored.
struct Norm {
  NormShape shape;
  In x, residual, weight, bias;
  Out sum, y;
};

// `dresidual` is added to dx, and the weight's gradient to `dweight`. Each may be absent.
struct NormGrad {
  NormShape shape;
  In dy, x, weight, dresidual;
  Out dx;
  float* dweight = nullptr;
};

struct RopeTable {
  const int32_t* positions = nullptr;
  int64_t rows = 0;
  const float* host_frequencies = nullptr;
  int frequencies = 0;
  double scale = 1;
  Out table;
};

// With `slots`, row r goes to row slots[r] of y, or nowhere if that is negative.
struct Rope {
  int64_t rows = 0;
  int heads = 0, head_dim = 0, offset = 0, table_width = 0;
  bool interleaved = false, inverse = false;
  In x, table;
  const int32_t* slots = nullptr;
  Out y;
};

// y[to[r]] = x[from[r]], where a null list stands for r itself. A negative source gives zeros, and
// a negative target is skipped.
struct MoveRows {
  int64_t rows = 0;
  int width = 0;
  In x;
  const int32_t* from = nullptr;
  const int32_t* to = nullptr;
  Out y;
};

// sums[to[r]] += x[r], unless to[r] is negative or `frozen_row`. It adds with atomics, so its last
// bits vary from run to run.
struct AddRows {
  int64_t rows = 0;
  int width = 0;
  In x;
  const int32_t* to = nullptr;
  int64_t frozen_row = -1;
  float* sums = nullptr;
};

enum class Nonlinearity { silu, gelu, gelu_tanh, relu };

// The rows of x, up and their gradients lie `stride` apart, so that the two can be the halves of
// one matrix. `up` may be absent.
struct Activation {
  Nonlinearity f = Nonlinearity::silu;
  int64_t rows = 0;
  int width = 0, stride = 0;
  In x, up;
};

// The logits of the head's rows [first_row, first_row + rows), and all of the head's targets.
struct HeadChunk {
  In logits;
  int64_t first_row = 0, rows = 0;
  int vocab = 0;
  float inverse_temperature = 1;
  const int32_t* target_rows = nullptr;
  const int32_t* target_ids = nullptr;
  int64_t targets = 0;
};

struct JoinVocabulary {
  int shares = 1, vocab = 0;
  int64_t rows = 0, targets = 0;
  const float* share_logprobs = nullptr;
  const float* share_lse = nullptr;  // [shares, rows]
  const int32_t* target_rows = nullptr;
  const int32_t* target_ids = nullptr;
  float* logprobs = nullptr;
  float* lse = nullptr;
};

// Tokens are always in [0, vocab). A row that holds NaN gives NaN as its log-probability.
struct Sample {
  In logits;
  int vocab = 0;
  const double* rules = nullptr;  // Four for each row of logits; see ops::Sample.
  int64_t draws = 0;
  const int32_t* rows = nullptr;
  const double* uniforms = nullptr;
  int32_t* tokens = nullptr;
  Out logprobs, entropy;
};

// Query t sees counts[t] keys, and the one at position p lies in row rows[first[t] + p]. A query
// that sees none is padding, and gets zeros.
struct VisibleKeys {
  int64_t queries = 0;
  const int32_t* rows = nullptr;
  const int32_t* first = nullptr;
  const int32_t* counts = nullptr;
  int64_t max_count = 0;  // Any upper bound.
};

// q is [queries, heads * key_width], k [rows, kv_heads * key_width] and v [rows, kv_heads *
// value_width], all of one type. Without v, a key's first channels are its value. `selection`, if
// any, is [queries, selection_width]: positions, with -1 filling the end of a row.
struct Attention {
  VisibleKeys keys;
  int heads = 0, kv_heads = 1, key_width = 0, value_width = 0;
  float scale = 1;
  In q, k, v;
  const int32_t* selection = nullptr;
  int selection_width = 0;
};

// Adds to dk with atomics, so its last bits vary from run to run. dout has the type of q.
struct AttentionGrad {
  In dout, out, lse;
  Out dq;
  float* dk = nullptr;
};

// q is [queries, heads * head_dim], k [rows, head_dim] of the same type, and w [queries, heads].
// Ties go to the lower position, -0 equals +0, and NaN ranks last.
struct IndexTopK {
  VisibleKeys keys;
  int heads = 0, head_dim = 0, top_k = 0;
  In q, k, w;
  int32_t* selection = nullptr;
  int64_t max_scores = int64_t{1} << 25;  // Held at once, unless four queries have more.
};

struct Router {
  In logits;
  int64_t tokens = 0;
  int experts = 0, k = 0;
  bool sigmoid = false;  // Else softmax.
};

struct SortByExpert {
  const int32_t* chosen = nullptr;
  int64_t tokens = 0;
  int experts = 0, k = 0;
  int32_t* token_of_row = nullptr;
  int32_t* places = nullptr;
  int32_t* offsets = nullptr;
};

struct Combine {
  int64_t tokens = 0;
  int k = 0, width = 0;
  In y, weights;
  const int32_t* places = nullptr;
};

// Rows [offsets[g], offsets[g + 1]) of x[rows, inputs] and y[rows, outputs] belong to the matrix
// w[g, outputs, inputs]. The factors are bf16.
struct Groups {
  int64_t rows = 0;
  int count = 0, outputs = 0, inputs = 0;
  const int32_t* offsets = nullptr;
};

// Blocks of `size` elements, as cpu/kernels/blocks.h lays them out. A scale of 4 bytes is a float,
// and one of 1 an exponent.
struct Unpack {
  const uint8_t* data = nullptr;
  int64_t blocks = 0;
  int size = 0, scale_bytes = 0;
  const float* values = nullptr;  // Of the 16 codes.
  Out y;
};

// One update as torch.optim.AdamW computes it, after which `grad` is zero.
struct AdamW {
  double lr = 0, beta1 = 0, beta2 = 0, eps = 0, weight_decay = 0, grad_scale = 1;
  int64_t step = 1, count = 0;
  float* master = nullptr;
  float* grad = nullptr;
  float* exp_avg = nullptr;
  float* exp_avg_sq = nullptr;
  Out copy;  // Of the new weights, if any.
};

struct Kernels {
  bool (*norm)(Queue&, const Norm&);
  bool (*norm_grad)(Queue&, const NormGrad&);
  bool (*rope_table)(Queue&, const RopeTable&);
  void (*rope)(Queue&, const Rope&);
  void (*move_rows)(Queue&, const MoveRows&);
  void (*add_rows)(Queue&, const AddRows&);
  void (*activation)(Queue&, const Activation&, Out y);
  void (*activation_grad)(Queue&, const Activation&, In dy, Out dx, Out dup);

  // Each touches the chunk's own part of the arrays that it takes, which are the whole head's, save
  // `dlogits`. That is the chunk's, and may be its logits.
  void (*logprobs)(Queue&, const HeadChunk&, float* logprobs, float* lse);
  void (*logits_grad)(Queue&, const HeadChunk&, const float* dlogprobs, const float* lse,
                      Out dlogits);
  void (*join_vocabulary)(Queue&, const JoinVocabulary&);
  bool (*sample)(Queue&, const Sample&);

  bool (*attention)(Queue&, const Attention&, Out out, Out lse);
  // For attention without v.
  bool (*latent_attention_grad)(Queue&, const Attention&, const AttentionGrad&);
  bool (*index_top_k)(Queue&, const IndexTopK&);

  bool (*select_experts)(Queue&, const Router&, In bias, int groups, int top_groups,
                         int32_t* chosen);
  void (*expert_weights)(Queue&, const Router&, const int32_t* chosen, bool normalized, float scale,
                         Out weights);
  void (*sort_by_expert)(Queue&, const SortByExpert&);
  void (*combine)(Queue&, const Combine&, Out out);
  void (*combine_grad)(Queue&, const Combine&, In dout, Out dy, Out dweights);
  bool (*grouped_linear)(Queue&, const Groups&, In x, In w, Out y);
  bool (*grouped_linear_input_grad)(Queue&, const Groups&, In dy, In w, Out dx);
  // Adds to dw, and does not touch the matrix of a group without rows.
  bool (*grouped_linear_weight_grad)(Queue&, const Groups&, In dy, In x, float* dw);

  void (*unpack)(Queue&, const Unpack&);

  void (*adamw)(Queue&, const AdamW&);
  // *total += the sum of the squares, in fp64.
  void (*add_squares)(Queue&, const float* x, int64_t count, double* total);
};

// The same source, as nvcc compiles it and as the tests do for their emulated grid.
namespace gpu {
const Kernels& kernels();
const Limits& limits_of(int device);
}  // namespace gpu
namespace host {
const Kernels& kernels();
}

}  // namespace treadle::cuda
