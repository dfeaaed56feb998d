#pragma once

#include "graph/exec/choices.hpp"

/// A kernel or a oneDNN primitive that does not build gives way to the next candidate. The selection keeps the reason,
/// and a line on the standard error stream gives it once.
namespace nibble::graph {

/// Builds `plan`, which is the winner's, or replaces it with that of the first candidate after it that builds.
void settle(selector::Selection& selection, selector::Plan& plan, const ocl::Runtime& runtime);

/// Returns the settled plan.
selector::Plan build_winner(selector::Selection& selection, const ocl::Runtime& runtime);

/// The same for many nodes, in parallel. The nodes of a region give way together.
void build_choices(const NodeChoices& choices, const Program& program, const ocl::Runtimes& runtimes);

}  // namespace nibble::graph
