#pragma once

#include "passes/split_stages.h"

namespace treadle {

// Joins ops that would each read and write the same rows.
//
//   h = add(a, b); y = norm(h, w)                  =>  h, y = add_norm(a, b, w)
//   dx, dw = norm_grad(dy, h, w); dh = add(r, dx)  =>  dh, dw = norm_grad_add(dy, h, w, r)
//   k = rope(x, table); cache_write(c, k, slots)   =>  rope_cache_write(c, x, slots, table)
//   g, u = split(x); y = activation(g, u)          =>  y = gated_halves(x), and so its gradient
//
// A pair stays if something else needs the value between them, or needs it sooner. Run last, and
// only for a backend that has kernels for them. Returns whether the stage changed.
bool fuse_row_ops(Stage& stage);

// On the same terms, but for any backend, has a product add as it writes: a residual, an adapter's
// base or a gradient.
//
//   y = linear(x, w); h = add(r, y)  =>  h = linear_add(r, x, w), and so linear_input_grad
bool fuse_epilogues(Stage& stage);

}  // namespace treadle
