#include "backends/cuda/kernels/set.cuh"

namespace treadle::cuda::TREADLE_TARGET {

const Kernels& kernels() {
  static constexpr Kernels kSet = {
      .norm = norm,
      .norm_grad = norm_grad,
      .rope_table = rope_table,
      .rope = rope,
      .move_rows = move_rows,
      .add_rows = add_rows,
      .activation = activation,
      .activation_grad = activation_grad,
      .logprobs = logprobs,
      .logits_grad = logits_grad,
      .join_vocabulary = join_vocabulary,
      .sample = sample,
      .attention = attention,
      .latent_attention_grad = latent_attention_grad,
      .index_top_k = index_top_k,
      .select_experts = select_experts,
      .expert_weights = expert_weights,
      .sort_by_expert = sort_by_expert,
      .combine = combine,
      .combine_grad = combine_grad,
      .grouped_linear = grouped_linear,
      .grouped_linear_input_grad = grouped_linear_input_grad,
      .grouped_linear_weight_grad = grouped_linear_weight_grad,
      .unpack = unpack,
      .adamw = adamw,
      .add_squares = add_squares,
  };
  return kSet;
}

}  // namespace treadle::cuda::TREADLE_TARGET
