// Looks up the values of 4-bit codes in registers. `Format` is one of those in blocks.h.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

#include "backends/cpu/kernels/blocks.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

#if defined(TREADLE_AVX2)

// Byte `plane` of each value, twice. A byte shuffle looks up 32 of them at once, which is faster
// than the two permutations and the blend that 8 whole values would take.
template <class Format>
constexpr std::array<uint8_t, 32> byte_plane(int plane) {
  std::array<uint8_t, 32> bytes{};
  for (size_t i = 0; i < bytes.size(); ++i)
    bytes[i] = std::bit_cast<uint32_t>(Format::kValues[i % 16]) >> 8 * plane & 0xff;
  return bytes;
}

// Each byte of `codes` is a code. Each half of values[j] gets those of that half's j-th word.
template <class Format>
[[gnu::always_inline]] inline void look_up(__m256i codes, Vec* values) {
  alignas(32) static constexpr std::array<uint8_t, 32> kPlanes[] = {
      byte_plane<Format>(0), byte_plane<Format>(1), byte_plane<Format>(2), byte_plane<Format>(3)};
  const auto* const planes = reinterpret_cast<const __m256i*>(kPlanes);
  const __m256i b0 = _mm256_shuffle_epi8(planes[0], codes),
                b1 = _mm256_shuffle_epi8(planes[1], codes);
  const __m256i b2 = _mm256_shuffle_epi8(planes[2], codes),
                b3 = _mm256_shuffle_epi8(planes[3], codes);
  const __m256i low01 = _mm256_unpacklo_epi8(b0, b1), low23 = _mm256_unpacklo_epi8(b2, b3);
  const __m256i high01 = _mm256_unpackhi_epi8(b0, b1), high23 = _mm256_unpackhi_epi8(b2, b3);
  values[0] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(low01, low23));
  values[1] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(low01, low23));
  values[2] = _mm256_castsi256_ps(_mm256_unpacklo_epi16(high01, high23));
  values[3] = _mm256_castsi256_ps(_mm256_unpackhi_epi16(high01, high23));
}

// Puts a word for each lane in the order that `look_up_bytes` takes.
inline Bits arrange_words(Bits words) {
  const __m128i order = _mm_setr_epi8(0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15);
  return reinterpret_cast<Bits>(
      _mm256_shuffle_epi8(reinterpret_cast<__m256i>(words), _mm256_set_m128i(order, order)));
}

// Lane i of values[j] gets the value of the low half of byte j of lane i's word.
template <class Format>
[[gnu::always_inline]] inline void look_up_bytes(Bits arranged, Vec* values) {
  look_up<Format>(reinterpret_cast<__m256i>(arranged & 0x0f0f0f0f), values);
}

// The values of a run's codes times `scale`, in order.
template <class Format>
[[gnu::always_inline]] inline void look_up_run(const uint8_t* run, Vec scale, Vec* values) {
  const __m256i bytes =
      _mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(run)));
  const Bits words = reinterpret_cast<Bits>(
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 2, 0, 2, 1, 3, 1, 3)));
  look_up_bytes<Format>(words >> Bits{0, 0, 4, 4, 0, 0, 4, 4}, values);
  TREADLE_UNROLL
  for (int j = 0; j < 4; ++j) values[j] *= scale;
}

#else

// Of the low four bits of each lane. All lanes of `scale` are equal.
template <class Format>
[[gnu::always_inline]] inline Vec look_up(Bits codes, Vec scale = broadcast(1)) {
#if defined(TREADLE_AVX512)
  return _mm512_maskz_permutexvar_ps(0xffff, reinterpret_cast<__m512i>(codes),
                                     load(Format::kValues.data()) * scale);
#else
  Vec values = {};
  for (int i = 0; i < kLanes; ++i) values[i] = Format::kValues[codes[i] & 15];
  return values * scale;
#endif
}

inline Bits arrange_words(Bits words) { return words; }

template <class Format>
[[gnu::always_inline]] inline void look_up_bytes(Bits arranged, Vec* values) {
  TREADLE_UNROLL
  for (int j = 0; j < 4; ++j) values[j] = look_up<Format>(arranged >> 8 * j);
}

template <class Format>
[[gnu::always_inline]] inline void look_up_run(const uint8_t* run, Vec scale, Vec* values) {
  using Bytes = uint8_t __attribute__((vector_size(kLanes)));
  TREADLE_UNROLL
  for (int64_t i = 0; i < kRunBytes / kLanes; ++i) {
    Bytes bytes;
    std::memcpy(&bytes, run + i * kLanes, sizeof(bytes));
#if defined(TREADLE_AVX512)  // GCC 12 would convert one byte at a time.
    const auto codes = reinterpret_cast<Bits>(
        _mm512_maskz_cvtepu8_epi32(0xffff, reinterpret_cast<__m128i>(bytes)));
#else
    const Bits codes = __builtin_convertvector(bytes, Bits);
#endif
    values[i] = look_up<Format>(codes, scale);
    values[i + kRunBytes / kLanes] = look_up<Format>(codes >> 4, scale);
  }
}

#endif

TREADLE_SET_END
