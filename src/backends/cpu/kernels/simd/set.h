// One instruction set's kernels. Their contracts are in kernels.h and the headers beside it.
#pragma once

#include <cstdint>
#include <span>

#include "backends/cpu/kernels/kernels.h"
#include "backends/cpu/kernels/simd/target.h"

TREADLE_SET_BEGIN

void linear(const float* x, int64_t m, const Matrix& w, const float* bias, float* y);
void linears(const float* x, int64_t m, std::span<const Projection> projections);
void linear_input_grad(const float* dy, int64_t m, const Matrix& w, const float* addend, float* dx);
void linear_weight_grad(const float* dy, const float* x, int64_t m, int64_t out, int64_t in,
                        float* dw);
void widen(const Matrix& w, float* y);
void column_sum(const float* x, int64_t m, int64_t width, float* sums);
void add(const float* a, const float* b, int64_t n, float* y);

void attention(const float* q, const float* k, const float* v, const AttentionShape& shape,
               std::span<const AttentionSegment> layout, float* out, float* lse);
void attention_grad(const float* dout, const float* q, const float* k, const float* v,
                    const float* out, const float* lse, const AttentionShape& shape,
                    std::span<const AttentionSegment> layout, float* dq, float* dk, float* dv);

void norm(const float* x, const float* weight, const float* bias, const NormShape& shape, float* y);
void norm_grad(const float* dy, const float* x, const float* weight, const NormShape& shape,
               float* dx, float* dweight);

void rope(const float* x, const float* table, int64_t rows, const RopeShape& shape, bool inverse,
          float* y);

void activation(Activation f, const float* x, const float* up, int64_t n, float* y);
void activation_grad(Activation f, const float* dy, const float* x, const float* up, int64_t n,
                     float* dx, float* dup);
void clamped_swiglu(Swiglu f, const float* x, int64_t n, float* y);
void clamped_swiglu_grad(Swiglu f, const float* dy, const float* x, int64_t n, float* dx);
void soft_cap(const float* x, int64_t n, float cap, float* y);
void soft_cap_grad(const float* y, int64_t n, float cap, float* grad);

void softmax_stats(const float* logits, int64_t rows, int64_t width, float inverse_temperature,
                   float* lse, float* entropy);
void scaled_softmax(const float* logits, int64_t rows, int64_t width, float inverse_temperature,
                    const float* lse, const float* scales, float* y);
void sample(const float* logits, int64_t width, const float* lse, const SamplingRule& rule,
            const int32_t* rows, const double* uniforms, int64_t draws, int32_t* tokens);

double sum_of_squares(const float* x, int64_t n);
void adamw(const AdamWStep& step, int64_t n, float* weight, float* grad, float* exp_avg,
           float* exp_avg_sq, uint16_t* rounded);

void grouped_linear(const float* x, std::span<const int32_t> offsets, const Matrix& w, float* y);
void grouped_linear_input_grad(const float* dy, std::span<const int32_t> offsets, const Matrix& w,
                               float* dx);
void grouped_linear_weight_grad(const float* dy, const float* x, std::span<const int32_t> offsets,
                                int64_t out, int64_t in, float* dw);

void head_linear(const float* x, int64_t m, const Matrix& w, const HeadBlocks& blocks,
                 bool transposed, float* y);
void head_linear_weight_grad(const float* a, const float* b, int64_t m, const HeadBlocks& blocks,
                             int64_t all_rows, int64_t columns, float* dw);

void index_top_k(const Indexer& indexer, std::span<const AttentionSegment> layout, int64_t width,
                 int32_t* positions);
void latent_attention(const float* q, const float* kv, const LatentShape& shape,
                      std::span<const AttentionSegment> layout, const Selection& selection,
                      float* out, float* lse);
void latent_attention_grad(const float* dout, const float* q, const float* kv, const float* out,
                           const float* lse, const LatentShape& shape,
                           std::span<const AttentionSegment> layout, const Selection& selection,
                           float* dq, float* dkv);
double indexer_loss(const Indexer& indexer, const float* q, const float* kv,
                    const LatentShape& shape, std::span<const AttentionSegment> layout,
                    const Selection& selection, const float* weights, float* dq, float* dk,
                    float* dw);

void short_conv(const ShortConv& conv, const float* bias, float* y);
void short_conv_grad(const ShortConv& conv, const float* dy, const float* x, float* dx, float* dw);
void delta_rule(const DeltaRule& rule, float* out);
void delta_rule_grad(const DeltaRule& rule, const float* dout, const DeltaRuleGrads& grads);

TREADLE_SET_END
