// The exceptions that the engine throws.
#pragma once

#include <fmt/format.h>

#include <stdexcept>
#include <string>

namespace treadle {

// Compiled once, so that a file which throws does not compile all of fmt again.
std::string format_message(fmt::string_view format, fmt::format_args args);

// A mistake in what the user gave: a setting, file, row or checkpoint. The message names the cause
// and, where there is one, a way out.
class InputError : public std::runtime_error {
 public:
  template <typename... Args>
  explicit InputError(fmt::format_string<Args...> format, Args&&... args)
      : std::runtime_error(format_message(format.get(), fmt::make_format_args(args...))) {}
};

// A graph that breaks an op's rules: a fault in a model file or a pass, never the user's.
class GraphError : public std::logic_error {
 public:
  template <typename... Args>
  explicit GraphError(fmt::format_string<Args...> format, Args&&... args)
      : std::logic_error(format_message(format.get(), fmt::make_format_args(args...))) {}
};

// Thrown out of a method that was asked to stop.
class Cancelled : public std::runtime_error {
 public:
  Cancelled() : std::runtime_error("cancelled") {}
};

}  // namespace treadle
