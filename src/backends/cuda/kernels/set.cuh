// The functions behind the table in kernels.h.
#pragma once

#include "backends/cuda/kernels/target.cuh"

namespace treadle::cuda::TREADLE_TARGET {

bool norm(Queue& queue, const Norm& a);
bool norm_grad(Queue& queue, const NormGrad& a);
bool rope_table(Queue& queue, const RopeTable& a);
void rope(Queue& queue, const Rope& a);
void move_rows(Queue& queue, const MoveRows& a);
void add_rows(Queue& queue, const AddRows& a);
void activation(Queue& queue, const Activation& a, Out y);
void activation_grad(Queue& queue, const Activation& a, In dy, Out dx, Out dup);
void logprobs(Queue& queue, const HeadChunk& a, float* logprobs, float* lse);
void logits_grad(Queue& queue, const HeadChunk& a, const float* dlogprobs, const float* lse,
                 Out dlogits);
void join_vocabulary(Queue& queue, const JoinVocabulary& a);
bool sample(Queue& queue, const Sample& a);
bool attention(Queue& queue, const Attention& a, Out out, Out lse);
bool latent_attention_grad(Queue& queue, const Attention& a, const AttentionGrad& g);
bool index_top_k(Queue& queue, const IndexTopK& a);
bool select_experts(Queue& queue, const Router& a, In bias, int groups, int top_groups,
                    int32_t* chosen);
void expert_weights(Queue& queue, const Router& a, const int32_t* chosen, bool normalized,
                    float scale, Out weights);
void sort_by_expert(Queue& queue, const SortByExpert& a);
void combine(Queue& queue, const Combine& a, Out out);
void combine_grad(Queue& queue, const Combine& a, In dout, Out dy, Out dweights);
bool grouped_linear(Queue& queue, const Groups& a, In x, In w, Out y);
bool grouped_linear_input_grad(Queue& queue, const Groups& a, In dy, In w, Out dx);
bool grouped_linear_weight_grad(Queue& queue, const Groups& a, In dy, In x, float* dw);
void unpack(Queue& queue, const Unpack& a);
void adamw(Queue& queue, const AdamW& a);
void add_squares(Queue& queue, const float* x, int64_t count, double* total);

}  // namespace treadle::cuda::TREADLE_TARGET
