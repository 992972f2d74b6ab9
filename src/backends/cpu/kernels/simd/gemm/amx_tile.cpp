// tile.h's product, in AMX's registers: 0 to 3 hold the sums, 4 and 5 rows of a, and 6 and 7
// columns of b. An instruction takes 16 words of depth, in an order that is the same for each sum.
#include <algorithm>

#include "backends/cpu/kernels/simd/gemm/tile.h"
#include "backends/cpu/kernels/simd/gemm/words.h"

#if defined(TREADLE_AMX)
TREADLE_SET_BEGIN
namespace {

constexpr int64_t kRegisterRows = 16, kWordBytes = sizeof(float);

// As the processor reads it.
struct alignas(64) Shapes {
  uint8_t palette = 1;
  uint8_t reserved[15] = {};
  uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
  uint8_t rows[16] = {};

  bool operator==(const Shapes&) const = default;
};

// GCC's intrinsics do not say what memory they read and write.
void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

// Setting the shapes is slow, and a library may have set its own since the last tile.
void configure(int64_t rows) {
  const auto upper = static_cast<uint8_t>(std::min(rows, kRegisterRows));
  const auto lower = static_cast<uint8_t>(std::max<int64_t>(rows - kRegisterRows, 1));
  const Shapes wanted{.rows = {upper, upper, lower, lower, upper, lower, kLeastWords, kLeastWords}};
  Shapes current;
  expose(&current);
  _tile_storeconfig(&current);
  expose(&wanted);
  if (current != wanted) _tile_loadconfig(&wanted);
}

template <bool kIsTall, bool kIsWide>
void tile(const Product& p) {
  const int64_t a_bytes = p.a_row_stride * kWordBytes, b_bytes = p.b_stride * kWordBytes;
  const int64_t c_bytes = p.c_stride * kWordBytes, lower_c = kRegisterRows * p.c_stride;
  if (p.chain == Chain::overwrite) {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  } else {
    _tile_loadd(0, p.c, c_bytes);
    if (kIsWide) _tile_loadd(1, p.c + kLanes, c_bytes);
    if (kIsTall) _tile_loadd(2, p.c + lower_c, c_bytes);
    if (kIsTall && kIsWide) _tile_loadd(3, p.c + lower_c + kLanes, c_bytes);
  }
  uintptr_t ahead = p.ahead;
  for (int64_t k = 0; k < p.depth; k += kLeastWords) {
    for (; ahead < p.ahead + (k + kLeastWords) / 2 * p.ahead_step; ahead += kLineBytes)
      prefetch(ahead);
    const float *a = p.a + k, *b = p.b + k * p.b_stride;
    _tile_loadd(4, a, a_bytes);
    _tile_loadd(6, b, b_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if (kIsWide) _tile_loadd(7, b + kLanes, b_bytes);
    if (kIsWide) _tile_dpbf16ps(1, 4, 7);
    if (kIsTall) _tile_loadd(5, a + kRegisterRows * p.a_row_stride, a_bytes);
    if (kIsTall) _tile_dpbf16ps(2, 5, 6);
    if (kIsTall && kIsWide) _tile_dpbf16ps(3, 5, 7);
  }
  _tile_stored(0, p.c, c_bytes);
  if (kIsWide) _tile_stored(1, p.c + kLanes, c_bytes);
  if (kIsTall) _tile_stored(2, p.c + lower_c, c_bytes);
  if (kIsTall && kIsWide) _tile_stored(3, p.c + lower_c + kLanes, c_bytes);
}

}  // namespace

void multiply_tile(const Product& product, int64_t rows, int64_t vectors) {
  static constexpr void (*kTiles[2][2])(const Product&) = {{tile<false, false>, tile<false, true>},
                                                           {tile<true, false>, tile<true, true>}};
  configure(rows);
  expose(&product);
  kTiles[rows > kRegisterRows][vectors - 1](product);
  expose(&product);
}

TREADLE_SET_END
#endif
