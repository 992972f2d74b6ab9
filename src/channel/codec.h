// Values to messages and back.
//
// A value is a bool, a number, a std::string (UTF-8), a Part, a std::vector, std::optional or
// std::variant of values, or a record that lists its fields:
//
//   struct Sample {
//     int64_t prompt = 0;
//     Part tokens;
//     static constexpr std::string_view kName = "Sample";
//     static constexpr std::tuple kFields{&Sample::prompt, &Sample::tokens};
//   };
//
// Its signature, "Sample(i64,part)", must be the same at both ends of a channel. Decoding builds
// only the expected type, and throws ChannelError (malformed) on anything else.
#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "channel/part.h"

namespace treadle::channel {

static_assert(std::endian::native == std::endian::little, "numbers travel as they lie in memory");

class Encoder {
 public:
  Encoder() : message_(1) {}

  void raw(const void* data, size_t size) { fields_.append(static_cast<const char*>(data), size); }
  template <typename Number>
  void number(Number value) {
    raw(&value, sizeof value);
  }
  void count(size_t count) { number<uint64_t>(count); }
  void text(std::string_view text);
  void part(Part part) { message_.push_back(std::move(part)); }
  // A list of bytes that travels from where it lies.
  void bytes_in_part(Part bytes);

  Message finish() &&;

 private:
  std::string fields_;
  Message message_;
};

// Borrows the message.
class Decoder {
 public:
  explicit Decoder(const Message& message);

  std::string_view raw(size_t size);
  template <typename Number>
  Number number() {
    Number value{};
    raw(sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }
  // A list's length, no more than the rest of the message could hold.
  size_t count();
  // A byte below `choices`.
  size_t choice(size_t choices);
  std::string_view text() { return raw(count()); }
  // A list of bytes, among the fields or in a part.
  std::string_view bytes();
  const Part& part();

  // Checks that nothing is left over.
  void finish() const;

 private:
  const Message& message_;
  std::string_view fields_;
  size_t next_part_ = 1;
};

// signature(), put(encoder, value) and get(decoder) for one type.
template <typename T>
struct Codec;

template <typename T>
concept Numeric = std::is_arithmetic_v<T> && !std::is_same_v<T, bool>;

template <Numeric T>
struct Codec<T> {
  static std::string signature() {
    const char kind = std::is_floating_point_v<T> ? 'f' : std::is_signed_v<T> ? 'i' : 'u';
    return kind + std::to_string(8 * sizeof(T));
  }
  static void put(Encoder& out, T value) { out.number(value); }
  static T get(Decoder& in) { return in.number<T>(); }
};

template <>
struct Codec<bool> {
  static std::string signature() { return "bool"; }
  static void put(Encoder& out, bool value) { out.number<uint8_t>(value); }
  static bool get(Decoder& in) { return in.choice(2) == 1; }
};

// One byte, so that every element of a list takes some room.
template <>
struct Codec<std::monostate> {
  static std::string signature() { return "none"; }
  static void put(Encoder& out, std::monostate) { out.number<uint8_t>(0); }
  static std::monostate get(Decoder& in) {
    in.choice(1);
    return {};
  }
};

template <>
struct Codec<std::string> {
  static std::string signature() { return "str"; }
  static void put(Encoder& out, const std::string& value) { out.text(value); }
  static std::string get(Decoder& in) { return std::string(in.text()); }
};

template <>
struct Codec<Part> {
  static std::string signature() { return "part"; }
  static void put(Encoder& out, const Part& value) { out.part(value); }
  static Part get(Decoder& in) { return in.part(); }
};

template <typename T>
struct Codec<std::vector<T>> {
  static std::string signature() { return "[" + Codec<T>::signature() + "]"; }

  static void put(Encoder& out, const std::vector<T>& values) {
    out.count(values.size());
    if constexpr (Numeric<T>) {
      out.raw(values.data(), values.size() * sizeof(T));
    } else {
      for (const T& value : values) Codec<T>::put(out, value);
    }
  }

  static std::vector<T> get(Decoder& in) {
    std::vector<T> values;
    if constexpr (Numeric<T>) {
      const std::string_view bytes =
          std::is_same_v<T, uint8_t> ? in.bytes() : in.raw(in.count() * sizeof(T));
      values.resize(bytes.size() / sizeof(T));
      bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());
    } else {
      // Grown as elements decode, so that a false count allocates nothing.
      for (size_t left = in.count(); left > 0; --left) values.push_back(Codec<T>::get(in));
    }
    return values;
  }
};

template <typename... Ts>
struct Codec<std::variant<Ts...>> {
  using Variant = std::variant<Ts...>;
  static_assert(sizeof...(Ts) <= 256);

  static std::string signature() {
    return "<" + (("|" + Codec<Ts>::signature()) + ...).substr(1) + ">";
  }

  static void put(Encoder& out, const Variant& value) {
    out.number<uint8_t>(value.index());
    std::visit([&]<typename T>(const T& held) { Codec<T>::put(out, held); }, value);
  }

  static Variant get(Decoder& in) {
    constexpr Variant (*kGetters[])(Decoder&) = {get_one<Ts>...};
    return kGetters[in.choice(sizeof...(Ts))](in);
  }

 private:
  template <typename T>
  static Variant get_one(Decoder& in) {
    return Variant(std::in_place_type<T>, Codec<T>::get(in));
  }
};

// Travels as variant<T, monostate>, which is Python's `T | None`.
template <typename T>
struct Codec<std::optional<T>> {
  static std::string signature() { return Codec<std::variant<T, std::monostate>>::signature(); }

  static void put(Encoder& out, const std::optional<T>& value) {
    out.number<uint8_t>(value ? 0 : 1);
    value ? Codec<T>::put(out, *value) : Codec<std::monostate>::put(out, {});
  }

  static std::optional<T> get(Decoder& in) {
    if (in.choice(2) == 0) return Codec<T>::get(in);
    Codec<std::monostate>::get(in);
    return std::nullopt;
  }
};

template <typename T>
concept Record = requires {
  T::kName;
  T::kFields;
};

template <Record T>
struct Codec<T> {
  static std::string signature() {
    std::string fields;
    for_each_field(
        [&]<typename F>(F T::*) { fields += (fields.empty() ? "" : ",") + Codec<F>::signature(); });
    return std::string(T::kName) + "(" + fields + ")";
  }

  static void put(Encoder& out, const T& value) {
    if (kEmpty) Codec<std::monostate>::put(out, {});
    for_each_field([&]<typename F>(F T::*field) { Codec<F>::put(out, value.*field); });
  }

  static T get(Decoder& in) {
    if (kEmpty) Codec<std::monostate>::get(in);
    T value{};
    for_each_field([&]<typename F>(F T::*field) { value.*field = Codec<F>::get(in); });
    return value;
  }

 private:
  static constexpr bool kEmpty = std::tuple_size_v<decltype(T::kFields)> == 0;

  template <typename Visit>
  static void for_each_field(const Visit& visit) {
    std::apply([&](auto... fields) { (visit(fields), ...); }, T::kFields);
  }
};

template <typename T>
Message encode(const T& value) {
  Encoder out;
  Codec<T>::put(out, value);
  return std::move(out).finish();
}

template <typename T>
T decode(const Message& message) {
  Decoder in(message);
  T value = Codec<T>::get(in);
  in.finish();
  return value;
}

}  // namespace treadle::channel
