#pragma once

#include "models/config.h"
#include "ops/rope.h"

namespace treadle {

// What a family assumes for the keys that a config leaves out.
struct RopeDefaults {
  int64_t max_positions = 0;
  double theta = 10000;
  // Of a head's channels, the share that turns. Without it, partial_rotary_factor is refused.
  std::optional<double> share;
  std::string_view section = "{}";
  std::optional<double> context;  // The original_max_position_embeddings beside the section.
};

// The section that holds the rope settings: `rope_scaling` in older configs, else
// `rope_parameters`.
Config rope_section(const Config& config, std::string_view fallback = "{}");
// The same where each kind of layer has its own. `rope_scaling` changes only full attention's.
Config rope_section_of(const Config& config, const std::string& layer_type,
                       std::string_view fallback = "{}");

struct RopeSettings {
  ops::RopeTable table;
  // Under LongRoPE, a longer sequence would have every position turned differently.
  std::optional<int64_t> position_limit;
};

// For heads of this width, under default, linear, llama3, YaRN, LongRoPE or proportional scaling.
// `rope` is the config's section. Any key of it that nothing has consulted is refused.
RopeSettings read_rope(const Config& config, const Config& rope, int64_t head_dim,
                       const RopeDefaults& defaults);

}  // namespace treadle
