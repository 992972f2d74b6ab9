// Random numbers that follow from a key, and so from no order of work.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace treadle {

// One step of SplitMix64.
constexpr uint64_t mix(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// A number in [0, 1).
constexpr double uniform_for(std::initializer_list<uint64_t> key) {
  uint64_t x = 0;
  for (uint64_t part : key) x = mix(x ^ part);
  return static_cast<double>(x >> 11) * 0x1p-53;
}

}  // namespace treadle
