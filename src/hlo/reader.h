#pragma once

#include <string_view>

#include "hlo/module.h"

namespace treadle::hlo {

// Reads the subset of HLO text that docs/internals/collectives.md describes. Anything malformed,
// unsupported or beyond limits.h is an InputError that starts with "line N: ".
Module read(std::string_view text);

}  // namespace treadle::hlo
