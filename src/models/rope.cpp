#include "models/rope.h"

#include <algorithm>
#include <cmath>
#include <numbers>

// Frequencies are computed in fp32, step for step as transformers does: at position 100,000 one
// unit in the last place of a frequency already turns a channel by 0.006.

namespace treadle {
namespace {

constexpr double kTurn = 2 * std::numbers::pi;

// Slow channels are stretched by `factor`, fast ones stay, and those between are blended.
void scale_as_llama3(const Config& rope, double context, std::vector<float>& frequencies) {
  const auto factor = static_cast<float>(rope.positive("factor"));
  const double low = rope.positive("low_freq_factor"), high = rope.positive("high_freq_factor");
  if (high <= low) rope.refuse("high_freq_factor", "it must exceed low_freq_factor");
  for (float& frequency : frequencies) {
    const float wavelength = 1 / frequency * static_cast<float>(kTurn);
    if (wavelength > context / low) {
      frequency /= factor;
    } else if (wavelength >= context / high) {
      const float blend = (1 / wavelength * static_cast<float>(context) - static_cast<float>(low)) /
                          static_cast<float>(high - low);
      frequency = (1 - blend) * frequency / factor + blend * frequency;
    }
  }
}

// Returns the factor on the table.
double scale_as_yarn(const Config& rope, double context, double max_positions, double theta,
                     const std::vector<float>& periods, std::vector<float>& frequencies) {
  const double factor = rope.positive("factor", max_positions / context);
  const double width = 2.0 * static_cast<double>(periods.size());
  // The channel pair that makes so many turns over the original context.
  const auto pair_with = [&](const char* key, double fallback) {
    const double turns = rope.number(key, 0) > 0 ? rope.number(key, 0) : fallback;
    return width * std::log(context / (turns * kTurn)) / (2 * std::log(theta));
  };
  double first = pair_with("beta_fast", 32), last = pair_with("beta_slow", 1);
  if (rope.flag("truncate", true)) {
    first = std::floor(first);
    last = std::ceil(last);
  }
  first = std::max(first, 0.0);
  last = std::min(last, width - 1);
  const auto span = static_cast<float>(last == first ? 0.001 : last - first);
  for (size_t i = 0; i < periods.size(); ++i) {
    const float ramp = (static_cast<float>(i) - static_cast<float>(first)) / span;
    const float kept = 1 - std::clamp(ramp, 0.0F, 1.0F);
    const float stretched = 1 / (static_cast<float>(factor) * periods[i]);
    frequencies[i] = stretched * (1 - kept) + frequencies[i] * kept;
  }

  const auto gain = [&](double m) { return factor <= 1 ? 1 : 0.1 * m * std::log(factor) + 1; };
  const double m = rope.number("mscale", 0), m_all = rope.number("mscale_all_dim", 0);
  return rope.positive("attention_factor", m > 0 && m_all > 0 ? gain(m) / gain(m_all) : gain(1));
}

// Takes the factors for short sequences, and returns the factor on the table.
double scale_as_longrope(const Config& rope, double context, double max_positions,
                         const std::vector<float>& periods, std::vector<float>& frequencies) {
  const std::vector<double> factors = rope.positives("short_factor");
  if (factors.size() != periods.size()) {
    rope.refuse("short_factor", "it must list " + std::to_string(periods.size()) + " factors");
  }
  for (size_t i = 0; i < periods.size(); ++i)
    frequencies[i] = 1 / (static_cast<float>(factors[i]) * periods[i]);
  const double factor = rope.positive("factor", max_positions / context);
  return rope.positive("attention_factor",
                       factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(context)));
}

double turning_share(const Config& config, const Config& rope, const RopeDefaults& defaults,
                     bool is_proportional) {
  const char* key = "partial_rotary_factor";
  if (!defaults.share && !is_proportional) {
    rope.allow_only(key, {"1"});
    return 1;
  }
  const double share =
      rope.positive(key, defaults.share ? config.positive(key, defaults.share) : 1);
  if (share > 1) (rope.has(key) ? rope : config).refuse(key, "it must be at most 1");
  return share;
}

}  // namespace

Config rope_section(const Config& config, std::string_view fallback) {
  const Config scaling = config.section("rope_scaling");
  const Config parameters = config.section("rope_parameters", fallback);
  return scaling.keys().empty() ? parameters : scaling;
}

Config rope_section_of(const Config& config, const std::string& layer_type,
                       std::string_view fallback) {
  const Config kinds = config.section("rope_parameters", fallback);
  const Config full = kinds.section("full_attention"), sliding = kinds.section("sliding_attention");
  kinds.refuse_unconsulted();
  return layer_type == "full_attention" ? full.updated(config.section("rope_scaling")) : sliding;
}

RopeSettings read_rope(const Config& config, const Config& rope, int64_t head_dim,
                       const RopeDefaults& defaults) {
  const auto max_positions = static_cast<double>(
      config.integer("max_position_embeddings", defaults.max_positions, 1, INT32_MAX));
  const double theta = rope.positive("rope_theta", defaults.theta);
  const char* context_key = "original_max_position_embeddings";
  const double context = config.positive(
      context_key, defaults.context.value_or(rope.positive(context_key, max_positions)));
  const std::string type = rope.text("rope_type", rope.text("type", "default"));
  const bool is_proportional = type == "proportional";
  const auto turning =
      static_cast<int64_t>(head_dim * turning_share(config, rope, defaults, is_proportional));
  const int64_t width = is_proportional ? head_dim : turning;
  if (width == 0 || width % 2 != 0) {
    config.refuse(
        width < head_dim         ? "partial_rotary_factor"
        : config.has("head_dim") ? "head_dim"
                                 : "num_attention_heads",
        "rope needs an even number of channels in a head, and has " + std::to_string(width));
  }

  std::vector<float> periods, frequencies;
  for (int64_t channel = 0; channel < width; channel += 2) {
    const float exponent = static_cast<float>(channel) / static_cast<float>(width);
    periods.push_back(std::pow(static_cast<float>(theta), exponent));
    frequencies.push_back(channel + 1 < turning ? 1 / periods.back() : 0);
  }

  double scale = 1;
  std::optional<int64_t> limit;
  if (type == "linear" || is_proportional) {
    const double factor = is_proportional ? rope.positive("factor", 1) : rope.positive("factor");
    for (float& frequency : frequencies) frequency /= static_cast<float>(factor);
  } else if (type == "llama3") {
    scale_as_llama3(rope, context, frequencies);
  } else if (type == "yarn") {
    scale = scale_as_yarn(rope, context, max_positions, theta, periods, frequencies);
  } else if (type == "longrope" || type == "su") {
    scale = scale_as_longrope(rope, context, max_positions, periods, frequencies);
    if (rope.positives("long_factor") != rope.positives("short_factor"))
      limit = static_cast<int64_t>(context);
  } else if (type != "default") {
    rope.refuse(rope.has("rope_type") ? "rope_type" : "type",
                "only default, linear, llama3, yarn, longrope and proportional are supported");
  }
  rope.refuse_unconsulted();
  return {{frequencies, scale, DType::f32}, limit};
}

}  // namespace treadle
