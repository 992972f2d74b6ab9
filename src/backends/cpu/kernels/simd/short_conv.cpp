// The short convolution along each path.
#include "backends/cpu/kernels/parallel.h"
#include "backends/cpu/kernels/simd/set.h"
#include "backends/cpu/kernels/simd/vec.h"

TREADLE_SET_BEGIN

void short_conv(const ShortConv& conv, const float* bias, float* y) {
  const int64_t rows = std::ssize(conv.rows) / conv.taps, width = conv.channels;
  parallel_for(rows, 4 * std::ssize(conv.rows) * width / kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const float* const* const under = conv.rows.data() + row * conv.taps;
      for_each_vector(0, width, [&](int64_t i, auto count) {
        Vec sum = bias ? load(bias + i, count) : Vec{};
        for (int64_t tap = 0; tap < conv.taps; ++tap) {
          const Vec x = under[tap] ? load(under[tap] + i, count) : Vec{};
          sum = fma(load(conv.w + tap * width + i, count), x, sum);
        }
        store(y + row * width + i, sum, count);
      });
    }
  });
}

// Many rows add to one of dx, so threads divide the channels.
void short_conv_grad(const ShortConv& conv, const float* dy, const float* x, float* dx, float* dw) {
  constexpr int64_t kLine = kLineBytes / 4;
  const int64_t width = conv.channels, terms = std::ssize(conv.rows);
  parallel_for(ceil_div(width, kLine), 8 * terms * width / kLanes, [&](int64_t begin, int64_t end) {
    for (int64_t term = 0; term < terms; ++term) {
      const float* const row = conv.rows[term];
      if (row == nullptr) continue;
      const float *const grad = dy + term / conv.taps * width, *const w = conv.w +
                                                                          term % conv.taps * width;
      float *const drow = dx + (row - x), *const dtap = dw + term % conv.taps * width;
      for_each_vector(begin * kLine, std::min(end * kLine, width), [&](int64_t i, auto count) {
        const Vec d = load(grad + i, count);
        store(drow + i, fma(d, load(w + i, count), load(drow + i, count)), count);
        store(dtap + i, fma(d, load(row + i, count), load(dtap + i, count)), count);
      });
    }
  });
}

TREADLE_SET_END
