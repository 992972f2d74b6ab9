// The instruction set that this compilation of the simd/ folder is for.
//
// The build defines TREADLE_SET, the set's namespace, and at most one of TREADLE_AVX512 and
// TREADLE_AVX2, which switch instructions on. TREADLE_WIDE selects AVX-512's shapes, with or
// without its instructions, so that any machine can test them. In the same way, TREADLE_BF16 has
// the GEMMs multiply in bf16, and TREADLE_AMX beside it does that in AMX's tiles.
//
// Only code between TREADLE_SET_BEGIN and TREADLE_SET_END uses the instructions, and every #include
// stays outside. A -mavx512f flag would reach the inline functions of other headers too, and the
// linker could then pick those copies for the whole program.
#pragma once

#include <cstdint>

#if defined(TREADLE_AVX512) && defined(TREADLE_AMX)
#define TREADLE_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16"
#elif defined(TREADLE_AVX512) && defined(TREADLE_BF16)
#define TREADLE_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16"
#elif defined(TREADLE_AVX512)
#define TREADLE_FEATURES "avx2,fma,avx512f,avx512bw,avx512dq,avx512vl"
#elif defined(TREADLE_AVX2)
#define TREADLE_FEATURES "avx2,fma"
#endif

#define TREADLE_QUOTE_TOKENS(...) #__VA_ARGS__
#define TREADLE_QUOTE(...) TREADLE_QUOTE_TOKENS(__VA_ARGS__)
#define TREADLE_PRAGMA(...) _Pragma(TREADLE_QUOTE(__VA_ARGS__))

#if !defined(TREADLE_FEATURES)
#define TREADLE_PUSH_TARGET
#define TREADLE_POP_TARGET
#elif defined(__clang__)
#define TREADLE_PUSH_TARGET \
  TREADLE_PRAGMA(           \
      clang attribute push(__attribute__((target(TREADLE_FEATURES))), apply_to = function))
#define TREADLE_POP_TARGET TREADLE_PRAGMA(clang attribute pop)
#else
#define TREADLE_PUSH_TARGET \
  TREADLE_PRAGMA(GCC push_options) TREADLE_PRAGMA(GCC target(TREADLE_FEATURES))
#define TREADLE_POP_TARGET TREADLE_PRAGMA(GCC pop_options)
#endif

#define TREADLE_SET_BEGIN \
  TREADLE_PUSH_TARGET     \
  namespace treadle::cpu::TREADLE_SET {
#define TREADLE_SET_END \
  }                     \
  TREADLE_POP_TARGET

// For loops over an array of vectors that has to stay in registers.
#define TREADLE_UNROLL TREADLE_PRAGMA(GCC unroll 16)

namespace treadle::cpu::TREADLE_SET {

// kLanes is the number of floats in a vector. A tile of sums, kTileRows x kTileVectors, fills three
// quarters of the registers, or half of AMX's. kBlockFloats of packed operands stay in a thread's
// share of L2.
#if defined(TREADLE_AMX)
constexpr int64_t kLanes = 16, kTileRows = 32, kTileVectors = 2, kBlockFloats = 200'000;
#elif defined(TREADLE_WIDE)
constexpr int64_t kLanes = 16, kTileRows = 8, kTileVectors = 3, kBlockFloats = 120'000;
#elif defined(TREADLE_AVX2)
constexpr int64_t kLanes = 8, kTileRows = 6, kTileVectors = 2, kBlockFloats = 50'000;
#elif defined(__aarch64__)
constexpr int64_t kLanes = 4, kTileRows = 6, kTileVectors = 4, kBlockFloats = 120'000;
#else
constexpr int64_t kLanes = 4, kTileRows = 6, kTileVectors = 2, kBlockFloats = 50'000;
#endif

}  // namespace treadle::cpu::TREADLE_SET
