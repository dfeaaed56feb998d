#pragma once

#include "graph/exec/program.hpp"

namespace nibble::graph {

/// Ends a loaded program's hold on the mapped .bin, which may change from now on. The constants that the host reads are
/// copied. The others are on the device, and keep only their types and shapes: their `data()` is null.
void keep_only_host_constants(const Program& program);

}  // namespace nibble::graph
