#include "models/config.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace treadle {

using Json = nlohmann::json;

Json parse_json(std::string_view text, std::string_view what) {
  constexpr int kMaxDepth = 64;
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string && c == '\\') ++i;
    if (c == '"') in_string = !in_string;
    if (in_string) continue;
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    if (depth > kMaxDepth) throw InputError("{} nests more than {} deep", what, kMaxDepth);
  }
  try {
    return Json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view message = error.what();
    throw InputError("{} is not valid JSON: {}", what, message.substr(message.find(']') + 2));
  }
}

Config Config::parse(std::string_view text, const std::string& what) {
  Config config;
  config.what_ = what;
  config.json_ = std::make_shared<Json>(parse_json(text, what));
  if (!config.json_->is_object()) throw InputError("{} must be a JSON object", what);
  return config;
}

const Json* Config::find(const std::string& key) const {
  consulted_->insert(key);
  const auto found = json_->find(key);
  return found == json_->end() || found->is_null() ? nullptr : &*found;
}

bool Config::has(const std::string& key) const { return find(key) != nullptr; }

bool Config::is_null(const std::string& key) const { return !has(key) && json_->contains(key); }

bool Config::is_text(const std::string& key) const { return has(key) && find(key)->is_string(); }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> result;
  for (const auto& item : json_->items()) result.push_back(item.key());
  return result;
}

void Config::refuse(const std::string& key, std::string_view reason) const {
  const Json* value = find(key);
  if (!value) throw InputError("{} lacks {}{}: {}", what_, prefix_, key, reason);
  constexpr size_t kShown = 120;
  std::string shown = value->dump(-1, ' ', /*ensure_ascii=*/true);
  if (shown.size() > kShown) shown = shown.substr(0, kShown) + "...";
  throw InputError("{} has {}{}={}: {}", what_, prefix_, key, shown, reason);
}

int64_t Config::integer(const std::string& key, int64_t fallback, int64_t least,
                        int64_t most) const {
  const Json* value = find(key);
  if (!value) return fallback;
  const double number = value->is_number() ? value->get<double>() : NAN;
  if (number != std::floor(number) || number < least || number > most) {
    refuse(key, fmt::format("it must be a whole number from {} to {}", least, most));
  }
  return static_cast<int64_t>(number);
}

double Config::number(const std::string& key, double fallback) const {
  const Json* value = find(key);
  if (!value) return fallback;
  if (!value->is_number() || value->get<double>() < 0) refuse(key, "it must be a number from 0 up");
  return value->get<double>();
}

double Config::positive(const std::string& key, std::optional<double> fallback) const {
  const double value = number(key, fallback.value_or(0));
  if (value <= 0) refuse(key, "it must be a number above 0");
  return value;
}

bool Config::flag(const std::string& key, bool fallback) const {
  const Json* value = find(key);
  if (value && !value->is_boolean()) refuse(key, "it must be true or false");
  return value ? value->get<bool>() : fallback;
}

std::string Config::text(const std::string& key, const std::string& fallback) const {
  const Json* value = find(key);
  if (value && !value->is_string()) refuse(key, "it must be a string");
  return value ? value->get<std::string>() : fallback;
}

std::vector<std::string> Config::texts(const std::string& key) const {
  std::vector<std::string> result;
  const Json* value = find(key);
  if (!value) return result;
  for (const Json& item : *value) {
    if (!value->is_array() || !item.is_string()) refuse(key, "it must be a list of strings");
    result.push_back(item.get<std::string>());
  }
  return result;
}

std::vector<int64_t> Config::integers(const std::string& key) const {
  std::vector<int64_t> result;
  const Json* value = find(key);
  if (!value) return result;
  for (const Json& item : *value) {
    if (!value->is_array() || !item.is_number_integer()) {
      refuse(key, "it must be a list of whole numbers");
    }
    result.push_back(item.get<int64_t>());
  }
  return result;
}

std::vector<double> Config::positives(const std::string& key) const {
  std::vector<double> result;
  const Json* value = find(key);
  if (!value) return result;
  for (const Json& item : *value) {
    if (!value->is_array() || !item.is_number() || item.get<double>() <= 0)
      refuse(key, "it must be a list of numbers above 0");
    result.push_back(item.get<double>());
  }
  return result;
}

Config Config::inner(const std::string& key) const {
  Config config = section(key);
  config.consulted_ = consulted_;
  return config;
}

Config Config::updated(const Config& changes) const {
  if (changes.json_->empty()) return *this;
  Json both = *json_;
  both.update(*changes.json_);
  Config config = changes;
  config.json_ = std::make_shared<Json>(std::move(both));
  return config;
}

void Config::refuse_unconsulted() const {
  for (const std::string& key : keys()) {
    if (!consulted_->contains(key)) allow_only(key, {});
  }
}

Config Config::section(const std::string& key, std::string_view fallback) const {
  const Json* value = find(key);
  if (value && !value->is_object()) refuse(key, "it must be an object");
  Config config;
  config.json_ = std::make_shared<Json>(value ? *value : Json::parse(fallback));
  config.what_ = what_;
  config.prefix_ = prefix_ + key + ".";
  return config;
}

void Config::allow_only(const std::string& key,
                        std::initializer_list<std::string_view> supported) const {
  const Json* value = find(key);
  if (!value) return;
  std::string choices;
  for (std::string_view text : supported) {
    if (*value == parse_json(text, key)) return;
    choices += (choices.empty() ? "" : " or ") + std::string(text);
  }
  refuse(key, choices.empty() ? "it is not supported" : "only " + choices + " is supported");
}

}  // namespace treadle
