#pragma once

#include "kernel_selector/rotation/rotation_tables.hpp"
#include "tools/references/problem.hpp"

namespace nibble::bench {

/// With positions up to a million. As in the graph, an angle is rounded to f32.
Problem rotation_problem(const selector::RotationTables& tables);

}  // namespace nibble::bench
