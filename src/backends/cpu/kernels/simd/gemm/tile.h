// The one matrix product under every GEMM and under attention.
//
// Each element of c is a single chain of multiply-adds in order of depth. So it does not
// depend on the shape of the tile that it falls in, and every forward kernel's invariance rests on
// that.
#pragma once

#include <cstdint>

#include "backends/cpu/kernels/simd/target.h"

TREADLE_SET_BEGIN

// The columns of a whole tile.
constexpr int64_t kPanel = kTileVectors * kLanes;

// The rows that a GEMM takes at a time: whole tiles, whole vectors and whole cache lines.
constexpr int64_t kStrip = kTileRows == 32 ? 96 : 48;
static_assert(kStrip % kTileRows == 0 && kStrip % kLanes == 0);

enum class Chain {
  overwrite,  // Starts at zero and replaces c.
  extend,     // Starts at c: where a product is cut along its depth leaves no trace.
  add,        // Starts at zero and is added to c, which loses less in a long sum.
};

// c[i, j] = the sum over k of a[i, k] * b[k, j]. Strides and the depth count the words of
// words.h.
struct Product {
  const float* a = nullptr;
  int64_t a_row_stride = 0;
  int64_t a_depth_stride = 1;
  const float* b = nullptr;
  int64_t b_stride = 0;
  float* c = nullptr;
  int64_t c_stride = 0;
  int64_t depth = 0;
  Chain chain = Chain::overwrite;
  // Memory that is needed next. A tile fetches `ahead_step` more bytes of it for each two steps
  // of depth. Without AMX, that is a cache line at most.
  uintptr_t ahead = 0;
  int64_t ahead_step = 0;
};

// For 1 to kTileRows rows and 1 to kTileVectors vectors of columns. AMX needs an a_depth_stride
// of 1, and adds to c as it extends it.
void multiply_tile(const Product& product, int64_t rows, int64_t vectors);

// For any number of rows and of vectors, with no blocking: the operands should fit in cache.
void multiply(const Product& product, int64_t rows, int64_t vectors);

TREADLE_SET_END
