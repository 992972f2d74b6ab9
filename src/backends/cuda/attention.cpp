// Decoding's attention, latent attention and the indexer on the CUDA kernels.

#include "ops/attention.h"

#include "backends/aten/flash.h"
#include "backends/cuda/launcher.h"
#include "ops/latent_attention.h"

namespace treadle::cuda_ops {
namespace {

cuda::VisibleKeys visible_keys(const KernelCall& c, int64_t window = 0) {
  const KeyTable& table = c.key_table(window);
  return {table.key_counts.size(0), ints(table.key_rows), ints(table.first_key),
          ints(table.key_counts), table.max_keys};
}

// Where queries share their keys, flash attention is faster.
bool attention(const KernelCall& c, Launcher& l) {
  const auto& op = c.op<ops::Attention>();
  if (std::ssize(c.layout) < c.in[0].size(0) || !c.key_table(op.window).one_query_each)
    return false;
  const auto head_dim = static_cast<int>(op.head_dim);
  const bool ran = l.kernels.attention(
      l,
      {visible_keys(c, op.window), width(c.in[0]) / head_dim, width(c.in[1]) / head_dim, head_dim,
       head_dim, static_cast<float>(op.scale), in(c.in[0]), in(c.in[1]), in(c.in[2])},
      out(c.output(0)), out(c.output(1)));
  if (ran && c.in.size() == 4) aten::add_sinks(c.output(0), c.output(1), c.in[3]);
  return ran;
}

// From (q, kv, [selection]).
cuda::Attention latent_of(const KernelCall& c, std::span<const Tensor> inputs) {
  const auto& op = c.op<ops::LatentAttentionBase>();
  const bool is_sparse = inputs.size() == 3;
  return {.keys = visible_keys(c),
          .heads = width(inputs[0]) / width(inputs[1]),
          .key_width = width(inputs[1]),
          .value_width = static_cast<int>(op.value_width),
          .scale = static_cast<float>(op.scale),
          .q = in(inputs[0]),
          .k = in(inputs[1]),
          .selection = is_sparse ? ints(inputs[2]) : nullptr,
          .selection_width = is_sparse ? width(inputs[2]) : 0};
}

bool latent_attention(const KernelCall& c, Launcher& l) {
  return l.kernels.attention(l, latent_of(c, c.in), out(c.output(0)), out(c.output(1)));
}

bool latent_attention_grad(const KernelCall& c, Launcher& l) {
  return accumulate(c, 1, [&](float* dkv) {
    return l.kernels.latent_attention_grad(
        l, latent_of(c, c.in.subspan(3)),
        {in(c.in[0]), in(c.in[1]), in(c.in[2]), out(c.output(0)), dkv});
  });
}

bool index_top_k(const KernelCall& c, Launcher& l) {
  return l.kernels.index_top_k(
      l, {visible_keys(c), width(c.in[2]), width(c.in[1]), width(c.output(0)), in(c.in[0]),
          in(c.in[1]), in(c.in[2]), ints(c.output(0))});
}

}  // namespace

void add_attention_kernels(KernelTable& table) {
  table["attention"] = kernel<attention>;
  table["latent_attention"] = kernel<latent_attention>;
  table["latent_attention_grad"] = kernel<latent_attention_grad>;
  table["index_top_k"] = kernel<index_top_k>;
}

}  // namespace treadle::cuda_ops
