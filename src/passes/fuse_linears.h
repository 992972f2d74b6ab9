#pragma once

#include "passes/split_stages.h"

namespace treadle {

// Joins the products of one input with the model's own matrices, such as those for queries, keys
// and values, so that the input is read once and the device is given one large piece of work.
//
//   a = linear(x, wa); ...; b = linear(x, wb)  =>  a, b = linears(x, wa, wb); ...
//
// They must lie in the same layer and pass, and all have a bias or none. Run it last. Returns
// whether the stage changed.
bool fuse_linears(Stage& stage);

}  // namespace treadle
