#pragma once

#include "graph/exec/forecast.hpp"

namespace nibble {

/// What keeps the inference off the best kernels that the device has, the nodes with one cause together.
///
/// It knows no kernel's conditions. It asks the selector again as if the options were the defaults, and then as if the
/// model had been exported in another format, and reports what would get a better kernel.
std::vector<SlowPath> find_slow_paths(const graph::Program& program, const graph::Forecast& forecast);

}  // namespace nibble
