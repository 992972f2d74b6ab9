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

// The queries from `first` on, as a call of their own to the set below.
void hand_on_rest(const KernelCall& c, int32_t first) {
  struct Rest {
    AttentionLayout layout;
    mutable LayoutCache cache;
  };
  const Rest& rest = c.cache.get<Rest>([&] {
    Rest own{{c.layout.begin() + first, c.layout.end()}};
    for (AttentionSegment& segment : own.layout) segment.queries.begin -= first;
    return own;
  });
  std::vector<Tensor> inputs(c.in.begin(), c.in.end());
  inputs[0] = inputs[0].slice(0, first);
  std::vector<OutputSlot> outputs;
  for (const OutputSlot& slot : c.out)
    outputs.push_back({{inputs[0].size(0), slot.shape[1]}, slot.dtype, slot.wanted});
  KernelCall{c.base_op, c.backend, c.arena, rest.layout, inputs, outputs, rest.cache}.fall_back();
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (outputs[i].wanted) c.output(i).slice(0, first).copy_(outputs[i].tensor);
  }
}

// The steps of decoding, which lead a pass, read their keys where they lie. Where queries share
// their keys, flash attention is faster, although it takes a copy.
bool attention(const KernelCall& c, Launcher& l) {
  const auto& op = c.op<ops::Attention>();
  const int32_t single = count_single_queries(c.layout);
  if (single == 0) return false;
  cuda::VisibleKeys keys = visible_keys(c, op.window);
  keys.queries = single;
  const auto head_dim = static_cast<int>(op.head_dim);
  const Tensor y = c.output(0).narrow(0, 0, single), lse = c.output(1).narrow(0, 0, single);
  if (!l.kernels.attention(
          l,
          {keys, width(c.in[0]) / head_dim, width(c.in[1]) / head_dim, head_dim, head_dim,
           static_cast<float>(op.scale), in(c.in[0]), in(c.in[1]), in(c.in[2])},
          out(y), out(lse))) {
    return false;
  }
  if (c.in.size() == 4) aten::add_sinks(y, lse, c.in[3]);
  if (single < c.in[0].size(0)) hand_on_rest(c, single);
  return true;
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
