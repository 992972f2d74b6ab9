#pragma once

#include "backends/tensor.h"
#include "ops/replace_rows.h"

namespace treadle {

// In place, on any device.
void replace_rows(const ops::ReplaceRows& op, const Tensor& table, const Tensor& rows);

}  // namespace treadle
