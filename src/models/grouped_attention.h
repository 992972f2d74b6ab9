// Grouped-query attention with rope, and the ways in which families vary it.
#pragma once

#include "models/decoder.h"

namespace treadle {

struct AttentionHeads {
  int64_t heads = 32;
  int64_t kv_heads = 0;  // As a default, 0 is as many as query heads.
  int64_t head_dim = 0;  // As a default, 0 is the hidden size over the heads.
};

AttentionHeads read_heads(const Decoder& decoder, const Config& config,
                          const AttentionHeads& defaults);

// The tables that turn a layer's queries and keys. Without them, nothing turns.
struct RopeTables {
  Value queries, keys;
};

enum class QkNorm { none, each_head, all_heads };

struct AttentionOptions {
  AttentionHeads defaults;
  RopeDefaults rope;
  bool qkv_bias = false;
  bool output_bias = false;
  QkNorm qk_norm = QkNorm::none;
  std::vector<int64_t> windows;  // By layer. Without any, layer_types must be all full attention.
  std::optional<double> scale;   // By default 1 / sqrt(head_dim).
  bool fused_qkv = false;        // Whether one module, qkv_proj, gives all three.
  bool gated =
      false;  // Whether q_proj also gives each head a gate, whose sigmoid scales its output.
  bool sinks = false;
  // Where layers differ in them; `rope` is then not read.
  std::function<RopeTables(int layer)> tables;
  const char *q_norm = ".q_norm", *k_norm = ".k_norm", *output = ".o_proj";
};

Block grouped_attention(Decoder& decoder, AttentionOptions options);

// For `tables`, where layers with a window have rope settings of their own.
std::function<RopeTables(int)> tables_by_layer_type(Decoder& decoder,
                                                    const AttentionOptions& options,
                                                    double sliding_theta);

}  // namespace treadle
