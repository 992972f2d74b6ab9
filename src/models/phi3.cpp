// Phi-3 and Phi-4: Llama with q, k and v in one matrix, and the MLP's gate and up in another.

#include "models/families.h"
#include "models/grouped_attention.h"

namespace treadle {

void build_phi3(ModelBuilder& b) {
  for (const char* key : {"resid_pdrop", "embd_pdrop"}) b.config.allow_only(key, {"0"});
  // transformers would take "yarn" for LongRoPE here.
  for (const char* key : {"rope_type", "type"}) {
    rope_section(b.config).allow_only(key, {R"("default")", R"("longrope")", R"("su")"});
  }
  Decoder decoder(b, {.vocab_size = 32064,
                      .hidden_size = 3072,
                      .num_layers = 32,
                      .norm_eps = 1e-5,
                      .pad_token_id = 32000});
  const int64_t width = b.config.dimension("intermediate_size", 8192);
  const Block attention =
      grouped_attention(decoder, {.rope = {.max_positions = 4096, .share = 1, .context = 4096},
                                  .windows = decoder.uniform_windows(0),
                                  .fused_qkv = true});
  decoder.build(attention, [&](const std::string& name, int, Value x) {
    const Values halves = b.fused_linear(name + ".gate_up_proj", x, {{width}, {width}});
    const Value y = b.activate(decoder.activation(), halves[0], halves[1]);
    return b.linear(name + ".down_proj", y, decoder.hidden_size, false, ShardSpec::inputs());
  });
}

}  // namespace treadle
