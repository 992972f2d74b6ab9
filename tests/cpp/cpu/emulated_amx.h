// AMX's intrinsics in plain C++, as Intel's manual defines them. It aborts where the processor
// would fault.
#pragma once

#include <bit>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace emulated_amx {

struct Config {
  uint8_t palette = 0, start_row = 0, reserved[14] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

inline thread_local Config config;
inline thread_local uint32_t tiles[8][16][16];

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline void configure(const void* from) {
  std::memcpy(&config, from, sizeof(config));
  require(config.palette == 1 && config.start_row == 0);
  for (int i = 0; i < 16; ++i) {
    require(config.rows[i] <= (i < 8 ? 16 : 0) && config.row_bytes[i] <= 64);
    require((config.rows[i] == 0) == (config.row_bytes[i] == 0));
  }
  std::memset(tiles, 0, sizeof(tiles));
}

inline void zero(int tile) {
  require(config.rows[tile] > 0);
  std::memset(tiles[tile], 0, sizeof(tiles[tile]));
}

inline void load(int tile, const void* from, int64_t stride) {
  zero(tile);
  for (int i = 0; i < config.rows[tile]; ++i)
    std::memcpy(tiles[tile][i], static_cast<const char*>(from) + i * stride,
                config.row_bytes[tile]);
}

inline void store(int tile, void* to, int64_t stride) {
  require(config.rows[tile] > 0);
  for (int i = 0; i < config.rows[tile]; ++i)
    std::memcpy(static_cast<char*>(to) + i * stride, tiles[tile][i], config.row_bytes[tile]);
}

// The even and the odd elements are summed apart, and then added to c.
inline void multiply(int c, int a, int b) {
  require(c != a && c != b && a != b && config.rows[c] == config.rows[a]);
  require(config.row_bytes[a] == 4 * config.rows[b] && config.row_bytes[b] == config.row_bytes[c]);
  const auto value = [](uint32_t bits) { return std::bit_cast<float>(bits); };
  for (int i = 0; i < config.rows[c]; ++i) {
    for (int j = 0; j < config.row_bytes[c] / 4; ++j) {
      float even = 0, odd = 0;
      for (int k = 0; k < config.rows[b]; ++k) {
        const uint32_t left = tiles[a][i][k], right = tiles[b][k][j];
        even += value(left << 16) * value(right << 16);
        odd += value(left & 0xffff0000) * value(right & 0xffff0000);
      }
      tiles[c][i][j] = std::bit_cast<uint32_t>(value(tiles[c][i][j]) + (even + odd));
    }
  }
}

}  // namespace emulated_amx

#define _tile_loadconfig emulated_amx::configure
#define _tile_storeconfig(to) \
  std::memcpy(static_cast<void*>(to), &emulated_amx::config, sizeof(emulated_amx::config))
#define _tile_zero emulated_amx::zero
#define _tile_loadd emulated_amx::load
#define _tile_stored emulated_amx::store
#define _tile_dpbf16ps emulated_amx::multiply
