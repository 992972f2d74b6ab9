#include "backends/cpu/kernels/simd/set.h"

namespace treadle::cpu::TREADLE_SET {

// A constant, so that no code of this set runs before the processor has been asked.
#if defined(TREADLE_BF16)
extern constinit const Kernels kGemms = {
    .name = TREADLE_QUOTE(TREADLE_SET),
    .linears = linears,
    .linear_input_grad = linear_input_grad,
    .linear_weight_grad = linear_weight_grad,
    .sparse = {grouped_linear, grouped_linear_input_grad, grouped_linear_weight_grad},
};
#else
extern constinit const Kernels kKernels = {
    .name = TREADLE_QUOTE(TREADLE_SET),
    .linear = linear,
    .linears = linears,
    .linear_input_grad = linear_input_grad,
    .linear_weight_grad = linear_weight_grad,
    .widen = widen,
    .column_sum = column_sum,
    .add = add,
    .attention = attention,
    .attention_grad = attention_grad,
    .norm = norm,
    .norm_grad = norm_grad,
    .rope = rope,
    .activation = activation,
    .activation_grad = activation_grad,
    .clamped_swiglu = clamped_swiglu,
    .clamped_swiglu_grad = clamped_swiglu_grad,
    .soft_cap = soft_cap,
    .soft_cap_grad = soft_cap_grad,
    .softmax_stats = softmax_stats,
    .scaled_softmax = scaled_softmax,
    .sample = sample,
    .sum_of_squares = sum_of_squares,
    .adamw = adamw,
    .sparse =
        {
            .grouped_linear = grouped_linear,
            .grouped_linear_input_grad = grouped_linear_input_grad,
            .grouped_linear_weight_grad = grouped_linear_weight_grad,
            .head_linear = head_linear,
            .head_linear_weight_grad = head_linear_weight_grad,
            .index_top_k = index_top_k,
            .latent_attention = latent_attention,
            .latent_attention_grad = latent_attention_grad,
            .indexer_loss = indexer_loss,
        },
    .recurrent = {short_conv, short_conv_grad, delta_rule, delta_rule_grad},
};
#endif

}  // namespace treadle::cpu::TREADLE_SET
