// A model's config.json. Each getter throws InputError, naming the key, on a value that is wrong.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace treadle {

// A key that holds null counts as absent, and gives the fallback.
class Config {
 public:
  // No dimension of a model may exceed this.
  static constexpr int64_t kMaxDimension = int64_t{1} << 24;

  // `what` is how messages refer to it.
  static Config parse(std::string_view text, const std::string& what = "the model's config");

  bool has(const std::string& key) const;
  // Whether the key is present and null.
  bool is_null(const std::string& key) const;
  bool is_text(const std::string& key) const;
  std::vector<std::string> keys() const;

  int64_t integer(const std::string& key, int64_t fallback, int64_t least, int64_t most) const;
  int64_t dimension(const std::string& key, int64_t fallback) const {
    return integer(key, fallback, 1, kMaxDimension);
  }
  // Finite and not negative.
  double number(const std::string& key, double fallback) const;
  // Above zero; without a fallback it must be present.
  double positive(const std::string& key, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  std::string text(const std::string& key, const std::string& fallback) const;
  std::vector<std::string> texts(const std::string& key) const;
  std::vector<int64_t> integers(const std::string& key) const;
  std::vector<double> positives(const std::string& key) const;
  // A nested object, or when absent the JSON text `fallback`.
  Config section(const std::string& key, std::string_view fallback = "{}") const;
  // The same, whose keys count as consulted here too: the text model of a multimodal one.
  Config inner(const std::string& key) const;
  // With the keys of `changes` in place of its own. Messages name those of `changes`.
  Config updated(const Config& changes) const;

  // Refuses the key unless it is absent or equals one of `supported`, each a JSON text.
  void allow_only(const std::string& key, std::initializer_list<std::string_view> supported) const;
  // Refuses any key that nothing has asked for.
  void refuse_unconsulted() const;
  [[noreturn]] void refuse(const std::string& key, std::string_view reason) const;

  // The top-level keys that were asked for so far, present or not.
  const std::set<std::string>& consulted() const { return *consulted_; }
  const nlohmann::json& json() const { return *json_; }

 private:
  const nlohmann::json* find(const std::string& key) const;

  std::shared_ptr<const nlohmann::json> json_;
  std::string what_;
  std::string prefix_;
  std::shared_ptr<std::set<std::string>> consulted_ = std::make_shared<std::set<std::string>>();
};

// Parses JSON that a user brought. Throws InputError, naming `what`, if it is malformed or nests
// more than 64 deep.
nlohmann::json parse_json(std::string_view text, std::string_view what);

}  // namespace treadle
